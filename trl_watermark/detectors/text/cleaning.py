"""Undoing what pasting, and cheap tricks, do to a text. Stored detectors' verdicts depend on every rule here.

No rule sees the key, so none can bias a p-value. After `_plain` and `_undisguised`, none adds or removes a word.
"""

import html
import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from transformers import PreTrainedTokenizerBase

MIN_WORDS_TO_JUDGE_CASE = 20
MIN_SHOUTED_WORDS = 8

_INVISIBLE = re.compile("[\u00ad\u034f\u180e\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff]")
_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_CYRILLIC_AND_GREEK = "аеорсухіјѕԁһԛԝАВЕКМНОРСТХУІЈЅ" + "οαινρΑΒΕΖΗΙΚΜΝΟΡΤΥΧ"  # noqa: RUF001
_TO_LATIN = str.maketrans(_CYRILLIC_AND_GREEK, "aeopcyxijsdhqwABEKMHOPCTXYIJS" + "oaivpABEZHIKMNOPTYX")
_FOREIGN = re.compile("[\u0370-\u052f]")
_WORD = re.compile(r"[^\W\d_]+")
_SENTENCE_START = re.compile(r"""(^|[.!?]["')]* |\n)["'(]*[^\W\d_]""")
_ENTITY = re.compile(r"&(#[0-9]{1,7}|#[xX][0-9a-fA-F]{1,6}|[A-Za-z][A-Za-z0-9]{1,31});")
_ACCENT = re.compile("[\u0300-\u036f\u0483-\u0489\u1ab0-\u1aff\u1dc0-\u1dff\u20d0-\u20ff\ufe20-\ufe2f]")
_WITHOUT_LOWER_CASE = re.compile(r"(?<!\S)(?:[^\sa-z]+(?:\s+|\Z))+")


@dataclass(frozen=True)
class Cleaner:
    """The rules of one version of the detector format."""

    version: int

    def clean(self, text: str, tokenizer: PreTrainedTokenizerBase) -> str:
        if self.version == 1:
            return with_case_restored(normalize(text), tokenizer)

        def quietened(run: re.Match[str]) -> str:
            is_shouted = sum(map(str.isupper, _WORD.findall(run[0]))) >= MIN_SHOUTED_WORDS
            return _in_usual_case(run[0], tokenizer) if is_shouted and run[0].isupper() else run[0]

        text = with_case_restored(normalize(_undisguised(text)), tokenizer, sentence_break=r"\w[.!?]\s+\w")
        return _WITHOUT_LOWER_CASE.sub(quietened, text)

    def spans_in_original(self, original: str, cleaned: str, spans: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        """Carry spans of characters from a cleaned text back to the original, widened to whole words."""
        words = list(re.finditer(r"\S+", original))
        plain_words = (_plain(word[0]) if self.version == 1 else _undisguised(word[0]) for word in words)
        cleaned_words_so_far = list(accumulate(len(word.split()) for word in plain_words))
        cleaned_words = [word.span() for word in re.finditer(r"\S+", cleaned)]

        def source(index: int) -> re.Match[str]:
            return words[bisect_right(cleaned_words_so_far, min(max(index, 0), len(cleaned_words) - 1))]

        return [
            (
                source(bisect_right(cleaned_words, start, key=lambda word: word[1])).start(),
                source(bisect_left(cleaned_words, end, key=lambda word: word[0]) - 1).end(),
            )
            for start, end in spans
        ]


def normalize(text: str) -> str:
    lines = [re.sub(r"(?<=\S)\s+", " ", line.rstrip()) for line in _plain(text).splitlines()]
    text = _without_look_alikes("\n".join(lines).strip())
    lines = text.split("\n")
    breaks = (" " if _is_hard_wrap(line, following) else "\n" for line, following in pairwise(lines))
    return "".join(line + next(breaks, "") for line in lines)


def with_case_restored(text: str, tokenizer: PreTrainedTokenizerBase, sentence_break: str = r"\w[.!?] \w") -> str:
    """If a text has lost its case, give each word the form that the tokenizer knows best. Otherwise leave it."""
    cased = _cased_words(text)
    num_lower = sum(word.islower() for word in cased)
    if len(cased) < MIN_WORDS_TO_JUDGE_CASE or 0.5 * len(cased) <= num_lower < len(cased):
        return text
    if not re.search(sentence_break, text):  # Not prose, so its case tells nothing.
        return text
    return _in_usual_case(text, tokenizer)


def _cased_words(text: str) -> list[str]:
    return [word for word in _WORD.findall(text) if word.lower() != word.upper()]


def _in_usual_case(text: str, tokenizer: PreTrainedTokenizerBase) -> str:
    distinct = {word.lower() for word in _cased_words(text)}
    forms = [form for word in distinct for form in (word, word.capitalize(), word.upper())]
    encoded = tokenizer([f" {form}" for form in forms], add_special_tokens=False).input_ids
    ranked = sorted(zip(map(_rarity, forms, encoded), forms, strict=True), reverse=True)
    best = {form.lower(): form for _, form in ranked}

    def restored(word: re.Match[str]) -> str:
        follows_apostrophe = word.start() > 1 and text[word.start() - 1] == "'" and text[word.start() - 2].isalpha()
        return word[0].lower() if follows_apostrophe else best.get(word[0].lower(), word[0])

    return _SENTENCE_START.sub(lambda start: start[0].upper(), _WORD.sub(restored, text))


def _undisguised(text: str) -> str:
    """Without HTML entities or piled-up accents. A language's own accents compose with their letters, and stay."""
    text = _plain(_ENTITY.sub(lambda entity: html.unescape(entity[0]), text))
    if len(_ACCENT.findall(text)) > len(text.split()) / 4:  # The first of a pile composes, so it takes this to find it.
        text = unicodedata.normalize("NFD", text)
    return _plain(_ACCENT.sub("", text))


def _plain(text: str) -> str:
    if text.isascii():
        return text
    visible = _INVISIBLE.sub("", text.encode(errors="replace").decode())
    return unicodedata.normalize("NFKC", visible.translate(_STRAIGHT_QUOTES))


def _is_hard_wrap(line: str, following: str) -> bool:
    """A break before a lower-case word, or after a full line that ends in mid-sentence."""
    if not (line[-1:].isalpha() or line.endswith(",")):
        return False
    return following[:1].islower() or (55 <= len(line) <= 80 and following[:1].isalpha())


def _without_look_alikes(text: str) -> str:
    if not _FOREIGN.search(text):
        return text
    # Real Greek or Cyrillic has letters without a Latin twin, and then only mixed words are suspect.
    is_all_disguise = not _FOREIGN.search(text.translate(_TO_LATIN))
    return _WORD.sub(
        lambda w: w[0].translate(_TO_LATIN) if is_all_disguise or re.search("[A-Za-z]", w[0]) else w[0], text
    )


def _rarity(form: str, ids: Sequence[int]) -> tuple[int, int, bool, bool]:
    """Fewer tokens, and then a lower id, mean a more common form. Lower case gets the benefit of the doubt."""
    rank = 0 if len(ids) > 1 else ids[0] * (1 if form.islower() else 2)
    return len(ids), rank, not form.islower(), form.isupper()
