"""All that reaches into other libraries' objects, each with the reason that no public way will do."""

import inspect
from collections.abc import Callable
from functools import cache
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn


def graft(methods: type, trainer: object) -> None:
    """Give one trainer the methods that a class itself defines. The trainer keeps its class.

    A script has built its trainer by the time that it calls `add_watermark`, and goes on to call `train`, `save_model`
    and `push_to_hub` on it. No callback learns which checkpoint is resumed or where a model is saved, nor can one keep
    `Trainer` from uploading a model that no check has judged.
    """
    for name, function in vars(methods).items():
        if inspect.isfunction(function) and not name.startswith("__"):
            setattr(trainer, name, MethodType(function, trainer))


def call_through(wrapper: nn.Module, module: nn.Module, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Run `function` in place of `module.forward`, for one call of `wrapper`.

    DDP, FSDP and ZeRO gather weights and average gradients only around a call of the module that they wrap, and a
    model's own `forward` would build the logits of a whole batch at once.
    """
    own_forward = vars(module).get("forward")

    def restore() -> None:
        vars(module).pop("forward", None)
        if own_forward is not None:
            module.forward = own_forward

    def once(*arguments: Tensor) -> Tensor:
        restore()
        return function(*arguments)

    module.forward = once
    try:
        return wrapper(*inputs)
    finally:
        restore()


class Snapshot:
    """A model's modules and tensors as they are now, to go back to. It copies no weight, so none may change in place.

    PEFT can't take ranks out of an adapter, and its unmerging rounds. An optimiser needs the very same parameters.
    """

    CONTAINERS = ("_modules", "peft_config", "merged_adapters", "r", "lora_alpha", "scaling")

    def __init__(self, model: nn.Module) -> None:
        found = (vars(module).get(name) for module in model.modules() for name in self.CONTAINERS)
        hooks = (module._forward_hooks for module in model.modules() if isinstance(module, nn.Linear))
        self._containers: list[tuple[Any, Any]] = [
            (container, container.copy()) for container in (*found, *hooks) if isinstance(container, dict | list)
        ]
        self._tensors = [(weight, weight.data) for weight in model.parameters()]

    def restore(self) -> None:
        for container, content in self._containers:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(content)
        for weight, data in self._tensors:
            weight.data = data


def keep_four_bit_layout(model: nn.Module) -> None:
    """On a CPU with bf16 units, bitsandbytes repacks a layer when it is first run, and scrambles its scales when
    `state_dict` unpacks it. Saving a checkpoint would change the model."""
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            vars(layer)["support_avx512bf16_for_cpu"] = False


@cache
def let_torch_load_onto_numbered_cpu() -> None:
    """Among several CPU processes accelerate names the device "cpu:0", and `Trainer` resumes its optimiser onto it.

    `torch.load` doesn't know that name. Nothing else is affected: the name was an error before.
    """
    torch.serialization.register_package(11, lambda _: None, lambda data, place: data if place == "cpu:0" else None)
