"""Filling an attention cache from prompts, with no work spent on padding or on a shared opening."""

from itertools import pairwise

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from trl_watermark.models import rows_per_pass
from trl_watermark.models.reading import Opening


def read_prompts(model: PreTrainedModel, ids: Tensor, mask: Tensor, cache: DynamicCache) -> Tensor:
    """Fill the empty `cache` as one pass over these left-padded prompts would. Returns each one's last state.

    A chat template's system turn is read once, and the rest in groups of like length. Every layer must keep plain
    keys and values for all its tokens.
    """
    width, lengths = ids.shape[1], mask.sum(1)
    columns = torch.arange(width, device=ids.device)
    ids = ids.gather(1, (columns - lengths[:, None]) % width)  # Padded on the right, where causality hides it.
    shared = min(int((ids == ids[0]).all(0).cumprod(0).sum()), int(lengths.min()) - 1)
    opening = Opening(model, ids[:1, :shared])

    order = lengths.argsort(descending=True, stable=True)
    states, keys_and_values = [], []
    for start, end in pairwise(_group_bounds((lengths[order] - shared).tolist(), ids.device)):
        rows = order[start:end]
        hidden, group = opening.continued(ids[rows, shared : int(lengths[rows[0]])])
        states.append(hidden[range(len(rows)), lengths[rows] - shared - 1])
        sources = (columns - width + lengths[rows, None]).clamp(min=0)[:, None, :, None]
        layers = [(layer.keys, layer.values) for layer in group.layers]
        keys_and_values.append([[part.take_along_dim(sources, 2) for part in layer] for layer in layers])

    places = order.argsort()
    for index in range(len(keys_and_values[0])):
        groups = [layers.pop(0) for layers in keys_and_values]
        cache.update(*(torch.cat(parts)[places] for parts in zip(*groups, strict=True)), index)
    return torch.cat(states)[places]


def _group_bounds(falling_lengths: list[int], device: torch.device) -> list[int]:
    bounds, count = [0], len(falling_lengths)
    while bounds[-1] < count:
        bounds.append(bounds[-1] + rows_per_pass(falling_lengths[bounds[-1]], device, count - bounds[-1]))
    return bounds
