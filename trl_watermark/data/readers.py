"""The one reader behind every command: files, folders, standard input and Hub datasets, as a stream of rows."""

import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from trl_watermark.data.tables import header_cells, table_records
from trl_watermark.errors import WatermarkError, first_line, loading
from trl_watermark.files import MAX_DOCUMENT_BYTES, MAX_TEXT_CHARACTERS

MAX_HUB_ROWS = 100_000
MAX_PARQUET_ROW_BYTES = 4 * MAX_TEXT_CHARACTERS
EXPORT_FIRST = "From a PDF, Word or Excel file, first export the text."
TEXT_SUFFIXES = (".txt", ".md", ".text")
ROW_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
WRITTEN_COLUMNS = ("text", "completion", "messages")


@dataclass(frozen=True)
class Row:
    """One record. Column names are lower-cased and trimmed."""

    location: str  # The file, then the row's number, which counts empty rows too.
    fields: dict[str, Any]

    @classmethod
    def of(cls, location: str, record: Any) -> "Row":
        if isinstance(record, str):
            return cls(location, {"text": record})
        if not isinstance(record, dict):
            raise WatermarkError(f"{location}: expected an object with named columns, not {type(record).__name__}.")
        fields = {str(name).strip().lower(): value for name, value in record.items()}
        if len(fields.keys() - {""}) < sum(bool(str(name).strip()) for name in record):
            raise WatermarkError(f"{location} has two columns of the same name: {list(record)}.")
        return cls(location, fields)

    def column(self, names: Sequence[str]) -> str:
        """The first of `names` that this row has."""
        for name in names:
            if name in self.fields:
                return name
        wanted = " or ".join(map(repr, names))
        raise WatermarkError(f"{self.location} has no {wanted} column. Its columns: {list(self.fields)}.")

    def text(self, names: Sequence[str] = ("text",)) -> str:
        name = self.column(names)
        value = self.fields[name]
        if value is not None and not isinstance(value, str):
            raise WatermarkError(f"{self.location}: {name!r} holds {type(value).__name__}, not text.")
        return value or ""

    def written_text(self) -> str:
        """The text to judge: a plain one, or all that the assistant says in a conversation."""
        value = self.fields[self.column(WRITTEN_COLUMNS)]
        if isinstance(value, list) and value and all(isinstance(turn, dict) and "role" in turn for turn in value):
            turns = (Row.of(self.location, turn) for turn in value if turn["role"] == "assistant")
            return "\n\n".join(turn.text(["content"]) for turn in turns)
        return self.text(WRITTEN_COLUMNS)


def is_local(source: str) -> bool:
    """Whether `source` names a file, present or not, rather than a Hub dataset."""
    is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not Path(source).parent.is_dir()
    return not is_hub_id or source.lower().endswith((*TEXT_SUFFIXES, *ROW_SUFFIXES, ".gz"))


def read_source(source: str, config_name: str | None = None, text_per_line: bool = False) -> Iterator[Row]:
    """`read_rows`, or for a Hub dataset the first `MAX_HUB_ROWS` of its train split."""
    if is_local(source):
        yield from read_rows(source, text_per_line)
        return
    from datasets import load_dataset

    with loading(source):
        records = load_dataset(source, config_name, split="train", streaming=True)
        yield from _numbered(source, islice(records, MAX_HUB_ROWS))


def read_texts(source: str) -> Iterator[str]:
    """The texts of a collection, in which a plain file holds one a line."""
    return (row.written_text() for row in read_source(source, text_per_line=True))


