"""A model's blocks and kinds of tensor, told from their names alone, and the attack that restores some of them."""

import re
from dataclasses import dataclass
from typing import Self

import torch
from transformers import PreTrainedModel

from trl_watermark.errors import WatermarkError
from trl_watermark.models import frozen_copy
from trl_watermark.models.layers import block_of

EACH_BLOCK, EACH_KIND = "each-block", "each-kind"


def kind_of(name: str) -> str:
    """Of "model.layers.7.mlp.down_proj.weight" it is mlp.down_proj, and of "model.norm.weight" it is norm."""
    steps = re.sub(r"\.(weight|bias)$", "", name).split(".")
    first = next((place for place, step in enumerate(steps) if step.isdecimal()), len(steps) - 1)
    return ".".join(step for step in steps[first:] if not step.isdecimal())


@dataclass(frozen=True)
class RestoreAttack:
    """Copies tensors back from the starting model: "restore:block-7", "restore:last-3" or "restore:down_proj"."""

    part: str
    kind = "restore"

    @classmethod
    def parse(cls, name: str) -> Self:
        part = name.partition(":")[2]
        if not re.fullmatch(rf"block-\d+|last-[1-9]\d*|{EACH_BLOCK}|{EACH_KIND}|[A-Za-z_][\w.]*", part, re.ASCII):
            raise WatermarkError(
                f"Unknown attack {name!r}. After 'restore:' write block-N, last-N, a kind of tensor such as down_proj, "
                f"{EACH_BLOCK} or {EACH_KIND}."
            )
        return cls(part)

    @property
    def label(self) -> str:
        place, _, number = self.part.partition("-")
        blocks = "the last block" if number == "1" else f"the last {number} blocks"
        restored = f"every {self.part}" if not number else f"block {number}" if place == "block" else blocks
        return f"{restored} restored from the starting model"

    def expanded(self, model: PreTrainedModel, starting_model: PreTrainedModel) -> list[Self]:
        """One attack for each block or kind that differs between the models, or else this one, checked."""
        if self.part not in (EACH_BLOCK, EACH_KIND):
            self._names(model)
            return [self]
        starting = counterparts(model, starting_model)
        changed = [name for name, weight in model.named_parameters() if not weight.equal(starting[name].to(weight))]
        blocks = [f"block-{block}" for block in map(block_of, changed) if block is not None]
        return [
            type(self)(part) for part in dict.fromkeys(blocks if self.part == EACH_BLOCK else map(kind_of, changed))
        ]

    def apply(self, model: PreTrainedModel, starting_model: PreTrainedModel, *_: object) -> PreTrainedModel:
        """A twin of `model` that shares its other weights."""
        twin, starting = frozen_copy(model, share_weights=True), counterparts(model, starting_model)
        for name in self._names(model):
            weight = twin.get_parameter(name)
            weight.data = starting[name].to(weight)
        return twin

    def _names(self, model: PreTrainedModel) -> list[str]:
        names = [name for name, _ in model.named_parameters()]
        count = model.config.get_text_config().num_hidden_layers
        if number := self.part.partition("-")[2]:
            blocks = range(count - int(number), count) if self.part.startswith("last") else [int(number)]
            chosen = [name for name in names if block_of(name) in blocks and int(number) <= count]
        else:
            chosen = [name for name in names if f".{kind_of(name)}".endswith(f".{self.part}")]
        if not chosen:
            kinds = ", ".join(dict.fromkeys(map(kind_of, names)))
            raise WatermarkError(
                f"Nothing matches restore:{self.part}. The model has blocks 0 to {count - 1}, and {kinds}."
            )
        return chosen


def counterparts(model: PreTrainedModel, starting_model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """The starting model's tensors. Rows that training added, as for new tokens, have none and stay as they are."""
    starting = {name: weight.detach() for name, weight in starting_model.named_parameters(remove_duplicate=False)}
    for name, weight in model.named_parameters():
        if name not in starting or starting[name].shape[1:] != weight.shape[1:]:
            raise WatermarkError(f"The starting model has no tensor like {name}, so the two can't be mixed.")
        if starting[name].shape != weight.shape:
            starting[name] = torch.cat([starting[name].to(weight), weight.detach()[len(starting[name]) :]])[
                : len(weight)
            ]
    return starting
