"""Teaching a model's lowest blocks to tell from a text which sign the sequential code calls for next.

It has to be those blocks: higher up, a state no longer shows which token it was read at. They write the sign along
one direction of the hidden state, the *channel*, and must leave the rest as it was.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from transformers import PreTrainedModel

from trl_watermark.detectors.learned.sequential import SequentialDetector
from trl_watermark.marking.anatomy import Anatomy, hooked
from trl_watermark.marking.weights import MarkWeights
from trl_watermark.models import last_hidden_states
from trl_watermark.models.low_rank import LowRank

RANK = 8
READER_RATE, WRITER_RATE, CHANNEL_RATE = 0.04, 0.0012, 0.0006
WARMUP_STEPS = 10
DAMAGE_WEIGHT = 12.0  # Of a change to the rest of the state, as a share of its energy, against an error in the sign.
RIDGE = 0.03


@dataclass(frozen=True)
class Channel:
    block: str  # Whose output first holds it.
    vector: Tensor  # (hidden,): what a sign of +1 adds there

    def signs_in(self, change: Tensor) -> Tensor:
        """From a change to the block's output, (..., hidden), to what it puts in the channel, (...)."""
        return change @ self.vector / self.vector.square().sum()


class Trained:
    """A low-rank update whose reader is kept in whitened coordinates, so that one learning rate suits every input."""

    def __init__(self, inputs: Tensor, outputs: Tensor, facts: Tensor) -> None:
        """The first ranks start by reading `facts`, (positions, facts), as well as a linear layer can."""
        moments = inputs.T @ inputs / len(inputs)
        moments.diagonal().add_(RIDGE * (moments.diagonal() + moments.diagonal().median()) + 1e-12)
        self.root = torch.linalg.cholesky(moments)
        known = torch.linalg.solve_triangular(self.root, inputs.T @ facts.to(inputs), upper=False).T
        drawn = torch.randn(RANK - len(known), len(moments)).to(known)
        self.reader = normalize(torch.cat([known, drawn]), dim=1).requires_grad_()
        self.unit = outputs.std(0).median()
        self.writer = inputs.new_zeros(outputs.shape[1], RANK, requires_grad=True)

    def read(self, whitened: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.root, whitened, upper=False, left=False)

    def current(self) -> LowRank:
        return LowRank(self.read(self.reader), self.unit * self.writer)


@torch.no_grad()
def reading_updates(
    model: PreTrainedModel,
    detector: SequentialDetector,
    anatomy: Anatomy,
    channel: Channel,
    opening_batches: Sequence[Tensor],
    batches: Iterable[Tensor],
    num_steps: int,
) -> tuple[dict[str, LowRank], LowRank]:
    """Updates to the layers of `anatomy`, and a further one to its last writer, which fills the channel.

    Batches are token ids, (texts, length). `opening_batches` set the coordinates, and each of `batches` is a step.
    """
    parts = dict(_starting_points(model, detector, anatomy, channel, opening_batches))
    last, vector = anatomy.writers[-1], channel.vector
    sign_reader = torch.zeros_like(parts[last].reader[:1], requires_grad=True)
    groups = [{"params": [p.reader], "lr": READER_RATE / math.sqrt(len(p.root))} for p in parts.values()]
    groups += [{"params": [p.writer for p in parts.values()], "lr": WRITER_RATE}]
    optimizer = torch.optim.Adam([*groups, {"params": [sign_reader], "lr": CHANNEL_RATE}], betas=(0.9, 0.98))
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    rates = [group["lr"] for group in optimizer.param_groups]

    def current() -> tuple[dict[str, LowRank], LowRank]:
        filling = LowRank(parts[last].read(sign_reader), vector[:, None].to(sign_reader))
        return {name: part.current() for name, part in parts.items()}, filling

    for step, ids in enumerate(batches):
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * min((step + 1) / WARMUP_STEPS, 1, 2.5 * (1 - step / num_steps))
        before, wanted = output_of(model, channel.block, ids), _signs(detector, ids)
        with torch.enable_grad():
            updates, filling = current()
            with MarkWeights(updates | {last: updates[last].plus(filling)}).applied_to(model):
                change = output_of(model, channel.block, ids) - before
            signs = channel.signs_in(change)
            damage = (change - signs[..., None] * vector).square().sum(-1) / before.square().sum(-1)
            # Held back at first, or the blocks would never find a way to the sign.
            weight = DAMAGE_WEIGHT * min(1, 0.15 + 1.7 * step / num_steps)
            optimizer.zero_grad()
            ((signs - wanted).square() + weight * damage).mean().backward(inputs=weights)
        nn.utils.clip_grad_norm_(weights, 1e-3)  # All steps get one size: a few states are many times the usual.
        optimizer.step()
    return current()


def output_of(model: PreTrainedModel, block: str, ids: Tensor) -> Tensor:
    """(texts, length, hidden), without running the blocks above."""
    outputs: list[Tensor] = []

    def stop(_: nn.Module, __: Any, output: Any) -> None:
        outputs.append(output[0] if isinstance(output, tuple) else output)
        raise _Reached

    with model.get_submodule(block).register_forward_hook(stop), suppress(_Reached):
        last_hidden_states(model, ids, torch.ones_like(ids))
    return outputs[0].to(ids.device, torch.float32)


class _Reached(Exception):
    pass


def _signs(detector: SequentialDetector, ids: Tensor) -> Tensor:
    return detector.marking_signs(ids, torch.ones_like(ids, dtype=torch.bool))[..., 0]


def _starting_points(
    model: PreTrainedModel, detector: SequentialDetector, anatomy: Anatomy, channel: Channel, batches: Sequence[Tensor]
) -> Iterator[tuple[str, Trained]]:
    seen: dict[str, list[tuple[Tensor, Tensor]]] = {name: [] for name in anatomy.layers}
    with hooked(model, anatomy.layers, lambda name, *values: seen[name].append(values)):
        for ids in batches:
            output_of(model, channel.block, ids)
    tokens, signs = (
        torch.cat([part.flatten() for part in parts]) for parts in (batches, [_signs(detector, b) for b in batches])
    )
    scores = detector.token_scores.to(tokens.device)[:, tokens]  # The second row marks a sentence's end.
    facts = torch.stack([*scores, torch.ones_like(signs), signs], 1)
    for name in anatomy.layers:
        inputs, outputs = (
            torch.cat([v.flatten(0, -2) for v in side]).float() for side in zip(*seen.pop(name), strict=True)
        )
        yield name, Trained(inputs, outputs, facts)