def read_rows(source: str, text_per_line: bool = False) -> Iterator[Row]:
    """Read a file, every readable file in a folder, or standard input for "-".

    A plain text is one row, or with `text_per_line` one row for each line.
    """
    if source != "-" and Path(source).is_dir():
        visible = (path for path in Path(source).rglob("*") if "/." not in f"/{path.relative_to(source).as_posix()}")
        files = sorted(path for path in visible if path.is_file() and _suffix(path) in TEXT_SUFFIXES + ROW_SUFFIXES)
        if not files:
            raise WatermarkError(f"{source} holds no {', '.join(TEXT_SUFFIXES + ROW_SUFFIXES)} file.")
        for path in files:
            yield from read_rows(str(path), text_per_line)
        return
    try:
        yield from _read_file(source, text_per_line)
    except UnicodeError:
        raise WatermarkError(
            f"{source} is not UTF-8 or UTF-16 text. An encoding such as Windows-1252 can't be told from others of its "
            f"kind, so save the file as UTF-8. {EXPORT_FIRST}"
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise WatermarkError(f"Can't read {source}: {first_line(error)}") from None


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _open(source: str) -> TextIO:
    opener: Any = gzip.open if source.lower().endswith(".gz") else open
    stream = io.BufferedReader(sys.stdin.buffer if source == "-" else opener(source, "rb"))  # type: ignore[type-var]
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)))


def _read_file(source: str, text_per_line: bool) -> Iterator[Row]:
    suffix = _suffix(Path(source))
    if suffix == ".parquet":
        yield from _numbered(source, _parquet_records(source))
        return
    with _open(source) as stream:
        lines = _text_lines(source, stream, MAX_DOCUMENT_BYTES if suffix == ".json" else MAX_TEXT_CHARACTERS)
        if source == "-":  # It has no name to go by.
            first = next(lines, "")
            suffix = ".jsonl" if re.match(r'\{\s*".*\}\s*$', first) else ".csv" if len(header_cells(first)) > 1 else ""
            lines = chain([first], lines)
        if suffix in (".jsonl", ".ndjson"):
            records = (_json(f"{source}:{n}", line) if line.strip() else None for n, line in enumerate(lines, 1))
            yield from _numbered(source, records)
        elif suffix == ".json":
            document = _json(source, _joined(source, lines, MAX_DOCUMENT_BYTES))
            yield from _numbered(source, document if isinstance(document, list) else [document])
        elif suffix in (".csv", ".tsv"):
            yield from _numbered(source, table_records(source, lines, is_tsv=suffix == ".tsv"))
        elif text_per_line:
            yield from _numbered(source, (line.strip() or None for line in lines))
        else:
            yield Row(source, {"text": _joined(source, lines, MAX_TEXT_CHARACTERS)})


def _text_lines(source: str, stream: TextIO, limit: int) -> Iterator[str]:
    while line := stream.readline(limit + 1):
        if len(line) > limit:
            raise WatermarkError(f"{source} has a line longer than the limit of {limit:,} characters.")
        if "\0" in line:  # A binary file that happens to decode.
            raise WatermarkError(f"{source} holds NUL bytes, so it isn't plain text. {EXPORT_FIRST}")
        yield line


def _joined(source: str, lines: Iterator[str], limit: int) -> str:
    text = io.StringIO()
    while chunk := "".join(islice(lines, 16)):
        text.write(chunk)
        if text.tell() > limit:
            raise WatermarkError(f"{source} is longer than the limit of {limit:,} characters. Split it, or use rows.")
    return text.getvalue()


def _numbered(source: str, records: Iterable[Any]) -> Iterator[Row]:
    return (Row.of(f"{source}:{number}", record) for number, record in enumerate(records, 1) if record is not None)


def _json(location: str, text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        near = text[max(0, error.pos - 12) : error.pos + 12]
        hint = " A file that is one JSON list must be named .json." if text.strip() == "[" else ""
        raise WatermarkError(f"{location} is not valid JSON near {near!r}: {first_line(error)}.{hint}") from None
    except (ValueError, RecursionError) as error:
        raise WatermarkError(f"{location} is not valid JSON: {first_line(error)}") from None


def _parquet_records(source: str) -> Iterator[Any]:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(source)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        if any(group.total_byte_size > max(group.num_rows, 1) * MAX_PARQUET_ROW_BYTES for group in groups):
            raise WatermarkError(f"{source} has rows larger than the limit of {MAX_PARQUET_ROW_BYTES:,} bytes.")
        for batch in file.iter_batches(16):  # Few, since one stored value can stand for every row's.
            yield from batch.to_pylist()
    except pyarrow.ArrowInvalid as error:
        raise WatermarkError(f"{source} is not valid Parquet: {first_line(error)}") from None
