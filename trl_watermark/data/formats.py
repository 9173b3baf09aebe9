"""One file's rows. Its first bytes tell its format where they can, since names mislead, and its name otherwise."""

__lazy_modules__ = ["pyarrow", "pyarrow.parquet"]

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import PurePath
from typing import IO, Any

from pyarrow import ArrowException
from pyarrow.parquet import ParquetFile

from trl_watermark.data import documents, tables
from trl_watermark.data.decoding import HEAD_BYTES, encoding_of, with_plain_newlines
from trl_watermark.data.rows import WRITTEN_COLUMNS, Row, column_name
from trl_watermark.errors import WatermarkError, first_line
from trl_watermark.files import MAX_DOCUMENT_BYTES, MAX_TEXT_CHARACTERS

MAX_PARQUET_ROW_BYTES = 4 * MAX_TEXT_CHARACTERS
TEXT_SUFFIXES = (".txt", ".md", ".text")
ROW_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
READABLE_SUFFIXES = (*TEXT_SUFFIXES, *ROW_SUFFIXES, *documents.SUFFIXES)
OPENING_LINES = 64
SAVE_AS = "Save it as .docx, .xlsx, .pdf or plain text."


@dataclass(frozen=True)
class Reading:
    """How to read a file."""

    text_per_line: bool = False
    column: str | None = None
    max_bytes: int = MAX_DOCUMENT_BYTES  # Unpacked, of a file that is read whole.
    is_streamed: bool = True  # Then a file of rows may be of any length.

    @property
    def columns(self) -> set[str]:
        """The names by which a header is known."""
        return tables.KNOWN_COLUMNS | ({column_name(self.column)} if self.column else set())


def suffix_of(name: str) -> str:
    return PurePath(name.lower().removesuffix(".gz")).suffix


def numbered(source: str, records: Iterable[Any], note: str = "") -> Iterator[Row]:
    return (Row.of(f"{source}:{n}", record, note) for n, record in enumerate(records, 1) if record is not None)


