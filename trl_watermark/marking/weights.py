"""What a mark changes in a model's weights, and the ways to put it there."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from trl_watermark.models.low_rank import Adding, LowRank


@dataclass(frozen=True)
class MarkWeights:
    """Low-rank updates to linear layers, and a factor on the final norm's output. Names are a plain model's."""

    updates: dict[str, LowRank]
    final_norm: str | None = None
    sharpening: float = 1.0
    # What to add to each of the final norm's parameters, by its name in that module, to scale its output.
    norm_changes: dict[str, Tensor] = field(default_factory=dict)
    # The output layer's update, if it has one, as a shift of the final norm's output: `logits_of` runs no hook.
    output_shift: LowRank | None = None

    @contextmanager
    def applied_to(self, model: PreTrainedModel) -> Iterator[None]:
        """Mark what `model` computes while the block lasts, and leave its weights alone."""
        with ExitStack() as hooks:
            for name, update in self.updates.items():
                if (layer := model.get_submodule(name)) is not model.get_output_embeddings():
                    hooks.enter_context(layer.register_forward_hook(Adding(update)))
            if self.final_norm is not None:
                norm = model.get_submodule(self.final_norm)
                hooks.enter_context(norm.register_forward_hook(self._after_final_norm))
            yield

    def _after_final_norm(self, _: nn.Module, __: Any, output: Tensor) -> Tensor:
        return self.sharpening * (output + self.output_shift(output) if self.output_shift else output)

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
        updates = {name: vars(update) for name, update in self.updates.items()}
        return vars(self) | {"updates": updates, "output_shift": self.output_shift and vars(self.output_shift)}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        updates = {name: LowRank(**update) for name, update in state["updates"].items()}
        shift = LowRank(**state["output_shift"]) if state["output_shift"] else None
        return cls(updates, state["final_norm"], state["sharpening"], state["norm_changes"], shift)

    def scaled(self, factor: float) -> Self:
        """With `factor` times the updates, and the same sharpening."""
        updates = {name: update.scaled(factor) for name, update in self.updates.items()}
        return replace(self, updates=updates, output_shift=self.output_shift and self.output_shift.scaled(factor))


def _add_to(weight: Tensor, change: Tensor) -> None:
    weight.copy_(weight.float() + change.to(weight.device))
