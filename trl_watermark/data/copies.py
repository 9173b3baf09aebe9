"""Near-copies. A text that was posted ten times is flagged ten times, and is still one piece of evidence."""

import re
import unicodedata
import zlib
from bisect import bisect_right
from collections import Counter, defaultdict

RUN_WORDS = 4
SKETCH_SIZE = 128
MIN_SHARED_RUNS = 4
MIN_SHARE = 0.4  # Of the shorter text's runs. Changing one word in ten leaves two thirds of them.

_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u4e00-\u9fff]|[^\W\u0e00-\u0eff\u3040-\u30ff\u4e00-\u9fff]+")


class NearCopies:
    """Remembers each original by the smallest hashes of its runs of words, which are a fair sample of them."""

    def __init__(self) -> None:
        self._originals: list[tuple[str | int, int, int]] = []  # An id, its sketch's size, and the hash that ends it.
        self._holders: defaultdict[int, list[int]] = defaultdict(list)

    def original_of(self, text_id: str | int, text: str) -> str | int | None:
        """The id of an earlier text that this one mostly repeats or contains. If there is none, it is remembered."""
        words = _WORD.findall(unicodedata.normalize("NFKC", text).casefold())
        runs = (" ".join(words[start : start + RUN_WORDS]) for start in range(len(words) - RUN_WORDS + 1))
        hashes = sorted({zlib.crc32(run.encode()) for run in runs})
        shared = Counter(holder for value in hashes for holder in self._holders.get(value, ()))
        for holder, count in shared.most_common():
            original, size, end = self._originals[holder]
            if count >= max(MIN_SHARED_RUNS, MIN_SHARE * min(size, bisect_right(hashes, end))):
                return original
        sketch = hashes[:SKETCH_SIZE]
        for value in sketch:
            self._holders[value].append(len(self._originals))
        self._originals.append((text_id, len(sketch), sketch[-1] if len(hashes) > SKETCH_SIZE else 2**32))
        return None
