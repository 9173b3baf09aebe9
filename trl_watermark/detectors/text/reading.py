"""Running a backbone over texts of any length."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor
from transformers import PreTrainedModel

from trl_watermark.models import context_length, last_hidden_states, pad, rows_per_pass

WINDOW_TOKENS = 512
BATCH_TOKENS = 16384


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
    """Each window with its hidden states, (len(window), hidden), longest first so that batches need little padding."""
    size = min(size, context_length(backbone))
    overlap = size // 8 if overlap is None else overlap
    windows = [window for text, ids in enumerate(texts) for window in windows_of(text, len(ids), size, overlap)]
    windows.sort(key=len, reverse=True)
    done = 0
    while done < len(windows):
        length = len(windows[done])
        batch = windows[done : done + rows_per_pass(length, backbone.device, BATCH_TOKENS // length)]
        ids, mask = pad([texts[window.text][window.begin : window.end] for window in batch], backbone.device)
        for window, hidden in zip(batch, last_hidden_states(backbone, ids, mask), strict=True):
            yield window, hidden[: len(window)]
        done += len(batch)
