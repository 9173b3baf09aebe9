"""The output layer's share of a mark, for a model whose blocks can't make it all.

Experts that are stored as one tensor take no update, and attention alone sees too little of the latest token. This is a
last resort, since what one tensor holds is the easiest part of a mark to remove.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from transformers import PreTrainedModel

from trl_watermark.detectors.outputs import embedding_chunks
from trl_watermark.marking.anatomy import FinalNorm
from trl_watermark.marking.examples import Batch
from trl_watermark.marking.least_squares import Regression
from trl_watermark.marking.weights import MarkWeights
from trl_watermark.models.low_rank import LowRank

RIDGE = 0.003


def shares_output_layer(model: PreTrainedModel, other: PreTrainedModel) -> bool:
    ours, theirs = (each.get_output_embeddings().weight for each in (model, other))
    return torch.equal(ours, theirs.to(ours))


def has_own_output_layer(model: PreTrainedModel) -> bool:
    """One that is tied to the input embeddings can't change alone."""
    return model.get_output_embeddings().weight.data_ptr() != model.get_input_embeddings().weight.data_ptr()


@torch.no_grad()
def completed_by_output_layer(
    model: PreTrainedModel,
    norm: FinalNorm,
    weights: MarkWeights,
    batches: Iterable[Batch],
    directions: Tensor,
    metric: Tensor,
) -> MarkWeights:
    """`weights`, and an update that adds what they miss along `directions`, (context, hidden)."""
    along = metric @ directions.T @ torch.linalg.pinv((directions @ metric @ directions.T).cpu()).to(metric)
    regression = Regression(RIDGE)
    with weights.applied_to(model):
        for batch in batches:
            marked, root = batch.rows(batch.run(model)).float(), batch.weights.sqrt()
            missed = batch.contexts - (marked - batch.hidden) @ along.to(marked)
            regression.add(marked * root, missed * root)
    reader, layer = regression.solve(), model.get_output_embeddings()
    writer = torch.cat([part @ directions.T for _, part in embedding_chunks(model, len(layer.weight), metric.device)])
    name = next(name for name, module in model.named_modules() if module is layer)
    updates = weights.updates | {name: LowRank(reader, writer)}
    return MarkWeights(updates, norm.name, output_shift=LowRank(reader, directions.T))
