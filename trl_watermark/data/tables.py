"""CSV and TSV, as people and spreadsheets save them."""

import csv
from collections.abc import Iterator
from itertools import chain, islice

from trl_watermark.errors import WatermarkError
from trl_watermark.files import MAX_TEXT_CHARACTERS

KNOWN_COLUMNS = {"text", "prompt", "completion", "chosen", "rejected"}
MAX_LINES_ABOVE_HEADER = 20
DELIMITERS = ",;\t"


def header_cells(line: str) -> list[str]:
    """The line's cells if it names a column that some command reads, or else nothing."""
    cells = [cell.strip().strip('"').strip().lower() for cell in line.split(_delimiter(line))]
    return cells if KNOWN_COLUMNS & set(cells) else []


def table_records(source: str, lines: Iterator[str], is_tsv: bool) -> Iterator[dict[str, str] | None]:
    """One record for each row under the header, and None for an empty row."""
    opening = list(islice(lines, MAX_LINES_ABOVE_HEADER + 1))
    start = _header_index(opening)
    if start is None:
        return
    if any(line.startswith("```") for line in opening[:start]):
        raise WatermarkError(f"{source} is wrapped in a Markdown fence. Remove the ``` lines.")
    header_line = opening[start]
    # Only the header is examined, because prose is full of commas and semicolons.
    delimiter = _delimiter(header_line, DELIMITERS[::-1] if is_tsv else DELIMITERS)
    csv.field_size_limit(MAX_TEXT_CHARACTERS)
    is_spaced = f"{delimiter} " in header_line  # Otherwise a leading space is the text's own, as a completion's is.
    table = csv.reader(chain(opening[start:], lines), delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    try:
        header = next(table)
        names = [name.strip().lower() for name in header if name.strip()]
        if len(set(names)) < len(names):
            raise WatermarkError(f"{source} has two columns of the same name: {header}.")
        for cells in table:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise WatermarkError(
                    f"{source}, line {start + table.line_num}: {len(cells)} cells under a header of {len(header)}. "
                    f"A text that holds {delimiter!r} must be quoted."
                )
            is_empty = not "".join(cells).strip()
            yield None if is_empty else dict(zip(header, cells + [""] * len(header), strict=False))
    except csv.Error as error:
        raise WatermarkError(f"{source}, line {start + table.line_num} is not valid CSV: {error}") from None


def _delimiter(line: str, candidates: str = DELIMITERS) -> str:
    return max(candidates, key=line.count)


def _header_index(lines: list[str]) -> int | None:
    """The first line that names a known column, provided that those above it look like a title rather than rows."""
    filled = [index for index, line in enumerate(lines) if line.strip(f"{DELIMITERS} \n")]
    for position, index in enumerate(filled):
        if cells := header_cells(lines[index]):
            delimiter = _delimiter(lines[index])
            above = (next(csv.reader([lines[other]], delimiter=delimiter)) for other in filled[:position])
            if all(sum(bool(cell.strip()) for cell in row) < max(len(cells), 2) for row in above):
                return index
    return filled[0] if filled else None
