"""Running a backbone over texts of any length."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor
from transformers import PreTrainedModel

from trl_watermark.models import context_length
from trl_watermark.models.reading import shared_states_of, states_of

WINDOW_TOKENS = 512


@dataclass(frozen=True)
class Window:
    """Tokens `start:end` of one text, read after the context `begin:start`."""

    text: int
    begin: int
    start: int
    end: int

    def __len__(self) -> int:
        return self.end - self.begin


def windows_of(text: int, length: int, size: int, overlap: int) -> Iterator[Window]:
    """Cover every token once."""
    start = 0
    while start < length:
        begin = max(0, start - overlap)
        window = Window(text, begin, start, min(length, begin + size))
        yield window
        start = window.end


def read_windows(
    backbone: PreTrainedModel, texts: Sequence[Sequence[int]], size: int = WINDOW_TOKENS, overlap: int | None = None
) -> Iterator[tuple[Window, Tensor]]:
    """Each window with its hidden states, (len(window), hidden). A text's windows come in their order."""
    size = min(size, context_length(backbone))
    overlap = size // 8 if overlap is None else overlap
    windows = [window for text, ids in enumerate(texts) for window in windows_of(text, len(ids), size, overlap)]
    firsts, others = ([window for window in windows if (window.start == 0) == first] for first in (True, False))
    for group, read in ((firsts, shared_states_of), (others, states_of)):
        for index, hidden in read(backbone, [texts[window.text][window.begin : window.end] for window in group]):
            yield group[index], hidden
