"""Edits to a text, by name. `rate` is the share of words or characters that an edit touches."""

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from trl_watermark.attacks.paraphrase import PARAPHRASERS, Paraphraser
from trl_watermark.attacks.strength import parse_strength
from trl_watermark.errors import WatermarkError

LOOK_ALIKES = dict(zip("aceiopsxyABCEHKMOPTX", "асеіорѕхуАВСЕНКМОРТХ", strict=True))  # noqa: RUF001


def _edit(pattern: str, text: str, rate: float, change: Callable[[str], str], rng: random.Random) -> str:
    return re.sub(pattern, lambda found: change(found[0]) if rng.random() < rate else found[0], text)


class Editor:
    """Applies attacks, drawing any added words and passages from `human_texts`."""

    def __init__(self, human_texts: Sequence[str], rng: random.Random) -> None:
        self.human_texts = human_texts
        self.rng = rng
        self._paraphrasers: dict[str, Paraphraser] = {}

    def __call__(self, attack: "TextAttack", texts: Sequence[str]) -> list[str]:
        if attack.is_paraphrase:
            if attack.kind not in self._paraphrasers:
                self._paraphrasers[attack.kind] = Paraphraser(attack.kind.removeprefix("paraphrase:"))
            return self._paraphrasers[attack.kind](texts, attack.strength)
        return [getattr(self, attack.kind)(text, attack.strength) for text in texts]

    @cached_property
    def words(self) -> list[str]:
        return sorted({word for text in self.human_texts for word in text.split()})

    def none(self, text: str, rate: float) -> str:
        return text

    def substitute(self, text: str, rate: float) -> str:
        return _edit(r"\S+", text, rate, lambda _: self.rng.choice(self.words), self.rng)

    def delete(self, text: str, rate: float) -> str:
        return _edit(r"\S+ ?", text, rate, lambda _: "", self.rng)

    def insert(self, text: str, rate: float) -> str:
        return _edit(r"\S+", text, rate, lambda word: f"{word} {self.rng.choice(self.words)}", self.rng)

    def truncate(self, text: str, rate: float) -> str:
        words = re.findall(r"\s*\S+", text)
        return "".join(words[: round(len(words) * (1 - rate))])

    def dilute(self, text: str, rate: float) -> str:
        """Set the text among human words, which then make up `rate` of the whole."""
        wanted = round(len(text.split()) * rate / (1 - rate))
        human: list[str] = []
        while len(human) < wanted:
            human += self.rng.choice(self.human_texts).split()
        cut = self.rng.randint(0, wanted)
        return "\n\n".join([" ".join(human[:cut]), text, " ".join(human[cut:wanted])])

    def lowercase(self, text: str, rate: float) -> str:
        return _edit(r"\S+", text, rate, str.lower, self.rng)

    def uppercase(self, text: str, rate: float) -> str:
        return _edit(r"\S+", text, rate, str.upper, self.rng)

    def spacing(self, text: str, rate: float) -> str:
        return _edit(" ", text, rate, lambda _: self.rng.choice(["  ", "   ", "\t", "\u00a0", "\u2009"]), self.rng)

    def lookalike(self, text: str, rate: float) -> str:
        return _edit(f"[{''.join(LOOK_ALIKES)}]", text, rate, LOOK_ALIKES.__getitem__, self.rng)

    def invisible(self, text: str, rate: float) -> str:
        return _edit(r"\S", text, rate, lambda letter: letter + self.rng.choice("\u200b\u200c\u200d\u2060"), self.rng)


# What each of `Editor`'s edits is called in a report.
LABELS = {
    "none": "no edit",
    "substitute": "{:.0%} of words replaced",
    "delete": "{:.0%} of words deleted",
    "insert": "{:.0%} more words inserted",
    "truncate": "last {:.0%} cut off",
    "dilute": "diluted in {:.0%} human text",
    "lowercase": "{:.0%} of words in lower case",
    "uppercase": "{:.0%} of words in upper case",
    "spacing": "{:.0%} of spaces changed",
    "lookalike": "{:.0%} of letters that have a look-alike swapped for it",
    "invisible": "a zero-width character after {:.0%} of characters",
}


@dataclass(frozen=True)
class TextAttack:
    """Written `kind:strength`, as in "substitute:0.2", "pegasus:1.5" or "paraphrase:OWNER/MODEL:1"."""

    kind: str
    strength: float

    @classmethod
    def parse(cls, name: str) -> Self:
        kind, _, strength = ("none:0" if name == "none" else name).rpartition(":")
        if kind not in LABELS and kind not in PARAPHRASERS and not kind.startswith("paraphrase:"):
            raise WatermarkError(f"Unknown attack {name!r}. Write KIND:STRENGTH, of {[*LABELS, *PARAPHRASERS][1:]}.")
        highest = 0.99 if kind == "dilute" else 1 if kind in LABELS else 100
        return cls(kind, parse_strength(name, strength, 0, highest))

    @property
    def is_paraphrase(self) -> bool:
        return self.kind not in LABELS

    @property
    def label(self) -> str:
        if not self.is_paraphrase:
            return LABELS[self.kind].format(self.strength)
        # A card shows this, and a model's own name may be a local path.
        return f"paraphrased by {self.kind if self.kind in PARAPHRASERS else 'a custom model'} at {self.strength:g}"
