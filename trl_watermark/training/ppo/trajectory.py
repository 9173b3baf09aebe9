"""From sampled responses and their scores to advantages."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trl_watermark.generation.sampler import Samples
from trl_watermark.models import logprobs_of, vocabulary_chunks
from trl_watermark.training.config import WatermarkPPOConfig
from trl_watermark.training.ppo import maths
from trl_watermark.training.watermark import Watermark


@dataclass(frozen=True)
class Trajectory:
    """Sampled responses, with all that PPO needs to know about them."""

    samples: Samples
    ref_hidden: Tensor  # (batch, response, hidden)
    backbone_hidden: Tensor | None  # The same from the detector's backbone, where that is another model.
    values: Tensor  # (batch, response)
    returns: Tensor  # (batch, response)
    advantages: Tensor  # (batch, response)

    def __getitem__(self, rows: Tensor) -> "Trajectory":
        return Trajectory(**{name: None if value is None else value[rows] for name, value in vars(self).items()})  # type: ignore[arg-type]


@torch.no_grad()
def estimate_advantages(
    samples: Samples,
    ref_hidden: Tensor,
    rewards: Tensor,
    values: Tensor,
    watermark: Watermark,
    args: WatermarkPPOConfig,
) -> tuple[Trajectory, dict[str, float]]:
    """`rewards` and `values` are (batch, response). Also returns metrics."""
    mask, backbone_hidden = samples.response_mask, watermark.read(samples)
    metrics = {}
    if args.kl_estimator != "exact":
        plain, marked = _reference_logprobs(samples, ref_hidden, backbone_hidden, watermark, args.temperature)
        kl, marked_kl = (
            maths.sampled_kl(samples.logprobs, logprobs, args.kl_estimator) for logprobs in (plain, marked)
        )
        # KL from the marked reference is the plain KL less the detector's reward, in one term.
        penalties = watermark.budget.beta * marked_kl * mask
        rewards = rewards - penalties
        if args.whiten_rewards:
            rewards = maths.whitened(rewards, mask) + maths.masked_mean(rewards, mask)
        metrics = {
            "objective/kl_per_token": maths.masked_mean(kl, mask).item(),
            "objective/non_score_reward": -penalties.sum(1).mean().item(),
        }
    advantages = maths.generalized_advantages(rewards, values, mask, args.gamma, args.lam)
    # Rescaling would upset the balance between the alignment and the exact terms, where there are any.
    centred = advantages - maths.masked_mean(advantages, mask)
    scaled = centred if args.kl_estimator == "exact" else maths.whitened(advantages, mask)
    return Trajectory(samples, ref_hidden, backbone_hidden, values, advantages + values, scaled * mask), metrics


def at_temperature(logprobs: Tensor, temperature: float) -> Tensor:
    return logprobs if temperature == 1 else (logprobs / temperature).log_softmax(-1)


def _reference_logprobs(
    samples: Samples, ref_hidden: Tensor, backbone_hidden: Tensor | None, watermark: Watermark, temperature: float
) -> tuple[Tensor, Tensor]:
    """Of each sampled token, under the starting model and under the same tilted by the keyed reward."""
    mask = samples.response_mask
    tokens, hidden = samples.response_ids[mask][:, None], ref_hidden[mask]
    read = None if backbone_hidden is None else backbone_hidden[mask]
    chosen = torch.zeros(len(tokens), 2, device=mask.device)
    for rows in vocabulary_chunks(len(tokens), mask.device):
        logprobs = logprobs_of(watermark.reference, hidden[rows])
        chosen[rows] = at_temperature(logprobs, temperature).gather(1, tokens[rows])
        if watermark.keyed is not None:
            rewards = watermark.token_rewards(hidden[rows], None if read is None else read[rows])
            marked = ((logprobs + watermark.budget.tilt * rewards) / temperature).log_softmax(-1)
            chosen[rows, 1] = marked.gather(1, tokens[rows])[:, 0]
    plain, marked = (torch.zeros_like(samples.logprobs).masked_scatter(mask, column) for column in chosen.T)
    return plain, marked
