"""The policy's loss on one micro-batch of a rollout."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trl_watermark.models import kl_divergence, logprobs_of, vocabulary_chunks
from trl_watermark.training.config import WatermarkPPOConfig
from trl_watermark.training.ppo import maths
from trl_watermark.training.ppo.trajectory import Trajectory, at_temperature
from trl_watermark.training.watermark import Watermark


def policy_loss(
    policy: PreTrainedModel, hidden: Tensor, batch: Trajectory, watermark: Watermark, args: WatermarkPPOConfig
) -> tuple[Tensor, dict[str, Tensor]]:
    """The mean loss over response tokens, and mean statistics, given the policy's (batch, response, hidden).

    Logits exist for a few positions at a time. Each chunk is differentiated at once, and the tensor returned hands
    the collected gradients on in a single backward pass.
    """
    mask = batch.samples.response_mask
    live = hidden[mask]
    head_weights = [weight for weight in policy.get_output_embeddings().parameters() if weight.requires_grad]
    columns = {
        "tokens": batch.samples.response_ids[mask],
        "old_logprobs": batch.samples.logprobs[mask],
        "advantages": batch.advantages[mask],
        "ref_hidden": batch.ref_hidden[mask],
    }
    if batch.backbone_hidden is not None:
        columns["backbone_hidden"] = batch.backbone_hidden[mask]

    hidden_gradient = torch.zeros_like(live)
    head_gradients = [torch.zeros_like(weight) for weight in head_weights]
    totals: dict[str, Any] = {}
    for rows in vocabulary_chunks(len(live), live.device):
        chunk = live[rows].detach().requires_grad_()
        terms = _token_terms(policy, watermark, args, chunk, **{name: part[rows] for name, part in columns.items()})
        hidden_gradient[rows], *gradients = torch.autograd.grad(terms["loss"].sum(), [chunk, *head_weights])
        for total, gradient in zip(head_gradients, gradients, strict=True):
            total += gradient
        totals = {name: totals.get(name, 0) + term.detach().sum() for name, term in terms.items()}

    pairs: list[tuple[Tensor | nn.Parameter, Tensor]] = [
        (live, hidden_gradient),
        *zip(head_weights, head_gradients, strict=True),
    ]
    carrier = torch.stack([(tensor * gradient).sum().float() for tensor, gradient in pairs]).sum() / len(live)
    means = {name: total / len(live) for name, total in totals.items()}
    return means["loss"] + (carrier - carrier.detach()), means


def _token_terms(
    policy: PreTrainedModel,
    watermark: Watermark,
    args: WatermarkPPOConfig,
    hidden: Tensor,
    tokens: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    ref_hidden: Tensor,
    backbone_hidden: Tensor | None = None,
) -> dict[str, Tensor]:
    """The negated objective at each position, as "loss", beside the statistics that are logged."""
    logprobs = logprobs_of(policy, hidden, args.temperature)
    probabilities = logprobs.exp()
    chosen = logprobs.gather(1, tokens[:, None])[:, 0]
    loss = surrogate = maths.clipped_policy_loss(chosen, old_logprobs, advantages, args.cliprange)
    ratios = (chosen - old_logprobs).exp()
    terms = {
        "loss/policy_avg": surrogate,
        "policy/approxkl_avg": 0.5 * (chosen - old_logprobs) ** 2,
        "policy/clipfrac_avg": (surrogate > -advantages * ratios).float(),
        "policy/entropy_avg": -maths.expectation(probabilities.detach(), logprobs.detach()),
        "val/ratio": ratios,
    }
    if args.kl_estimator != "exact" and not args.forward_kl_coef:
        return {"loss": loss, **terms}

    ref_logprobs = at_temperature(logprobs_of(watermark.reference, ref_hidden), args.temperature)
    if args.forward_kl_coef:
        loss = loss + args.forward_kl_coef * kl_divergence(ref_logprobs, logprobs)
    if args.kl_estimator == "exact":
        # The log-ratio's own gradient has a mean of zero, so holding it fixed saves passes over the vocabulary.
        costs = logprobs.detach() - ref_logprobs
        terms["objective/kl_per_token"] = maths.expectation(probabilities.detach(), costs)
        if watermark.keyed is not None:
            rewards = watermark.token_rewards(ref_hidden, backbone_hidden)
            terms["watermark/token_reward"] = maths.expectation(probabilities.detach() - ref_logprobs.exp(), rewards)
            # Rollouts' logits are divided by the temperature, so the same mark tilts them further. The reward's
            # weight scales with β, so that the mark keeps its share while β restrains the alignment.
            costs = costs.sub(rewards, alpha=watermark.budget.tilt / args.temperature)
        loss = loss + watermark.budget.beta * maths.expectation(probabilities, costs)
    return {"loss": loss, **terms}
