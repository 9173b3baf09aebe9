"""What a mark changes in a model's weights, and the ways to put it there."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D


@dataclass(frozen=True)
class LowRank:
    """Adds `inputs @ reader.T @ writer.T` to a linear layer's output."""

    reader: Tensor  # (rank, inputs)
    writer: Tensor  # (outputs, rank)

    def __call__(self, inputs: Tensor) -> Tensor:
        return linear(linear(inputs, self.reader.to(inputs)), self.writer.to(inputs))


@dataclass(frozen=True)
class MarkWeights:
    """Low-rank updates to linear layers, and a factor on the final norm's output. Names are a plain model's."""

    updates: dict[str, LowRank]
    final_norm: str | None = None
    sharpening: float = 1.0
    # What to add to each of the final norm's parameters, by its name in that module, to scale its output.
    norm_changes: dict[str, Tensor] = field(default_factory=dict)

    @contextmanager
    def applied_to(self, model: nn.Module) -> Iterator[None]:
        """Mark what `model` computes while the block lasts, and leave its weights alone."""
        with ExitStack() as hooks:
            for name, update in self.updates.items():
                hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(_add, update)))
            if self.final_norm is not None:
                norm = model.get_submodule(self.final_norm)
                hooks.enter_context(norm.register_forward_hook(lambda _, __, output: output * self.sharpening))
            yield

    @torch.no_grad()
    def write_into(self, model: nn.Module) -> None:
        """Change a plain model's weights in place."""
        for name, update in self.updates.items():
            layer = model.get_submodule(name)
            weight = layer.get_parameter("weight")
            change = update.writer.to(weight.device) @ update.reader.to(weight.device)
            _add_to(weight, change.T if isinstance(layer, Conv1D) else change)
        for name, change in self.norm_changes.items():
            _add_to(model.get_parameter(f"{self.final_norm}.{name}"), change)

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values only."""
        return vars(self) | {"updates": {name: vars(update) for name, update in self.updates.items()}}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        updates = {name: LowRank(**update) for name, update in state["updates"].items()}
        return cls(updates, state["final_norm"], state["sharpening"], state["norm_changes"])


def _add(update: LowRank, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output + update(inputs[0]).to(output.dtype)


def _add_to(weight: Tensor, change: Tensor) -> None:
    weight.copy_(weight.float() + change.to(weight.device))
