"""A low-rank update to one layer, and the ways to put it into a model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.utils.hooks import RemovableHandle
from transformers.pytorch_utils import Conv1D


@dataclass(frozen=True)
class Edit:
    """Adds `inputs @ reader.T @ writer.T` to one layer's output."""

    reader: Tensor  # (rank, inputs)
    writer: Tensor  # (hidden, rank)

    def scaled(self, factor: float) -> "Edit":
        return Edit(self.reader, self.writer * factor)

    def to(self, device: torch.device | str) -> "Edit":
        return Edit(self.reader.to(device), self.writer.to(device))


def hooked(layer: nn.Module, edit_for: Callable[[Any], Edit | None]) -> RemovableHandle:
    """Add an edit to the layer's output and leave its weights alone. `edit_for` is asked at each call."""

    def add(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        edit = edit_for(module)
        return output if edit is None else output + (inputs[0].float() @ edit.reader.T @ edit.writer.T).to(output.dtype)

    return layer.register_forward_hook(add)


@torch.no_grad()
def write(policy: Any, layer_name: str, edit: Edit, previous: Edit | None) -> None:
    """Put `edit` in place of `previous`: in the weights, or in the adapter ranks that `lora.widen` set aside."""
    if isinstance(policy, PeftModel):
        reader, writer, scaling = _adapter(policy, layer_name)
        reader.weight[-len(edit.reader) :] = edit.reader
        writer.weight[:, -len(edit.reader) :] = edit.writer / scaling
    else:
        layer = policy.get_submodule(layer_name)
        update = edit.writer @ edit.reader - (previous.writer @ previous.reader if previous else 0)
        layer.weight.copy_(layer.weight.float() + (update.T if isinstance(layer, Conv1D) else update))


def freeze_ranks(policy: PeftModel, layer_name: str, rank: int) -> None:
    """Adam's steps are sized for a fresh adapter, and would drown the edit's small, exact weights.

    The hooks are on the modules, because sharding replaces their parameters.
    """

    def without_gradient(axis: int) -> Callable[..., Tensor]:
        def recompute(module: nn.Linear, inputs: tuple[Tensor, ...], _: Tensor) -> Tensor:
            trained, fixed = module.weight.split([module.weight.shape[axis] - rank, rank], axis)
            return linear(inputs[0], torch.cat([trained, fixed.detach()], axis), module.bias)

        return recompute

    reader, writer, _ = _adapter(policy, layer_name)
    reader.register_forward_hook(without_gradient(0))
    writer.register_forward_hook(without_gradient(1))


def _adapter(policy: PeftModel, layer_name: str) -> tuple[nn.Linear, nn.Linear, float]:
    layer, adapter = policy.get_base_model().get_submodule(layer_name), policy.active_adapter
    return layer.lora_A[adapter], layer.lora_B[adapter], layer.scaling[adapter]