def rows_in(stream: IO[bytes], name: str, reading: Reading) -> Iterator[Row]:
    try:
        yield from _rows(stream, name, reading)
    except UnicodeError:
        raise WatermarkError(f"{name} is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise WatermarkError(f"Can't read {name}: {first_line(error)}") from None


def _rows(stream: Any, name: str, reading: Reading) -> Iterator[Row]:
    suffix = suffix_of(name)
    if name.lower().endswith(".gz"):
        stream = gzip.GzipFile(fileobj=stream)
    if not reading.is_streamed:
        stream = io.BytesIO(_whole(stream, name, reading.max_bytes))
    if suffix == ".parquet":
        yield from numbered(name, _parquet_records(stream, name, reading))
        return
    buffered = io.BufferedReader(stream, HEAD_BYTES)
    head = buffered.peek()
    kind = documents.kind_of(head, name, suffix, may_be_markup=suffix not in TEXT_SUFFIXES + ROW_SUFFIXES)
    if kind == "xlsx":
        yield from _sheet_rows(_whole(buffered, name, reading.max_bytes), name, reading)
    elif kind is not None:
        text, note = documents.read(kind, _whole(buffered, name, reading.max_bytes), name, reading.max_bytes)
        if reading.text_per_line:
            yield from numbered(name, (line.strip() or None for line in text.split("\n")), note)
        else:
            yield Row.of(name, _checked(text, name, MAX_TEXT_CHARACTERS), note)
    else:
        _checked(head[:1024].decode(json.detect_encoding(head), "replace"), name, 1024)
        yield from _text_rows(io.TextIOWrapper(buffered, encoding_of(head), newline=""), name, suffix, reading)


def _text_rows(stream: IO[str], name: str, suffix: str, reading: Reading) -> Iterator[Row]:
    def whole(limit: int) -> str:
        text = "".join(opening)
        return _checked(text + stream.read(max(0, limit + 1 - len(text))), name, limit)

    longest = MAX_DOCUMENT_BYTES if suffix == ".json" or name == "-" else MAX_TEXT_CHARACTERS
    lines: Iterator[str] = (_checked(line, name, longest) for line in iter(lambda: stream.readline(longest + 1), ""))
    opening, size = [], 0
    for line in islice(lines, OPENING_LINES):
        opening.append(line)
        if (size := size + len(line)) > MAX_TEXT_CHARACTERS:
            break
    lines = chain(opening, lines)
    if suffix == ".json" and _is_json_lines(opening):  # As `datasets` names them.
        suffix = ".jsonl"
    elif suffix not in (*ROW_SUFFIXES, ".md"):
        suffix = _suffix_by_content(opening, name, reading)
    if suffix in (".jsonl", ".ndjson"):
        yield from numbered(name, (_json(f"{name}:{n}", ln) if ln.strip() else None for n, ln in enumerate(lines, 1)))
    elif suffix == ".json":
        document = _json(name, whole(MAX_DOCUMENT_BYTES))
        is_one_conversation = isinstance(document, list) and document and all(map(_is_message, document))
        records = [{"messages": document}] if is_one_conversation else document
        yield from numbered(name, records if isinstance(records, list) else [records])
    elif suffix in (".csv", ".tsv"):
        yield from numbered(name, tables.delimited_records(name, lines, suffix == ".tsv", reading.columns))
    elif reading.text_per_line:
        yield from numbered(name, (line.strip() or None for line in lines))
    else:
        yield Row.of(name, with_plain_newlines(whole(MAX_TEXT_CHARACTERS)))


def _suffix_by_content(opening: list[str], name: str, reading: Reading) -> str:
    """Rows in standard input or in a text file would otherwise be judged as one author's text."""
    start = "".join(line[:65536] for line in opening).lstrip()
    text_columns = {*WRITTEN_COLUMNS, *(reading.columns - tables.KNOWN_COLUMNS)}
    # A model may have written JSON, so a named file counts as rows only if it has a column of ours.
    names_a_column = any(f'"{column}"' in start.lower() for column in (*text_columns, "role"))
    if re.match(r'\[\s*\{?\s*"|\{\s*"', start) and (name == "-" or names_a_column):
        return ".jsonl" if _is_json_lines(opening) else ".json"
    delimiter = tables.delimiter_if_table(opening, reading.columns, text_columns)
    if delimiter is None:
        return ""
    # One column has no delimiter to go by. Excel's "Unicode text" leaves commas unquoted.
    return ".tsv" if delimiter == "\t" or (not delimiter and name != "-") else ".csv"


def _is_json_lines(opening: list[str]) -> bool:
    filled = [line for line in opening if line.strip()]
    return (
        len(filled) > 1
        and filled[0].lstrip().startswith("{")
        and filled[0].rstrip().endswith("}")
        and (filled[1].lstrip().startswith("{"))
    )


def _is_message(record: Any) -> bool:
    return isinstance(record, dict) and {"role", "content"} <= record.keys() and not record.keys() & WRITTEN_COLUMNS


def _sheet_rows(content: bytes, name: str, reading: Reading) -> Iterator[Row]:
    tables_in = documents.reader_for("xlsx")
    with documents.parsing(name, "xlsx"):
        for source, records, note in tables_in(content, name, reading.columns, reading.max_bytes):
            yield from numbered(source, records, note)


def _whole(stream: IO[bytes], name: str, limit: int) -> bytes:
    content = stream.read(limit + 1)
    if len(content) > limit:
        raise WatermarkError(f"{name} is larger than the limit of {limit:,} bytes.")
    return content


def _checked(text: str, name: str, limit: int) -> str:
    if len(text) > limit:
        raise WatermarkError(f"{name} holds a text or a line longer than the limit of {limit:,} characters. Split it.")
    if "\0" in text:
        raise WatermarkError(f"{name} holds NUL bytes, so it is not a kind of file that can be read. {SAVE_AS}")
    return text


def _json(location: str, text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        near = text[max(0, error.pos - 12) : error.pos + 12]
        hint = " A file that is one JSON list must be named .json." if text.strip() == "[" else ""
        raise WatermarkError(f"{location} is not valid JSON near {near!r}: {first_line(error)}.{hint}") from None
    except (ValueError, RecursionError) as error:
        raise WatermarkError(f"{location} is not valid JSON: {first_line(error)}") from None


def _parquet_records(stream: IO[bytes], source: str, reading: Reading) -> Iterator[Any]:
    try:
        file = ParquetFile(stream)
        groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
        if any(group.total_byte_size > max(group.num_rows, 1) * MAX_PARQUET_ROW_BYTES for group in groups):
            raise WatermarkError(f"{source} has rows larger than the limit of {MAX_PARQUET_ROW_BYTES:,} bytes.")
        if not reading.is_streamed and sum(group.total_byte_size for group in groups) > reading.max_bytes:
            raise WatermarkError(f"{source} unpacks to more than the limit of {reading.max_bytes:,} bytes.")
        for batch in file.iter_batches(16):  # Few, since one stored value can stand for every row's.
            yield from batch.to_pylist()
    except ArrowException as error:
        raise WatermarkError(f"{source} is not valid Parquet: {first_line(error)}") from None
