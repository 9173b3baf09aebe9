"""The policy's loss on one micro-batch of a rollout."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trl_watermark.models import logprobs_of, vocabulary_chunks
from trl_watermark.training.ppo import maths
from trl_watermark.training.ppo.objectives import Objective
from trl_watermark.training.ppo.trajectory import Trajectory


def policy_loss(
    policy: PreTrainedModel, hidden: Tensor, batch: Trajectory, objective: Objective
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
        "reading": batch.reading[mask],
    }

    hidden_gradient = torch.zeros_like(live)
    head_gradients = [torch.zeros_like(weight) for weight in head_weights]
    totals: dict[str, Any] = {}
    for rows in vocabulary_chunks(len(live), live.device):
        chunk = live[rows].detach().requires_grad_()
        terms = _token_terms(policy, objective, chunk, **{name: part[rows] for name, part in columns.items()})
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
    objective: Objective,
    hidden: Tensor,
    tokens: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    ref_hidden: Tensor,
    reading: Tensor,
) -> dict[str, Tensor]:
    """The negated objective at each position, as "loss", beside the statistics that are logged."""
    logprobs = logprobs_of(policy, hidden, objective.args.temperature)
    probabilities = logprobs.exp()
    chosen = logprobs.gather(1, tokens[:, None])[:, 0]
    surrogate = maths.clipped_policy_loss(chosen, old_logprobs, advantages, objective.args.cliprange)
    ratios = (chosen - old_logprobs).exp()
    return {
        "loss/policy_avg": surrogate,
        "policy/approxkl_avg": 0.5 * (chosen - old_logprobs) ** 2,
        "policy/clipfrac_avg": (surrogate > -advantages * ratios).float(),
        "policy/entropy_avg": -maths.expectation(probabilities.detach(), logprobs.detach()),
        "val/ratio": ratios,
        **objective.token_loss(surrogate, logprobs, probabilities, ref_hidden, reading),
    }
