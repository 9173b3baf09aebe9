"""A first fit of the mark, in closed form.

Each layer that adds to the hidden state writes an equal share of the wanted shift. The layers after it would react to
that share, and undo or garble it, so each of those gets an update that makes it overlook the shares written so far.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from transformers import PreTrainedModel

from trl_watermark.marking.anatomy import Anatomy, direct_responses, hooked
from trl_watermark.marking.examples import Batch, Examples
from trl_watermark.models.low_rank import LowRank

MOST_INPUTS = 4096  # Of a wider layer's inputs, only the most active are read. It bounds memory and overfitting.
WRITING_RIDGE, OVERLOOKING_RIDGE = 0.02, 0.003
POSITIONS_PER_INPUT = 8  # With fewer, the ridge grows.


class Regression:
    """Ridge regression that keeps sums, not rows."""

    def __init__(self, ridge: float) -> None:
        self.ridge = ridge
        self.count = 0

    def add(self, inputs: Tensor, targets: Tensor) -> None:
        inputs = inputs.float()
        if not self.count:
            self.width = inputs.shape[1]
            self.read = inputs.abs().mean(0).topk(min(self.width, MOST_INPUTS)).indices
            self.gram = inputs.new_zeros(len(self.read), len(self.read))
            self.cross = inputs.new_zeros(len(self.read), targets.shape[1])
        inputs = inputs[:, self.read]
        self.gram.addmm_(inputs.T, inputs)
        self.cross.addmm_(inputs.T, targets.to(inputs))
        self.count += len(inputs)

    def solve(self) -> Tensor:
        """(targets, inputs). Call it once."""
        diagonal = self.gram.diagonal()
        ridge = self.ridge * max(1, POSITIONS_PER_INPUT * len(diagonal) / self.count) ** 2
        diagonal += min(ridge, 1) * (diagonal + 0.1 * diagonal.median()) + 1e-12
        solution = self.cross.new_zeros(self.cross.shape[1], self.width)
        solution[:, self.read] = torch.linalg.solve(self.gram, self.cross).T
        return solution


def writing_updates(
    model: PreTrainedModel, anatomy: Anatomy, batches: Iterable[Batch], directions: Tensor
) -> dict[str, LowRank]:
    """`directions` is (context, hidden), and a batch's contexts times it are the wanted shift."""
    readers = {name: Regression(WRITING_RIDGE) for name in anatomy.writers}
    gains: dict[str, list[Tensor]] = {name: [] for name in anatomy.writers}
    inputs: dict[str, Tensor] = {}
    for batch in batches:
        with hooked(model, anatomy.writers, lambda name, given, _: inputs.update({name: given.detach()})):
            _, responses = direct_responses(model, anatomy.layers, lambda batch=batch: batch.run(model))  # type: ignore[misc]
        for name, regression in readers.items():
            # The norms after a layer scale its output by a factor for each position and a gain for each coordinate.
            response, root = batch.rows(responses[name]), batch.weights.sqrt()
            factor = response.abs().mean(1, keepdim=True).clamp(min=1e-12)
            gains[name].append((response / factor).mean(0))
            given = batch.rows(inputs[name])
            regression.add(given * (factor * root).to(given.device), batch.contexts * root)
    updates = {}
    for name, regression in readers.items():
        gain, reader = torch.stack(gains[name]).mean(0), regression.solve()
        inverse = gain / (gain**2 + (0.1 * gain.abs().median()) ** 2)
        updates[name] = LowRank(reader, (directions.to(gain) * inverse / len(readers)).T.to(reader))
    return updates


@torch.no_grad()
def overlooking_updates(
    model: PreTrainedModel, anatomy: Anatomy, batches: Iterable[Examples], written: dict[str, LowRank]
) -> dict[str, LowRank]:
    """For every other layer that the written shares reach, the update that best restores its unmarked output."""
    reached = anatomy.layers[anatomy.layers.index(anatomy.writers[0]) :]
    fits = {name: (Regression(OVERLOOKING_RIDGE), Regression(1e-4)) for name in reached if name not in written}
    unmarked: dict[str, Tensor] = {}

    def hold(name: str, inputs: Tensor, output: Tensor) -> Tensor:
        """Each layer sees what it would if all before it overlooked the mark perfectly, so one pass fits them all."""
        if name in written:
            return unmarked[name] + written[name](inputs)
        reader, writer = fits[name]
        reader.add(batch.rows(inputs), batch.contexts)
        writer.add(batch.contexts.to(output.device), batch.rows(unmarked[name]).float() - batch.rows(output))
        return unmarked[name]

    for batch in batches:
        with hooked(model, reached, lambda name, _, output: unmarked.update({name: output.clone()})):
            batch.run(model)
        with hooked(model, reached, hold):
            batch.run(model)
    return {name: LowRank(reader.solve(), writer.solve()) for name, (reader, writer) in fits.items()}
