"""Putting paragraphs, and lines that were wrapped, back together."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

LIST_ITEM = re.compile(r"\s*([-*•●▪◦]|\d{1,3}[.)])\s")
MIN_WRAPPED_CHARACTERS = 25
NEARBY_LINES = 8
FULL = 0.88  # Letters differ in width, so a line may be full with this share of its longest neighbour's characters.
HYPHENATED_SHARE = 0.06  # Of lines. Compounds alone don't end more of them.

_SENTENCE_END = re.compile(r"""[.!?:]["'\u201d\u2019)*]*$""")
_UNSPACED = re.compile("[\u3000-\u30ff\u4e00-\u9fff\uff00-\uffef]")


@dataclass(frozen=True)
class Line:
    text: str
    follows_gap: bool | None = False  # Unknown at the top of a page.


def from_paragraphs(paragraphs: Sequence[str]) -> str:
    """An empty line between paragraphs, as a model writes them, unless the document has its own."""
    lines = "\0".join(paragraphs).strip("\0\n ").split("\0")
    return ("\n\n" if all(line.strip() for line in lines) else "\n").join(lines)


def unwrapped(lines: Sequence[Line]) -> str:
    """Join each line to the next where its end was the margin's doing: the next word wouldn't have fitted."""
    words = set(re.findall(r"\w+(?:-\w+)*", " ".join(line.text for line in lines).lower()))
    hyphenated = list(filter(None, (_halves(line.text, following.text) for line, following in pairwise(lines))))
    # A typesetter that splits words gives itself away by how often, or by one that stands whole elsewhere.
    splits_words = len(hyphenated) > max(2, HYPHENATED_SHARE * len(lines)) or any(
        "".join(halves).lower() in words for halves in hyphenated
    )
    has_gaps = sum(bool(line.follows_gap) for line in lines) > 1  # One may only set off a title.
    pieces = []
    for index, (line, following) in enumerate(pairwise(lines)):
        nearby = lines[max(0, index - NEARBY_LINES) : index + NEARBY_LINES]
        width = max(MIN_WRAPPED_CHARACTERS, *(len(other.text) for other in nearby))
        text, first_word = line.text, following.text.split()[0]
        needed = len(text) + 1 + len(first_word)
        ends_sentence = _SENTENCE_END.search(text[-8:])
        continues = first_word[0].islower() and not ends_sentence and needed > 0.6 * width
        is_full = needed > FULL * width and not LIST_ITEM.match(following.text)
        if following.follows_gap and not (continues and is_full):
            pieces.append(text + "\n\n")
        elif is_full or continues:
            pieces.append(_before_wrap(text, first_word, words, splits_words))
        else:
            is_tight = (has_gaps and following.follows_gap is not None) or LIST_ITEM.match(following.text)
            pieces.append(text + ("\n" if is_tight else "\n\n"))
    return "".join(pieces) + (lines[-1].text if lines else "")


def _before_wrap(text: str, first_word: str, words: set[str], splits_words: bool) -> str:
    if text.endswith("\u00ad"):
        return text[:-1]
    halves = _halves(text, first_word)
    if halves is None:
        return text if _UNSPACED.match(text[-1]) or re.search(r"\S[\u2013\u2014]$", text[-2:]) else text + " "
    is_compound = "-".join(halves).lower() in words or not halves[1][0].islower()
    return text[:-1] if splits_words and not is_compound else text


def _halves(text: str, following: str) -> tuple[str, str] | None:
    """The two sides of a hyphen that ends a line."""
    head, tail = text.endswith("-") and re.search(r"(\w+)-$", text[-40:]), re.match(r"\w+", following)
    return (head[1], tail[0]) if head and tail else None
