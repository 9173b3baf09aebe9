"""The three forms in which `trlwm detect` prints its results."""

__lazy_modules__ = ["trl_watermark.detectors.base"]

import csv
import json
import re
import sys
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import asdict
from tempfile import TemporaryFile
from typing import Any

from trl_watermark.data.copies import NearCopies
from trl_watermark.data.entries import Entry
from trl_watermark.detectors.base import Detection
from trl_watermark.errors import printable

CSV_COLUMNS = (
    *("id", "verdict", "is_watermarked", "p_value", "score", "num_scored_tokens", "passages", "detector_id"),
    "copy_of",
)
EXCERPT_CHARACTERS = 160

_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_FORMULA = re.compile(r"\s*(?![-+]?[\d.]+\Z)[-+=@]")


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)


class Output(ABC):
    """Prints each result, and counts flagged texts that are near-copies as one."""

    def __init__(self) -> None:
        self.verdicts: Counter[str] = Counter()
        self._copies, self._num_copies = NearCopies(), 0

    @abstractmethod
    def write(self, entry: Entry, result: Detection, copy_of: str | int | None) -> None: ...

    def add(self, entry: Entry, result: Detection) -> None:
        copy_of = self._copies.original_of(entry.id, entry.text) if result.is_watermarked else None
        self.verdicts[result.verdict] += 1
        self._num_copies += copy_of is not None
        self.write(entry, result, copy_of)

    def close(self) -> None:
        sys.stdout.flush()

    def summarize(self) -> None:
        if self._num_copies:
            flagged = self.verdicts["watermarked"]
            distinct = flagged - self._num_copies
            pieces = "one piece" if distinct == 1 else f"{distinct:,} pieces"
            say(f"The {flagged:,} flagged texts are {pieces} of evidence, since near-copies count once.")


class PlainOutput(Output):
    def __init__(self, names_detector: bool) -> None:
        super().__init__()
        self.names_detector = names_detector

    def write(self, entry: Entry, result: Detection, copy_of: str | int | None) -> None:
        chance = f"p = {result.p_value:.2g}" if result.p_value > 1e-300 else "p < 1e-300"
        evidence = f"{chance}, score {result.score:.1f}, {result.num_scored_tokens} tokens"
        by = f" by detector {result.detector_id}" if self.names_detector else ""
        copy = "" if copy_of is None else f", a near-copy of {copy_of}"
        unplaced = "" if result.passages else "; the evidence doesn't say which part"
        verdict = {
            "watermarked": f"WATERMARKED ({evidence}){by}{copy}{unplaced}",
            "not_detected": f"no watermark found ({evidence})",
            "too_short": f"too short to judge ({result.num_scored_tokens} tokens, not counting repeats)",
        }[result.verdict]
        lines = [f"{result.id}: {verdict}"]
        for passage in result.passages:
            if passage.end - passage.start < len(entry.text.strip()):
                words = " ".join(entry.text[passage.start : passage.end].split())
                half = EXCERPT_CHARACTERS // 2
                excerpt = words if len(words) <= EXCERPT_CHARACTERS else f"{words[:half]} … {words[-half:]}"
                lines.append(f"  characters {passage.start} to {passage.end}: {excerpt}")
        print("\n".join(map(printable, lines)), flush=True)

    def summarize(self) -> None:
        super().summarize()
        if self.verdicts["not_detected"]:
            say('"No watermark found" does not mean that a person wrote the text.')


class JsonOutput(Output):
    def write(self, entry: Entry, result: Detection, copy_of: str | int | None) -> None:
        print(json.dumps(asdict(result) | {"copy_of": copy_of}), flush=True)


class CsvOutput(Output):
    """Rows wait on disk until it is closed, since the last one may bring a new column."""

    def __init__(self) -> None:
        super().__init__()
        self._columns = dict.fromkeys(CSV_COLUMNS)
        self._rows = TemporaryFile("w+", encoding="ascii")  # noqa: SIM115

    def write(self, entry: Entry, result: Detection, copy_of: str | int | None) -> None:
        passages = " ".join(f"{passage.start}..{passage.end}" for passage in result.passages)
        ours = vars(result) | {"id": _as_text(result.id), "passages": passages, "copy_of": _as_text(copy_of)}
        row = {column: ours[column] for column in CSV_COLUMNS}
        for heading, value in entry.columns.items():
            name = _as_text(heading)
            while name.lower() in CSV_COLUMNS or name in row:
                name = f"input_{name}"
            row[name] = _as_text(value)
        self._columns |= dict.fromkeys(row)
        print(json.dumps(row), file=self._rows)

    def close(self) -> None:
        with self._rows:
            self._rows.seek(0)
            table = csv.DictWriter(sys.stdout, list(self._columns))
            table.writeheader()
            table.writerows(map(json.loads, self._rows))
        super().close()


def _as_text(value: Any) -> str:
    """A user's cell, in a form that neither a terminal nor a spreadsheet will run."""
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    text = _CONTROL_CODES.sub(lambda code: printable(code[0]), "" if value is None else str(value))
    return f"'{text}" if _FORMULA.match(text) else text
