"""Starting PPO from the keyed reward's optimum, which is known in closed form.

Under a KL penalty the best policy adds `tilt · score(v)` to each logit. Scores are linear in the output embedding, so
that is a shift of the last hidden state, and a least-squares update of the last layer that writes to it can produce
the shift. Gradient steps reach the same place only slowly through the alignment reward's noise.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from trl_watermark.detectors.keyed.detector import KeyedDetector
from trl_watermark.generation.sampler import Samples
from trl_watermark.marking.edit import Edit, hooked
from trl_watermark.marking.fit import _directions
from trl_watermark.models import (
    kl_divergence,
    last_hidden_states,
    logprobs_of,
    mean_kl,
    solve_strength,
    vocabulary_chunks,
)

TEXTS_PER_PASS = 16
CALIBRATION_TEXTS = 48
CALIBRATION_TOKENS = 4096
RIDGE = 0.01

TokenRewards = Callable[[Tensor, Tensor | None], Tensor]


@torch.no_grad()
def last_writer(model: PreTrainedModel) -> str | None:
    """The name of the last linear layer that adds to every position's hidden state."""
    ids = torch.arange(7, device=model.device)[None]
    calls: list[tuple[str, int]] = []
    hooks = [
        layer.register_forward_hook(lambda _, __, output, name=name: calls.append((name, output.numel())))
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and "expert" not in name
    ]
    size = last_hidden_states(model, ids, torch.ones_like(ids)).numel()
    for hook in hooks:
        hook.remove()
    return next((name for name, output_size in reversed(calls) if output_size == size), None)


@torch.no_grad()
def tilt_for(
    token_rewards: TokenRewards, model: PreTrainedModel, samples: Samples, backbone_hidden: Tensor | None, kl: float
) -> float:
    """The tilt that costs `kl` nats a token on the starting model's `samples`."""
    hidden = samples.hidden[samples.response_mask][:CALIBRATION_TOKENS]
    read = None if backbone_hidden is None else backbone_hidden[samples.response_mask][:CALIBRATION_TOKENS]

    def cost(tilt: float) -> float:
        total = 0.0
        for rows in vocabulary_chunks(len(hidden), hidden.device):
            logprobs = logprobs_of(model, hidden[rows])
            rewards = token_rewards(hidden[rows], None if read is None else read[rows])
            tilted = (logprobs + tilt * rewards).log_softmax(-1)
            total += kl_divergence(tilted, logprobs).sum().item()
        return total / len(hidden)

    return solve_strength(cost, kl, start=math.sqrt(2 * kl))


def solve_edit(
    model: PreTrainedModel,
    layer_name: str,
    detector: KeyedDetector,
    samples: Sequence[Samples],
    readings: Sequence[Tensor],
    tilt: float,
    kl: float,
) -> Edit:
    """The update to `layer_name` that tilts `model` by about `tilt`, at a cost of `kl` a token.

    `readings` are the detector's backbone's states for `samples`.
    """
    layer = model.get_submodule(layer_name)
    batches = [batch[i : i + TEXTS_PER_PASS] for batch in samples for i in range(0, len(batch), TEXTS_PER_PASS)]
    probes = [_probe(model, layer, batch) for batch in batches]
    inputs, sensitivity, hidden = (torch.cat(part) for part in zip(*probes, strict=True))
    read = torch.cat([states[batch.response_mask] for batch, states in zip(samples, readings, strict=True)])

    # The final norm scales the layer's output by a factor for each position and a gain for each coordinate.
    position_scale = sensitivity.abs().mean(1, keepdim=True)
    gain = (sensitivity / position_scale).mean(0)
    inverse_gain = gain / (gain**2 + (0.1 * gain.abs().median()) ** 2)
    inputs = inputs * position_scale
    gram = (inputs.T @ inputs).double()
    gram.diagonal().add_(RIDGE * gram.diagonal().median() * max(1, 8 * len(gram) / len(inputs)) ** 2 + 1e-12)
    reader = torch.linalg.solve(gram, (inputs.T @ detector.basis.contexts(read)).double()).T.float()
    edit = Edit(reader, (_directions(model, detector)[0] * inverse_gain).T)

    trial = batches[: CALIBRATION_TEXTS // TEXTS_PER_PASS]
    before = hidden[: sum(int(batch.response_mask.sum()) for batch in trial)]

    @torch.no_grad()
    def cost(factor: float) -> float:
        with hooked(layer, lambda _: edit.scaled(factor)):
            after = torch.cat([batch.read_by(model)[batch.response_mask] for batch in trial])
        return mean_kl(model, after, model, before)

    return edit.scaled(solve_strength(cost, kl, start=tilt))


def _probe(model: PreTrainedModel, layer: nn.Module, samples: Samples) -> tuple[Tensor, Tensor, Tensor]:
    """At each response position: the layer's inputs, Hutchinson's estimate of diag(∂hidden/∂output), and `hidden`."""
    seen: list[Tensor] = []

    def cut_graph(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        seen.extend([inputs[0], output.detach().requires_grad_()])
        return seen[1].clone()

    with layer.register_forward_hook(cut_graph), torch.enable_grad():
        hidden = samples.read_by(model)
        signs = torch.randint_like(hidden, 2) * 2 - 1
        (gradient,) = torch.autograd.grad(hidden, seen[1], signs)
    inputs, gradient = (t.reshape(len(samples), -1, t.shape[-1])[:, -hidden.shape[1] :] for t in (seen[0], gradient))
    mask = samples.response_mask
    return inputs[mask].detach().float(), (gradient * signs)[mask].float(), hidden[mask].detach()
