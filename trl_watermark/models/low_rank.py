"""A low-rank update to a linear layer."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import linear


@dataclass(frozen=True)
class LowRank:
    """Adds `inputs @ reader.T @ writer.T` to a linear layer's output."""

    reader: Tensor  # (rank, inputs)
    writer: Tensor  # (outputs, rank)

    def __call__(self, inputs: Tensor) -> Tensor:
        return linear(linear(inputs, self.reader.to(inputs)), self.writer.to(inputs))

    def scaled(self, factor: float) -> "LowRank":
        return LowRank(self.reader, self.writer * factor)

    def plus(self, other: "LowRank") -> "LowRank":
        return LowRank(torch.cat([self.reader, other.reader]), torch.cat([self.writer, other.writer], 1))


class Adding:
    """A forward hook that adds a low-rank update to a layer's output."""

    def __init__(self, update: LowRank) -> None:
        self.update = update

    def __call__(self, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output + self.update(inputs[0]).to(output.dtype)
