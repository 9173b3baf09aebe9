"""PDF, which stores where each line stands rather than paragraphs."""

import io
import logging
import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from pypdf import PageObject, PasswordType, PdfReader, mult

from trl_watermark.data.documents import require_within
from trl_watermark.data.documents.lines import Line, unwrapped
from trl_watermark.errors import WatermarkError

GAP = 1.25  # Times the usual step from line to line.
MARGIN_LINES = 2  # At a page's top and at its bottom, which may be a running title or a page number.

_PAGE_NUMBER = re.compile(r"\W*(page )?\d+( ?(of|/) ?\d+)?\W*", re.IGNORECASE)

logging.getLogger("pypdf").setLevel(logging.ERROR)  # It reports each flaw that it reads past.


@dataclass
class Printed:
    text: str
    height: float


def read_pdf(content: bytes, name: str, limit: int) -> tuple[str, str]:
    reader = PdfReader(io.BytesIO(content))
    if reader.is_encrypted and reader.decrypt("") == PasswordType.NOT_DECRYPTED:
        raise WatermarkError(f"{name} has a password. Save a copy without one.")
    size = 0
    for page in reader.pages:
        size += len(contents.get_data()) if (contents := page.get_contents()) is not None else 0
        require_within(size, limit, name)
    pages = _without_margins(list(map(_printed_lines, reader.pages)))
    num_empty = sum(not page for page in pages)
    if num_empty == len(pages):
        return "", "If it is a scan, run it through text recognition (OCR) first."
    note = f"{num_empty} of its {len(pages)} pages hold no text, and may be scans." if num_empty else ""
    return unwrapped(_with_gaps(pages)), note


def _printed_lines(page: PageObject) -> list[Printed]:
    lines = [Printed("", 0)]

    def visit(text: str, page_matrix: list[float], text_matrix: list[float], *_: Any) -> None:
        for index, piece in enumerate(text.split("\n")):
            if index:
                lines.append(Printed("", 0))
            if not lines[-1].text.strip():
                lines[-1].height = mult(text_matrix, page_matrix)[5]
            lines[-1].text += piece

    page.extract_text(visitor_text=visit)
    return [Printed(" ".join(line.text.split()), line.height) for line in lines if line.text.strip()]


def _without_margins(pages: list[list[Printed]]) -> list[list[Printed]]:
    """Drop page numbers, and lines that stand at the same height at the edge of most pages."""

    def pattern(line: Printed) -> tuple[str, int]:
        return re.sub(r"\d+", "0", line.text), round(line.height)

    def edges(page: list[Printed]) -> list[Printed]:
        ordered = sorted(page, key=lambda line: line.height)
        return ordered[:MARGIN_LINES] + ordered[-MARGIN_LINES:]

    counts = Counter(found for page in pages for found in set(map(pattern, edges(page))))

    def body(page: list[Printed]) -> list[Printed]:
        running = [line for line in edges(page) if counts[pattern(line)] >= max(2, len(pages) / 3)]
        numbers = [line for line in edges(page) if _PAGE_NUMBER.fullmatch(line.text[:40])]
        return [line for line in page if line not in running + numbers]

    return list(map(body, pages))


def _with_gaps(pages: list[list[Printed]]) -> list[Line]:
    steps = Counter(round(above.height - below.height) for page in pages for above, below in pairwise(page))
    # The smallest step that is common, since in a text of short paragraphs most steps are gaps.
    usual = min((step for step, count in steps.items() if step > 3 and count >= max(steps.values()) / 3), default=0)
    return [
        Line(line.text, page[index - 1].height - line.height > GAP * usual > 0 if index else None)
        for page in pages
        for index, line in enumerate(page)
    ]
