"""The classifier's trained parts: low-rank changes to a language model's upper blocks, and a scalar head."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from trl_watermark.models import decoder_of, frozen_copy
from trl_watermark.models.layers import block_of, linear_layers
from trl_watermark.models.low_rank import Adding, LowRank

RANK, SHARE_OF_BLOCKS = 8, 0.25


class Network(nn.Module):
    def __init__(self, backbone: PreTrainedModel, head: Tensor) -> None:
        """`head`, (output,), is where the head starts. The body starts as `backbone`, and shares its memory."""
        super().__init__()
        self.head = nn.Parameter(head.to(backbone.device))
        self.readers, self.writers = nn.ParameterList(), nn.ParameterList()
        self._bodies = [frozen_copy(backbone, share_weights=True)]  # In a list, so that it isn't stored or trained.
        first = int((1 - SHARE_OF_BLOCKS) * backbone.config.get_text_config().num_hidden_layers)
        decoder = set(decoder_of(self.body).modules())
        for name, layer in linear_layers(self.body).items():
            if layer in decoder and (block_of(name) or 0) >= first:
                inputs, outputs = _sizes(layer)
                self.readers.append(torch.randn(RANK, inputs).to(backbone.device) / math.sqrt(inputs))
                self.writers.append(torch.zeros(outputs, RANK, device=backbone.device))
                layer.register_forward_hook(Adding(LowRank(self.readers[-1], self.writers[-1])))

    @property
    def body(self) -> PreTrainedModel:
        return self._bodies[0]

    def direction(self) -> Tensor:
        """The head at the length of a standard normal vector, so that training can't change the scores' scale."""
        return normalize(self.head, dim=0) * math.sqrt(len(self.head))


def _sizes(layer: nn.Linear | Conv1D) -> tuple[int, int]:
    """Not from its weight, which may be quantised."""
    return (layer.nx, layer.nf) if isinstance(layer, Conv1D) else (layer.in_features, layer.out_features)
