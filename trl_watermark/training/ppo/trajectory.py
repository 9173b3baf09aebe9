"""The record that a rollout hands to the update."""

from dataclasses import dataclass

from torch import Tensor

from trl_watermark.generation.sampler import Samples


@dataclass(frozen=True)
class Trajectory:
    """Sampled responses, with all that PPO needs to know about them."""

    samples: Samples
    ref_hidden: Tensor  # (batch, response, hidden)
    reading: Tensor  # (batch, response, any): what the mark needs to know of each position
    values: Tensor  # (batch, response)
    returns: Tensor  # (batch, response)
    advantages: Tensor  # (batch, response)

    def __getitem__(self, rows: Tensor) -> "Trajectory":
        return Trajectory(**{name: value[rows] for name, value in vars(self).items()})
