"""The part of the keyed detector that co-training updates: how far to trust each token."""

import math
import random
from collections import deque
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, normalize

from trl_watermark.detectors.keyed.features import TokenFeatures
from trl_watermark.detectors.keyed.tally import z_scores

REPLAY_TEXTS = 1024
STEPS, TEXTS_PER_STEP = 4, 32
TYPICAL_STRENGTH = 0.4  # A marked text's score, over the root of its length.


class Trust(nn.Module):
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
        return self.of_states(features.state_facts) * trust

    def of_states(self, state_facts: Tensor) -> Tensor:
        """(positions, 1): the part that is known before a token is drawn, and so can steer the mark."""
        return 2 * torch.sigmoid(self.state_network(state_facts))


class TrustTrainer:
    """The pairwise loss, averaged over keys.

    Under the real key, `Trust` could gain by trusting whatever an edit adds that this key happens to like, and unmarked
    texts would gain as much.
    """

    def __init__(self, trust: Trust, learning_rate: float) -> None:
        self.trust = trust
        self.learning_rate = learning_rate
        # Edited texts, each with the key matrix that its original favours.
        self._marked: deque[tuple[TokenFeatures, Tensor]] = deque(maxlen=REPLAY_TEXTS)

    @cached_property
    def _optimizer(self) -> torch.optim.Optimizer:
        """Made late: the first optimiser in a process takes a second to import."""
        return torch.optim.AdamW(self.trust.parameters(), self.learning_rate)

    def learn(self, pairs: Iterable[tuple[TokenFeatures, TokenFeatures]]) -> dict[str, float]:
        """From marked texts, each before and after an edit."""
        self._marked.extend((edited, _favoured_matrix(original)) for original, edited in pairs)
        if not self._marked:
            return {}
        for _ in range(STEPS):
            marked = torch.stack([self._score(*drawn) for drawn in random.choices(self._marked, k=TEXTS_PER_STEP)])
            unmarked = torch.randn_like(marked)  # Their distribution over keys, whatever the trust and the edit.
            loss = -logsigmoid(marked[:, None] - unmarked[None]).mean()
            self._optimizer.zero_grad()
            loss.backward()
            self._optimizer.step()
        return {"loss": loss.item(), "margin": marked.mean().item()}

    @torch.no_grad()
    def typical_trust(self) -> Tensor:
        """The root mean square of `Trust.of_states`, each position counting by what a mark there costs in KL."""
        facts = torch.cat([text.state_facts for text, _ in self._marked])
        costs = torch.cat([text.contexts.square().sum(1) * text.residuals.square().sum(1) for text, _ in self._marked])
        return (self.trust.of_states(facts)[:, 0].square() @ costs / costs.sum()).sqrt()

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self._optimizer.state_dict(),
            "marked": [tuple(features) for features, _ in self._marked],
            "matrices": [matrix for _, matrix in self._marked],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state["optimizer"])
        texts = [TokenFeatures(*features) for features in state["marked"]]
        self._marked = deque(zip(texts, state["matrices"], strict=True), REPLAY_TEXTS)

    def _score(self, text: TokenFeatures, matrix: Tensor) -> Tensor:
        return z_scores((self.trust(text) * text.contexts).T @ text.residuals, matrix)


def _favoured_matrix(text: TokenFeatures) -> Tensor:
    """The mean of the key matrices that could have marked this text."""
    total = text.contexts.T @ text.residuals
    direction = normalize(total.flatten(), dim=0).view_as(total)
    return TYPICAL_STRENGTH * math.sqrt(len(text.tokens)) * direction


def _network(inputs: int, width: int) -> nn.Sequential:
    output = nn.Linear(width, 1, bias=False)
    nn.init.zeros_(output.weight)
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), output)
