"""Excel's workbooks, whose cells are read as the text that a CSV of them would hold."""

import warnings
from collections.abc import Iterator, Set
from itertools import chain, islice
from typing import Any

from openpyxl import load_workbook
from openpyxl.utils.escape import unescape

from trl_watermark.data.documents import require_within, unpacked
from trl_watermark.data.rows import column_name
from trl_watermark.data.tables import MAX_LINES_ABOVE_HEADER, Record, header_index, records_under

MAX_ROWS = 2**20  # Excel's own.

warnings.filterwarnings("ignore", module="openpyxl")  # Of styles and extensions that it would lose on saving.


def read_xlsx(content: bytes, name: str, known: Set[str], limit: int) -> Iterator[tuple[str, Iterator[Record], str]]:
    """Each visible sheet that has a known column: its location, its records, and a note that names the others."""
    workbook = load_workbook(unpacked(content, name, limit), read_only=True, data_only=True, keep_links=False)
    tables = {sheet: table for sheet in workbook.worksheets if (table := _table(_rows(sheet, name, limit), known))}
    visible = [sheet for sheet in tables if sheet.sheet_state == "visible"]
    chosen = [sheet for sheet in visible if known & set(map(column_name, tables[sheet][0]))] or visible[:1]
    others = ", ".join(sheet.title for sheet in tables if sheet not in chosen)
    note = others and f"These sheets are hidden or have no column of texts, and weren't read: {others}."
    for sheet in chosen:
        source = f"{name}:{sheet.title}" if len(chosen) > 1 else name
        yield source, records_under(source, *tables[sheet]), note


def _table(rows: Iterator[list[str]], known: Set[str]) -> tuple[list[str], Iterator[list[str]]] | None:
    first = next(filter(any, rows), None)
    opening = [first, *islice(rows, MAX_LINES_ABOVE_HEADER)] if first else []
    start = header_index(["\t".join(" ".join(cell.split()) for cell in row) for row in opening], known)
    return None if start is None else (opening[start], chain(opening[start + 1 :], rows))


def _rows(sheet: Any, name: str, limit: int) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # Some programs record them wrongly, which would cut rows off.
    size = 0
    for values in sheet.iter_rows(max_row=MAX_ROWS, values_only=True):
        cells = ["" if value is None else unescape(str(value)) for value in values]
        size += sum(map(len, cells)) + len(cells)  # One stored text can stand for any number of cells.
        require_within(size, limit, name)
        yield cells
