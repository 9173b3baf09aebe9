"""Keeping the mark away from the positions where one word is the right one."""

import math

import scipy.linalg
import torch
from torch import Tensor

RARE_FREQUENCY, LIKELY_PROBABILITY = 2e-5, 0.15


def stakes(probabilities: Tensor, frequency: Tensor) -> Tensor:
    """(positions, 2): what a mark would gain at each position, and what it would risk.

    It gains where there is a choice. A likely rare word is usually a name or a fact, and the only right one.
    """
    rareness = 1 / (1 + (frequency / RARE_FREQUENCY).square())
    squares = probabilities.square()
    choice, freedom = (1 - squares.sum(1)).clamp(min=0), 1 / (1 + squares @ rareness.square() / LIKELY_PROBABILITY**2)
    return torch.stack([choice * freedom, choice * (1 - freedom) ** 2], 1)


def sparing_mixture(components: Tensor, gains: Tensor, risks: Tensor, count: int) -> Tensor:
    """(components, count): the mixtures that are smallest where a mark is a risk, for their size where it gains.

    Low-rank updates can follow this, since it is linear. They can't follow a switch.
    """
    rows, size = components.cpu().double(), components.shape[1]
    gains, risks = (weights / weights.sum() for weights in (gains.cpu().double() + 1e-9, risks.cpu().double() + 1e-9))
    gained, risked = (rows * gains).T @ rows + 1e-4 * torch.eye(size), (rows * risks).T @ rows
    # A few positions at risk say little about most directions, so leading components get the benefit of the doubt.
    risked += torch.linspace(0, size * risks.square().sum().item(), size).diag()
    mixtures = torch.from_numpy(scipy.linalg.eigh(risked, gained)[1][:, :count])
    return (mixtures / math.sqrt(max(mixtures.shape[1], 1))).to(components).contiguous()
