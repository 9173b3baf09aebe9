"""What the trainers need from PEFT."""

import copy
from dataclasses import replace
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from peft.tuners.lora import Linear
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import PreTrainedModel

from trl_watermark.models import frozen_copy, is_quantized


def runnable(policy: Any) -> PreTrainedModel:
    """The policy as a `transformers` model to sample from. Merging would round a quantised one's adapter away."""
    return unwrapped(policy) if is_quantized(policy) else merged(policy)


def inert_copy(policy: Any) -> PreTrainedModel:
    """`runnable`, frozen and with modules of its own, so that hooks on it never touch the policy."""
    return runnable(frozen_copy(policy, share_weights=True))


def unwrapped(policy: Any) -> PreTrainedModel:
    return policy.get_base_model() if isinstance(policy, PeftModel) else policy


@torch.no_grad()
def merged(policy: Any, adapter: str | None = None) -> PreTrainedModel:
    """The policy as a plain model. Merging into a copy spares the base weights the rounding of an unmerge."""
    if not isinstance(policy, PeftModel):
        return policy
    if is_quantized(policy):
        plain = frozen_copy(policy, share_weights=False).unload().dequantize()
        for name, layer in _adapted_layers(policy).items():
            plain.get_submodule(name).weight += layer.get_delta_weight(adapter or policy.active_adapter)
        return plain
    twin = frozen_copy(policy, share_weights=True)
    for layer in _adapted_layers(twin).values():
        for weight in layer.get_base_layer().parameters():
            weight.data = weight.data.clone()
    return twin.merge_and_unload(adapter_names=[adapter] if adapter else None)


@torch.no_grad()
def refresh(model: PreTrainedModel, policy: Any) -> None:
    """Bring an earlier `runnable(policy)` up to date in place, which keeps compiled steps bound to it."""
    if model is unwrapped(policy):
        return
    layers = _adapted_layers(policy)
    if all(_only_adds(layer) for layer in layers.values()):  # Copying a model's modules takes far longer than this.
        for name, layer in layers.items():
            plain, base = model.get_submodule(name), layer.get_base_layer()
            plain.load_state_dict(base.state_dict())
            for adapter in layer.lora_A.keys() & layer.active_adapters:
                plain.weight += layer.get_delta_weight(adapter)
    else:
        model.load_state_dict(merged(policy).state_dict())


def without_adapter(policy: PeftModel) -> PreTrainedModel:
    """The starting model, on the policy's own memory."""
    twin = frozen_copy(policy, share_weights=True)
    for module in twin.modules():
        if hasattr(module, "modules_to_save") and hasattr(module, "original_module"):
            for adapter in module.modules_to_save:  # `unload` would keep the trained copy.
                module.modules_to_save[adapter] = module.original_module
    return twin.unload()


def is_plain_lora(policy: PeftModel) -> bool:
    config = policy.active_peft_config
    # Other initialisations rewrite the base weights, and loading the widened adapter would do that differently.
    return (
        isinstance(config, LoraConfig) and config.init_lora_weights in (True, False, "gaussian") and not config.use_dora
    )


@torch.no_grad()
def widen(policy: PeftModel, layer_name: str, extra_rank: int) -> None:
    """Add `extra_rank` unused ranks at the end of the adapter on `layer_name`, leaving the function as it is."""
    adapter, config = policy.active_adapter, policy.active_peft_config
    layers = {name: layer for name, layer in _adapted_layers(policy).items() if adapter in layer.r}
    old = layers.get(layer_name)
    old_weights = (old.lora_A[adapter].weight, old.lora_B[adapter].weight) if old else None
    rank, scaling = (old.r[adapter] + extra_rank, old.scaling[adapter]) if old else (extra_rank, 1.0)
    alpha = scaling * (rank**0.5 if config.use_rslora else rank)
    dtype = next(weight.dtype for weight in policy.parameters() if weight.requires_grad)
    trained = [weight for weight in policy.parameters() if weight.requires_grad]

    policy.peft_config[adapter] = LoraConfig(
        r=rank,
        lora_alpha=alpha,
        target_modules=[layer_name],
        **{name: getattr(config, name) for name in ("lora_dropout", "use_rslora", "fan_in_fan_out", "bias")},
    )
    policy.base_model.inject_adapter(policy.get_base_model(), adapter)
    layer = policy.get_base_model().get_submodule(layer_name)
    reader, writer = layer.lora_A[adapter].to(dtype).weight, layer.lora_B[adapter].to(dtype).weight
    if old_weights is not None:
        reader[:-extra_rank], writer[:, :-extra_rank] = old_weights
    for weight in trained:
        weight.requires_grad_()

    widened = replace(copy.deepcopy(config), layers_to_transform=None, layers_pattern=None, exclude_modules=None)
    widened.target_modules = {*layers, layer_name}
    widened.rank_pattern = {layer_name: rank} | {k: v for k, v in config.rank_pattern.items() if k != layer_name}
    widened.alpha_pattern = {layer_name: alpha} | {k: v for k, v in config.alpha_pattern.items() if k != layer_name}
    policy.peft_config[adapter] = widened


def _adapted_layers(policy: PeftModel) -> dict[str, Any]:
    return {name: layer for name, layer in unwrapped(policy).named_modules() if isinstance(layer, BaseTunerLayer)}


def _only_adds(layer: Any) -> bool:
    return type(layer) is Linear and not layer.lora_variant and not any(layer.lora_bias.values())
