"""A model's linear layers and blocks, told from their names alone."""

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D


def linear_layers(model: PreTrainedModel) -> dict[str, nn.Linear | Conv1D]:
    """By name, without the output layer."""
    head = model.get_output_embeddings()
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and layer is not head
    }


def block_of(name: str) -> int | None:
    """7 for "model.layers.7.mlp.down_proj.weight"."""
    return next((int(step) for step in name.split(".") if step.isdecimal()), None)
