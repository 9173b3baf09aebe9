"""Plain models from a policy that may have an adapter: PEFT's own, or one from `model.add_adapter`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import Linear
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import nn
from transformers import PreTrainedModel

from trl_watermark.models import frozen_copy, is_quantized
from trl_watermark.models.low_rank import Adding, LowRank


def has_adapter(policy: Any) -> bool:
    return isinstance(policy, PeftModel) or getattr(policy, "_hf_peft_config_loaded", False)


def active_adapters(policy: Any) -> list[str]:
    return policy.active_adapters if isinstance(policy, PeftModel) else policy.active_adapters()


def unwrapped(policy: Any) -> PreTrainedModel:
    return policy.get_base_model() if isinstance(policy, PeftModel) else policy


def adapted_layers(policy: Any) -> dict[str, Any]:
    return {name: layer for name, layer in unwrapped(policy).named_modules() if isinstance(layer, BaseTunerLayer)}


def runnable(policy: Any) -> PreTrainedModel:
    """The policy as a `transformers` model to sample from. Merging would round a quantised one's adapter away."""
    return unwrapped(policy) if is_quantized(policy) else merged(policy)


@torch.no_grad()
def merged(policy: Any, adapter: str | None = None) -> PreTrainedModel:
    """The policy as a plain model. Merging into a copy spares the base weights the rounding of an unmerge."""
    if not has_adapter(policy):
        return policy
    adapters = [adapter] if adapter else None
    if not is_quantized(policy):
        return _plain_twin(policy, partial(_merge, adapters=adapters))
    # bitsandbytes would quantise each sum again.
    plain = _plain_twin(policy, partial(_merge_unless_added, adapters=adapters), share_weights=False).dequantize()
    for name, layer in adapted_layers(policy).items():
        for active in _added_by(layer, adapters):
            plain.get_submodule(name).weight += layer.get_delta_weight(active)
    return plain


@torch.no_grad()
def frozen_view(policy: Any) -> PreTrainedModel:
    """A frozen plain model that computes what the policy does now, on the policy's memory: LoRA becomes hooks."""

    output_weights = policy.get_output_embeddings().weight.data_ptr()

    def hook_or_merge(layer: Any) -> nn.Module:
        if not _only_adds(layer) or layer.weight.data_ptr() == output_weights:  # `logits_of` runs no hook.
            return _merge(layer)
        for active in _added_by(layer):
            writer = layer.lora_B[active].weight * layer.scaling[active]
            layer.base_layer.register_forward_hook(Adding(LowRank(layer.lora_A[active].weight, writer)))
        return layer.base_layer

    return merged(policy) if is_quantized(policy) else _plain_twin(policy, hook_or_merge)


def without_adapter(policy: Any) -> PreTrainedModel:
    """The adapter's base model, on the policy's own memory but for what training will change, such as biases."""
    trained = {weight.data_ptr() for weight in policy.parameters() if weight.requires_grad}
    base = _plain_twin(policy, _drop)
    for weight in base.parameters():
        if weight.data_ptr() in trained:
            weight.data = weight.data.clone()
    return base


@torch.no_grad()
def refresh(model: PreTrainedModel, policy: Any) -> None:
    """Bring an earlier `runnable(policy)` up to date in place, which keeps compiled steps bound to it."""
    if model is unwrapped(policy):
        return
    layers = adapted_layers(policy)
    if all(_only_adds(layer) for layer in layers.values()):  # Copying a model's modules takes far longer than this.
        for name, layer in layers.items():
            plain = model.get_submodule(name)
            plain.load_state_dict(layer.get_base_layer().state_dict())
            for active in _added_by(layer):
                plain.weight += layer.get_delta_weight(active)
    else:
        model.load_state_dict(merged(policy).state_dict())


def merge_in_place(layer: Any, adapters: list[str] | None = None) -> None:
    """The base weights that other models share stay as they were."""
    if isinstance(layer, BaseTunerLayer) and not layer.merged:
        for weight in layer.get_base_layer().parameters(recurse=False):
            weight.data = weight.data.clone()
        layer.merge(adapter_names=adapters)


def _plain_twin(policy: Any, plain: Callable[[Any], nn.Module], share_weights: bool = True) -> PreTrainedModel:
    """A frozen copy, with `plain(layer)` in place of each of PEFT's layers. `unload` takes only a `PeftModel`."""

    def strip(module: nn.Module) -> None:
        for name, child in list(module.named_children()):
            if isinstance(child, BaseTunerLayer | AuxiliaryTrainingWrapper):
                child = plain(child)
                while isinstance(child, BaseTunerLayer):  # Each adapted tensor of one module adds a layer around it.
                    child = plain(child)
                setattr(module, name, child)
            strip(child)

    twin = unwrapped(frozen_copy(policy, share_weights))
    strip(twin)
    # Such as NEFTune's, and one that would send a fit's gradients through every block.
    twin.get_input_embeddings()._forward_hooks.clear()
    for name in ("peft_config", "_hf_peft_config_loaded"):
        vars(twin).pop(name, None)
    if twin.get_output_embeddings() is not None and getattr(twin.config, "tie_word_embeddings", False):
        embeddings = (twin.get_input_embeddings().weight, twin.get_output_embeddings().weight)
        twin.config.tie_word_embeddings = embeddings[0].data_ptr() == embeddings[1].data_ptr()
    return twin


def _drop(layer: Any) -> nn.Module:
    return layer.original_module if isinstance(layer, AuxiliaryTrainingWrapper) else layer.get_base_layer()


def _merge(layer: Any, adapters: list[str] | None = None) -> nn.Module:
    if isinstance(layer, AuxiliaryTrainingWrapper):
        return layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=adapters)
    merge_in_place(layer, adapters)
    return layer.base_layer


def _merge_unless_added(layer: Any, adapters: list[str] | None) -> nn.Module:
    return (
        layer.base_layer
        if isinstance(layer, BaseTunerLayer) and _added_by(layer, adapters)
        else _merge(layer, adapters)
    )


def _added_by(layer: Any, adapters: list[str] | None = None) -> list[str]:
    return [name for name in adapters or layer.active_adapters if name in getattr(layer, "lora_A", ())]


def _only_adds(layer: Any) -> bool:
    return type(layer) is Linear and not (layer.lora_variant or layer.merged or any(layer.lora_bias.values()))
