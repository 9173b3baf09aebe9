"""CSV and TSV, as people and spreadsheets save them."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator, Set
from itertools import chain, islice

from trl_watermark.data.decoding import with_plain_newlines
from trl_watermark.data.rows import WRITTEN_COLUMNS, column_name
from trl_watermark.errors import WatermarkError
from trl_watermark.files import MAX_TEXT_CHARACTERS

Record = dict[str, str] | None  # None is an empty row.

KNOWN_COLUMNS = {*WRITTEN_COLUMNS, "prompt", "chosen", "rejected"}
MAX_LINES_ABOVE_HEADER = 20
MAX_HEADING_WORDS = 4  # Where nothing else says that a file is a table.
DELIMITERS = ",;\t"


def delimiter_if_table(opening: list[str], known: Set[str], text_columns: Set[str]) -> str | None:
    """For lines that may as well be prose: their delimiter, "" for a table of one column, or None for no table."""
    opening = [line[:65536] for line in opening]
    start = header_index(opening[: MAX_LINES_ABOVE_HEADER + 1], known)
    if start is None:
        return None
    line, delimiter = opening[start], _delimiter(opening[start], DELIMITERS[::-1])
    has_title = bool("".join(opening[:start]).strip())
    names = _names(line, delimiter)
    if len(names) == 1:
        return "" if names[0] in text_columns and not has_title else None
    if known & set(names) and delimiter == "\t":
        return delimiter
    if any(len(name.split()) > MAX_HEADING_WORDS for name in names) and f"{delimiter} " in line:
        return None
    widths = {len(cells) for cells in list(csv.reader(opening[start:], delimiter=delimiter))[1:21] if cells}
    if known & set(names):
        return delimiter if widths == {len(names)} or f"{delimiter} " not in line else None
    are_names = all(name[:1].isalpha() and len(name.split()) <= MAX_HEADING_WORDS for name in names[1:])
    is_list = names[0] and not (names[0][0].isalpha() and names[0][-1].isalnum())
    return delimiter if are_names and not is_list and f"{delimiter} " not in line and widths == {len(names)} else None


def delimited_records(source: str, lines: Iterator[str], is_tsv: bool, known: Set[str]) -> Iterator[Record]:
    """One record for each row under the header. `lines` keep their own endings."""
    opening = list(islice(lines, MAX_LINES_ABOVE_HEADER + 1))
    start = header_index(opening, known)
    if start is None:
        return
    if any(line.startswith("```") for line in opening[:start]):
        raise WatermarkError(f"{source} is wrapped in a Markdown fence. Remove the ``` lines.")
    # Only the header is examined, because prose is full of commas and semicolons.
    delimiter = _delimiter(opening[start], DELIMITERS[::-1] if is_tsv else DELIMITERS)
    rows = _rows(source, chain(opening[start:], lines), opening[start], delimiter, start)
    yield from records_under(source, next(rows), rows)


def records_under(source: str, header: list[str], rows: Iterable[list[str]]) -> Iterator[Record]:
    names = [column_name(name) for name in header if name.strip()]
    if len(set(names)) < len(names):
        raise WatermarkError(f"{source} has two columns of the same name: {header}.")
    named = {name: index for index, name in enumerate(header) if name.strip()}
    for cells in rows:
        record = {
            name: with_plain_newlines(cells[index]) if index < len(cells) else "" for name, index in named.items()
        }
        yield record if "".join(cells).strip() else None


def header_index(lines: list[str], known: Set[str]) -> int | None:
    """The first line that names a known column, provided that those above it look like a title rather than rows."""
    csv.field_size_limit(MAX_TEXT_CHARACTERS)
    filled = [index for index, line in enumerate(lines) if line.strip(f"{DELIMITERS} \r\n")]
    for position, index in enumerate(filled):
        delimiter = _delimiter(lines[index], DELIMITERS[::-1] if "\t" in lines[index] else DELIMITERS)
        if known & set(names := _names(lines[index], delimiter)):
            above = (_names(lines[other], delimiter) for other in filled[:position])
            if all(sum(map(bool, row)) < max(len(names), 2) for row in above):
                return index
    return filled[0] if filled else None


def _names(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line[:65536].rstrip("\r\n")], delimiter=delimiter, skipinitialspace=True), [])
    return list(map(column_name, cells))


def _delimiter(line: str, candidates: str) -> str:
    unquoted = "".join(line.split('"')[::2])
    return "\t" if "\t" in unquoted.strip() else max(candidates, key=unquoted.count)


def _rows(source: str, lines: Iterator[str], header_line: str, delimiter: str, line_number: int) -> Iterator[list[str]]:
    """Some programs quote a TSV's cells and others never do, so its quotation marks may be the text's own."""
    taken: list[str] = []  # The lines of the row in hand.
    put_back: deque[str] = deque()

    def next_line() -> str:
        taken.append(put_back.popleft() if put_back else next(lines))
        return taken[-1]

    is_spaced = f"{delimiter} " in header_line  # Otherwise a leading space is the text's own, as a completion's is.
    width = None
    while True:
        line_number += len(taken)
        taken.clear()
        place = f"{source}, line {line_number + 1}"
        try:
            reader = csv.reader(iter(next_line, None), delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
            cells = next(reader, None)
        except csv.Error as error:
            cells = taken[0].rstrip("\r\n").split("\t")
            is_past_limit = sum(map(len, taken)) > MAX_TEXT_CHARACTERS
            if delimiter != "\t" or len(cells) != width or is_past_limit:
                raise WatermarkError(f"{place} is not valid CSV: {error}") from None
            put_back.extendleft(reversed(taken[1:]))
            del taken[1:]
        if cells is None:
            return
        width = width or len(cells)
        if delimiter == "\t" and len(taken) > 1 and _could_be_rows(taken, width, header_line):
            raise WatermarkError(
                f"{source}, lines {line_number + 1} to {line_number + len(taken)} may be one quoted text, or rows of "
                "which the first opens a quotation and the last closes one. Save the table as .csv, .xlsx or .jsonl."
            )
        if width == 1 and delimiter == "," and len(taken) == 1 and len(cells) > 1 and not taken[0].startswith('"'):
            cells = [taken[0].rstrip("\r\n")]  # Where a spreadsheet's delimiter is ";", commas go unquoted.
        if any(cell.strip() for cell in cells[width:]):
            raise WatermarkError(
                f"{place}: {len(cells)} cells under a header of {width}. A text with {delimiter!r} must be quoted."
            )
        yield cells


def _could_be_rows(lines: list[str], width: int, header_line: str) -> bool:
    if header_line.endswith("\r\n") and not lines[0].endswith("\r\n"):  # Excel's break inside a cell.
        return False
    tabs = [line.count("\t") for line in lines if line.strip()]
    has_tab_in_a_cell = sum(tabs) >= width
    return not any(tabs) if width == 1 else has_tab_in_a_cell and all(0 < count < width for count in tabs)
