"""Gradient steps that bring a first fit closer, and teach each part of it to do without the others."""

import random
from collections.abc import Iterable

import torch
from torch import Tensor
from transformers import PreTrainedModel

from trl_watermark.marking.anatomy import Anatomy, hooked
from trl_watermark.marking.examples import Batch
from trl_watermark.marking.weights import MarkWeights
from trl_watermark.models.low_rank import LowRank

READER_RATE, WRITER_RATE = 0.04, 0.08  # As shares of what a reader gives, and of a writer's weights.
WARMUP_STEPS = 4
DROPOUT = 0.3  # The share of steps without one block's updates, or without one kind of layer's.
WANTED_WITHOUT = 0.7  # The share of the shift that the rest must then still make.


class Adjustable:
    """An update plus a trained change. The change's units suit one learning rate, whatever the layer's scale."""

    def __init__(self, start: LowRank, inputs: Tensor) -> None:
        self.start = start
        energy = inputs.square().mean(0)
        read = (inputs @ start.reader.T).abs().mean()
        self.reader_unit = read * ((energy + energy.median() + 1e-12) * len(energy)).rsqrt()
        self.writer_unit = start.writer.square().mean().sqrt()
        self.reader_change = torch.zeros_like(start.reader, requires_grad=True)
        self.writer_change = torch.zeros_like(start.writer, requires_grad=True)

    def current(self) -> LowRank:
        reader = self.start.reader + self.reader_change * self.reader_unit
        return LowRank(reader, self.start.writer + self.writer_change * self.writer_unit)


@torch.no_grad()
def refined(
    model: PreTrainedModel,
    anatomy: Anatomy,
    updates: dict[str, LowRank],
    batches: Iterable[Batch],
    num_steps: int,
    directions: Tensor,
    metric: Tensor,
) -> dict[str, LowRank]:
    """A step for each of `batches`. `metric`, (hidden, hidden), gives a shift's variance in the logits."""
    parts: dict[str, Adjustable] = {}
    for step, batch in enumerate(batches):
        if not parts:
            parts = _adjustable(model, updates, batch)
            groups = [
                {"params": [part.reader_change for part in parts.values()], "lr": READER_RATE},
                {"params": [part.writer_change for part in parts.values()], "lr": WRITER_RATE},
            ]
            optimizer = torch.optim.Adam(groups, betas=(0.8, 0.98))
            rates = [group["lr"] for group in optimizer.param_groups]
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * min((step + 1) / WARMUP_STEPS, 1, 2 * (1 - step / num_steps))
        dropped = _dropped(anatomy)
        wanted = batch.hidden + (WANTED_WITHOUT if dropped else 1) * batch.contexts @ directions
        with torch.enable_grad():
            with MarkWeights({n: part.current() for n, part in parts.items() if n not in dropped}).applied_to(model):
                error = batch.rows(batch.run(model)) - wanted
            optimizer.zero_grad()
            loss = ((error @ metric) * error * batch.weights).sum(-1).mean()
            loss.backward(inputs=[weight for group in optimizer.param_groups for weight in group["params"]])
        optimizer.step()
    return {name: part.current() for name, part in parts.items()}


def _adjustable(model: PreTrainedModel, updates: dict[str, LowRank], batch: Batch) -> dict[str, Adjustable]:
    parts = {}

    def measure(name: str, inputs: Tensor, _: Tensor) -> None:
        parts[name] = Adjustable(updates[name], inputs.flatten(0, -2).float())

    with hooked(model, updates, measure):
        batch.run(model)
    return parts


def _dropped(anatomy: Anatomy) -> set[str]:
    """The last writer's block and kind carry the most, so those are the ones to learn to do without."""
    group = anatomy.group(anatomy.writers[-1], random.choice(["block", "kind"]))
    return group if random.random() < DROPOUT and not group.issuperset(anatomy.writers) else set()
