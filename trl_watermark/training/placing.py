"""Where a mark's weights go in a policy. Nothing here changes memory that the starting model shares."""

import warnings
from dataclasses import replace
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from peft.utils.constants import DUMMY_TARGET_MODULES
from torch import nn
from transformers import PreTrainedModel

from trl_watermark.errors import WatermarkError
from trl_watermark.marking.weights import MarkWeights
from trl_watermark.models import is_quantized
from trl_watermark.models.low_rank import Adding, LowRank
from trl_watermark.training import lora
from trl_watermark.training.patches import Snapshot


def require_room(policy: Any) -> None:
    if is_quantized(policy) and not fits_in_adapter(policy):
        raise WatermarkError("A quantised model can be marked only through a plain LoRA adapter.")


def fits_in_adapter(policy: Any) -> bool:
    """Whether the policy is one LoRA adapter that adds to an unchanged base, and so can take more ranks."""
    if not lora.has_adapter(policy) or len(names := lora.active_adapters(policy)) != 1:
        return False
    config = policy.peft_config[names[0]]
    return (
        type(config) is LoraConfig
        and config.init_lora_weights in (True, False, "gaussian")  # Others may rewrite the base on loading.
        and not (config.lora_bias or config.bias != "none")
        and not any(getattr(layer, "lora_variant", None) for layer in lora.adapted_layers(policy).values())
    )


def looks_widened(policy: Any) -> bool:
    """Whether the adapter's config is as `widen` leaves one. PEFT keeps no record of where an adapter came from."""
    if not fits_in_adapter(policy):
        return False
    config = policy.peft_config[lora.active_adapters(policy)[0]]
    named = config.rank_pattern.keys() & config.alpha_pattern.keys() & lora.adapted_layers(policy).keys()
    return any(isinstance(config.alpha_pattern[name], float) for name in named)


def write(policy: Any, weights: MarkWeights) -> None:
    """Mark a policy that has finished training: in its adapter where that fits, or else merged with it."""
    if not (fits_in_adapter(policy) and _write_into_adapter(policy, weights)):
        _merge_adapter(policy)
        _write_into_layers(policy, weights)


def lay_under(policy: Any, weights: MarkWeights) -> None:
    """Mark a policy that is about to train. Beneath an adapter, the mark costs no time and meets no optimiser."""
    if is_quantized(policy):  # Four bits can't record it.
        model = lora.unwrapped(policy)
        output_layer = {name for name in weights.updates if model.get_submodule(name) is model.get_output_embeddings()}
        unquantised = {*_saved_whole(policy, weights), *output_layer, weights.final_norm}
        for name in weights.updates.keys() - unquantised:
            _layer(policy, name).register_forward_hook(Adding(weights.updates[name]))
        weights = _only(weights, unquantised)
    _write_into_layers(policy, weights)


def raise_up(policy: Any, weights: MarkWeights, base: PreTrainedModel) -> None:
    """After `lay_under` and training, move the mark to where saving the adapter keeps it. `base` is still unmarked."""
    if not fits_in_adapter(policy):
        _merge_adapter(policy)
        return
    beneath = _names(weights) - _saved_whole(policy, weights)
    for name in beneath:
        layer = _layer(policy, name)
        for key in [key for key, hook in layer._forward_hooks.items() if isinstance(hook, Adding)]:
            del layer._forward_hooks[key]  # Not by its handle, since `policy` may be a copy.
        for weight, unmarked in zip(layer.parameters(), base.get_submodule(name).parameters(), strict=True):
            weight.data = unmarked.data
    write(policy, _only(weights, beneath))


def as_saved(policy: Any) -> Any:
    """The policy, or a plain model in its place if its adapter alone would lack the mark."""
    return lora.merged(policy) if any(layer.merged for layer in lora.adapted_layers(policy).values()) else policy


