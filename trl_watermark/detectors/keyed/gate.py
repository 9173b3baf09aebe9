"""The part of the keyed detector that co-training updates: how far to trust each token."""

import torch
from torch import Tensor, nn

from trl_watermark.detectors.keyed.features import TokenFeatures


class Gate(nn.Module):
    """Weights between 0 and 4, all 1 before training.

    It sees only facts that don't depend on the key. A trainable part that saw the key would void the p-value.
    """

    def __init__(self) -> None:
        super().__init__()
        self.state_network = _network(inputs=1, width=4)
        self.token_network = _network(inputs=6, width=16)

    def forward(self, features: TokenFeatures) -> Tensor:
        """(tokens, 1). In an unedited text every token is the model's own, so doubting any would only lose signal."""
        trust = 2 * torch.sigmoid(features.damage * self.token_network(features.token_facts))
        return 2 * torch.sigmoid(self.state_network(features.state_facts)) * trust


def _network(inputs: int, width: int) -> nn.Sequential:
    output = nn.Linear(width, 1, bias=False)
    nn.init.zeros_(output.weight)
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), output)
