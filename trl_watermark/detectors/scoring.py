"""Detectors that can score every candidate for the next token, so that their mark can be written into weights."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from trl_watermark.detectors.base import Detector, Negatives
from trl_watermark.detectors.outputs import OutputSpace
from trl_watermark.detectors.text.cleaning import Cleaner
from trl_watermark.detectors.text.reader import Reader, Reading, empty_turn
from trl_watermark.detectors.text.reading import read_windows
from trl_watermark.models import stop_token_ids

FIT_TOKENS = 96
VARIED_SHARE = 2 / 3  # For each answer to a prompt, so many texts that are full of names and facts.


class TokenScorer(Detector):
    """A token's score is a position's context, times its sign, times the token's column of `token_scores`."""

    @property
    @abstractmethod
    def basis(self) -> OutputSpace: ...

    @property
    @abstractmethod
    def num_fit_texts(self) -> int: ...

    @property
    @abstractmethod
    def token_scores(self) -> Tensor:
        """(context, vocabulary)."""

    @abstractmethod
    def marking_contexts(self, hidden: Tensor, logprobs: Tensor | None = None) -> Tensor:
        """What the mark should be at each of the backbone's states, (positions, context). `logprobs` saves work."""

    def marking_signs(self, ids: Tensor, mask: Tensor) -> Tensor:
        """(texts, length, 1 or context): how the tokens so far, (texts, length), turn the mark on the next one."""
        return torch.ones(*ids.shape, 1, device=ids.device)

    def token_rewards(self, hidden: Tensor, logprobs: Tensor | None = None) -> Tensor:
        """Every candidate's score before its sign, (positions, vocabulary), from the backbone's states."""
        return self.marking_contexts(hidden, logprobs) @ self.token_scores

    @property
    def reader(self) -> Reader:
        opening = self.state["opening"].tolist() if self.state else empty_turn(self.tokenizer)
        return Reader(self.tokenizer, Cleaner(2), tuple(opening))

    @cached_property
    def _outputs(self) -> Tensor:
        return self.basis.outputs(self.backbone).to(self.backbone.dtype)

    def _replace_state(self, state: dict[str, Tensor]) -> None:
        super().load_state_dict(state)
        for derived in ("_outputs", "token_scores"):
            vars(self).pop(derived, None)

    def _neutral_tokens(self) -> list[int]:
        newline = self.tokenizer.encode("\n", add_special_tokens=False)[-1:]
        return [*stop_token_ids(self.backbone, self.tokenizer), *newline]

    def _fitting_states(self, negatives: Negatives) -> tuple[list[str], list[Tensor], list[Tensor]]:
        """The starting model's usual answers, and the backbone's states on them and on varied texts."""
        reader, count = self.reader, self.num_fit_texts
        answers = negatives.sampled(count, FIT_TOKENS)
        usual = negatives.latest_states(self.backbone) or self._states(reader.read(answers))
        others = negatives.varied(math.ceil(VARIED_SHARE * count), FIT_TOKENS)
        varied = negatives.latest_states(self.backbone) or self._states(replace(reader, opening=()).read(others))
        return answers, usual, varied

    def _states(self, readings: Sequence[Reading]) -> list[Tensor]:
        """(positions, hidden) a text. The first position is left out: an attention sink's state is like no other."""
        windows = read_windows(self.backbone, [reading.ids for reading in readings])
        in_order = sorted(windows, key=lambda found: found[0].text)
        return [states[max(readings[window.text].start - 1, 1) :] for window, states in in_order]