@torch.no_grad()
def widen(policy: Any, updates: dict[str, LowRank], modules_to_save: list[str]) -> None:
    """Append `updates` to the LoRA adapter as further ranks. Its config then describes it, so that it loads again."""
    model, (adapter,) = lora.unwrapped(policy), lora.active_adapters(policy)
    config, layers = policy.peft_config[adapter], lora.adapted_layers(policy)
    layers = {name: layer for name, layer in layers.items() if _is_target_module(layer, adapter)}
    flags = [(weight, weight.requires_grad) for weight in model.parameters()]
    dtype = next(w.dtype for name, w in model.named_parameters() if ".lora_" in name and f".{adapter}" in name)

    wider, ranks, alphas = {}, {}, {}
    for name, update in updates.items():
        reader, writer, scaling = update.reader, update.writer, 1.0
        if (old := layers.get(name)) is not None:
            old_reader, old_writer = old.lora_A[adapter].weight, old.lora_B[adapter].weight
            scaling = old.scaling[adapter]
            reader = torch.cat([old_reader, reader.to(old_reader)])
            writer = torch.cat([old_writer, (writer / scaling).to(old_writer)], 1)
        wider[name], ranks[name] = (reader, writer), len(reader)
        alphas[name] = scaling * (len(reader) ** 0.5 if config.use_rslora else len(reader))

    shared = {name: getattr(config, name) for name in ("lora_dropout", "use_rslora", "fan_in_fan_out", "bias")}
    sizes = {"rank_pattern": ranks, "alpha_pattern": alphas, "modules_to_save": modules_to_save or None}
    # PEFT wants a target even where only modules are to be saved, as when a mark lacks nothing but its sharpening.
    targets = list(updates) or DUMMY_TARGET_MODULES
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # That the model has an adapter already.
        inject_adapter_in_model(LoraConfig(target_modules=targets, **sizes, **shared), model, adapter)
    for name, (reader, writer) in wider.items():
        layer = model.get_submodule(name)
        layer.lora_A[adapter].to(dtype).weight.copy_(reader)
        layer.lora_B[adapter].to(dtype).weight.copy_(writer)
    for weight, requires_grad in flags:
        weight.requires_grad_(requires_grad)

    policy.peft_config[adapter] = replace(
        config,
        target_modules=sorted({*layers, *updates}) or None,
        layers_to_transform=None,
        layers_pattern=None,
        exclude_modules=None,
        # The first pattern that matches counts.
        rank_pattern=ranks | {name: rank for name, rank in config.rank_pattern.items() if name not in ranks},
        alpha_pattern=alphas | {name: alpha for name, alpha in config.alpha_pattern.items() if name not in alphas},
        modules_to_save=[*(config.modules_to_save or ()), *modules_to_save] or None,
    )


def _write_into_adapter(policy: Any, weights: MarkWeights) -> bool:
    """False, with nothing changed, if PEFT takes no adapter on one of the layers, as on some of Mamba's."""
    new = _only(weights, _names(weights) - _saved_whole(policy, weights))
    before = Snapshot(policy)
    try:
        widen(policy, new.updates, sorted(_names(new) - new.updates.keys()))
    except ValueError:
        if is_quantized(policy):
            raise
        before.restore()
        return False
    _write_into_layers(policy, _only(weights, _names(weights) - new.updates.keys()))
    return True


def _write_into_layers(policy: Any, weights: MarkWeights) -> None:
    def own(name: str) -> nn.Module:
        layer = _layer(policy, name)
        for weight in layer.parameters():
            weight.data = weight.data.clone()
        return layer

    for name, update in weights.updates.items():
        MarkWeights({"layer": update}).write_into(nn.ModuleDict({"layer": own(name)}))
    if weights.final_norm is not None:
        replace(weights, updates={}, final_norm="norm").write_into(nn.ModuleDict({"norm": own(weights.final_norm)}))


def _is_target_module(layer: Any, adapter: str) -> bool:
    """Experts' tensors belong in `target_parameters` instead."""
    return isinstance(layer, LoraLayer) and not isinstance(layer, ParamWrapper) and adapter in layer.r


def _merge_adapter(policy: Any) -> None:
    for layer in lora.adapted_layers(policy).values():
        lora.merge_in_place(layer)


def _layer(policy: Any, name: str) -> nn.Module:
    """The module that computes what a plain model's `name` would, less any low-rank adapter on it."""
    layer = lora.unwrapped(policy).get_submodule(name)
    if _is_saved_whole(layer):
        return layer.modules_to_save[layer.active_adapters[0]]
    if isinstance(layer, ModulesToSaveWrapper):
        return layer.original_module
    return layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else layer


def _saved_whole(policy: Any, weights: MarkWeights) -> set[str]:
    """The marked modules of which the adapter has a copy of its own."""
    copies = tuple(f"{name}." for name, module in lora.unwrapped(policy).named_modules() if _is_saved_whole(module))
    return {name for name in _names(weights) if f"{name}.".startswith(copies)}


def _is_saved_whole(module: Any) -> bool:
    return isinstance(module, ModulesToSaveWrapper) and any(a in module.modules_to_save for a in module.active_adapters)


def _names(weights: MarkWeights) -> set[str]:
    return {*weights.updates, *([weights.final_norm] if weights.final_norm and weights.norm_changes else [])}


def _only(weights: MarkWeights, names: set[Any]) -> MarkWeights:
    updates = {name: update for name, update in weights.updates.items() if name in names}
    return replace(weights, updates=updates) if weights.final_norm in names else MarkWeights(updates)
