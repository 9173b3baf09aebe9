"""A model in two halves: the decoder, which gives hidden states, and the head, which turns them into logits.

Reading them apart saves the logits that nobody needs. What a family does around its output layer is measured on the
model itself, so no family is named here.
"""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trl_watermark.errors import WatermarkError
from trl_watermark.models.batches import positions
from trl_watermark.models.loading import require_resident

TINY, HUGE = 2.0**-20, 2.0**40  # Logits that no cap bends, and that every cap stops.


class Head(NamedTuple):
    """logits = cap · tanh(scale · output_layer(input_scale · hidden) / cap), or the same without a cap."""

    input_scale: float
    scale: float
    cap: float | None


_HEADS: dict[tuple[Any, ...], Head] = {}


def decoder_of(model: PreTrainedModel) -> PreTrainedModel:
    """All that reads text, without the output layer or a multimodal model's other encoders."""
    decoder = model.get_decoder()
    return decoder if isinstance(decoder, PreTrainedModel) else model.base_model


def last_hidden_states(model: PreTrainedModel, ids: Tensor, mask: Tensor) -> Tensor:
    """What the head reads, (batch, length, hidden), on the device of `ids` even if the model spans several."""
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions(mask), "use_cache": False}
    return decoder_of(model)(**inputs).last_hidden_state.to(ids.device)


def logits_of(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    """The model's fp32 logits for `hidden`, on its device."""
    head, layer = head_of(model), model.get_output_embeddings()
    inputs = hidden if head.input_scale == 1 else hidden * head.input_scale
    with torch.autocast(hidden.device.type, enabled=False):  # Never narrower than the weights: see `load_causal_lm`.
        # `forward`, not a call: FSDP and ZeRO hook each call, and training runs many chunks inside one.
        logits = layer.forward(inputs.to(layer.weight.dtype)).to(hidden.device, torch.float32)
    if head.scale != 1:
        logits = logits * head.scale
    return head.cap * torch.tanh(logits / head.cap) if head.cap else logits


def head_of(model: PreTrainedModel) -> Head:
    """Measured once for each architecture, so that a sharded policy takes its starting model's."""
    settings = vars(model.config.get_text_config()).items()
    numbers = sorted((name, v) for name, v in settings if type(v) in (int, float) and not name.endswith("_id"))
    architecture = (model.config.model_type, *numbers)
    if architecture not in _HEADS:
        _HEADS[architecture] = _measure_head(model)
    return _HEADS[architecture]


@torch.no_grad()
def _measure_head(model: PreTrainedModel) -> Head:
    """Run the model once with known numbers in place of its output layer's, and see what becomes of them."""
    seen: dict[str, Tensor] = {}

    def keep_hidden(decoder: nn.Module, inputs: Any, output: Any) -> None:
        seen["hidden"] = output[0].to("cpu", torch.float32, copy=True)

    def substitute(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        seen["read"] = inputs[0].to("cpu", torch.float32)
        known = torch.full_like(output, TINY, dtype=torch.float32)
        known[..., 1] = HUGE
        return known

    with ExitStack() as hooks:
        hooks.enter_context(decoder_of(model).register_forward_hook(keep_hidden))
        hooks.enter_context(model.get_output_embeddings().register_forward_hook(substitute))
        logits = _own_logits(model, _some_ids(model))
    if seen.keys() != {"hidden", "read"} or seen["hidden"].shape != seen["read"].shape:
        raise _cannot_follow(model)
    tiny, huge = logits.flatten()[:2].tolist()
    input_scale = (seen["read"].norm() / seen["hidden"].norm()).nan_to_num(1).item()
    return Head(input_scale, tiny / TINY, huge if huge < tiny / TINY * HUGE / 2 else None)


@torch.no_grad()
def require_supported_head(model: PreTrainedModel) -> None:
    """Refuse, with the reason, a model that `last_hidden_states` and `logits_of` would get wrong."""
    name = type(model).__name__
    if model.config.is_encoder_decoder or not isinstance(model.get_output_embeddings(), nn.Linear):
        raise WatermarkError(f"{name} is not a decoder with one linear output layer, which trl-watermark needs.")
    require_resident(model)
    head_of(model)
    ids = _some_ids(model)
    theirs, other_ending = (_own_logits(model, text) for text in (ids, torch.cat([ids[:, :2], ids[:, 2:] + 4], 1)))
    if not theirs.isfinite().all():
        raise WatermarkError(f"{name} gives logits that aren't finite in {model.dtype}. Load it in bf16 or fp32.")
    tolerance = 0.02 * theirs.abs().max()
    if not model.training and (theirs - other_ending)[:, :2].abs().max() > tolerance:
        raise WatermarkError(f"{name} reads later tokens too, so it doesn't write from left to right.")
    ours = logits_of(model, last_hidden_states(model, ids, torch.ones_like(ids)))
    if ours.shape != theirs.shape or (ours - theirs).abs().max() > tolerance:
        raise _cannot_follow(model)


def _some_ids(model: PreTrainedModel) -> Tensor:
    return torch.arange(4, device=model.device)[None]


def _own_logits(model: PreTrainedModel, ids: Tensor) -> Tensor:
    """By the class's own `forward`: TRL and accelerate put others on the instance."""
    with torch.random.fork_rng([]):
        outputs = type(model).forward(model, input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
    return outputs.logits.to(ids.device, torch.float32)


def _cannot_follow(model: PreTrainedModel) -> WatermarkError:
    return WatermarkError(
        f"{type(model).__name__} does more to its last hidden state than a linear layer, a scale and a cap, "
        "and trl-watermark can't follow that."
    )
