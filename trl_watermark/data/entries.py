"""The texts to judge in a file, each with its id and what the model was asked."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from trl_watermark.data.conversations import Conversation
from trl_watermark.data.formats import Reading, rows_in
from trl_watermark.data.readers import NOT_READ, files_in, read_source
from trl_watermark.data.rows import CONVERSATION_COLUMNS, Row, column_name
from trl_watermark.errors import WatermarkError
from trl_watermark.files import MAX_DOCUMENT_BYTES


@dataclass(frozen=True)
class Entry:
    """One text to judge."""

    id: str | int
    text: str
    prompt: str | Conversation | None = None
    columns: dict[str, Any] = field(default_factory=dict)  # The rest of its row.
    note: str = ""  # What its file holds that wasn't read.


class Sources:
    """The entries of files, folders and Hub datasets. A file that can't be read is reported, and the rest go on."""

    def __init__(self, sources: Sequence[str], column: str | None, report: Callable[[str], None]) -> None:
        listed = list(map(files_in, sources))
        self.paths = [path for readable, _ in listed for path in readable]
        self.skipped = [path for _, others in listed for path in others]  # In a folder, and of no kind that is read.
        self.failed: list[str] = []
        self.num_files = len(self.paths) + len(self.skipped)
        self._column, self._report = column, report

    def __iter__(self) -> Iterator[Entry]:
        for path in self.skipped:
            self._report(NOT_READ.format(path))
        for path in self.paths:
            count = 0
            try:
                for entry in entries_of(read_source(path, column=self._column), path, self._column):
                    if entry.note and not count:
                        self._report(f"{path}: {entry.note}")
                    count += 1
                    yield entry
            except WatermarkError as error:
                if self.num_files == 1 and not count:
                    raise
                self.failed.append(path)
                self._report(f"{error} Only the {count:,} texts before this were judged." if count else str(error))


def entries_in(
    content: bytes, name: str, column: str | None = None, max_bytes: int = MAX_DOCUMENT_BYTES
) -> Iterator[Entry]:
    """Read an uploaded file. `name` only labels it and tells its format, and `max_bytes` limits its unpacked size."""
    reading = Reading(column=column, max_bytes=max_bytes, is_streamed=False)
    return entries_of(rows_in(io.BytesIO(content), name, reading), name, column)


def entries_of(rows: Iterable[Row], source: str, column: str | None = None) -> Iterator[Entry]:
    """`column` names the text's column, in rows that have columns."""
    row = None
    for row in rows:
        yield _entry(row, column)
    if row is None:
        raise WatermarkError(f"{source} holds no text.")


def _entry(row: Row, column: str | None) -> Entry:
    if not row.headings and row.fields:
        return Entry(row.location, row.text(), note=row.note)
    name = row.column([column_name(column)]) if column else row.written_column()
    text, turns = row.answer(name)
    own_id = row.fields.get("id")
    has_id = isinstance(own_id, str | int) and own_id != ""
    left_out = ("", name, "id") if has_id or own_id in (None, "") else ("", name)
    others = {heading.strip(): row.fields[other] for other, heading in row.headings.items() if other not in left_out}
    return Entry(row.fields["id"] if has_id else row.location, text, _prompt(row, name, turns), others, row.note)


def _prompt(row: Row, text_column: str, turns: Conversation) -> str | Conversation | None:
    if any(turn["role"] == "user" for turn in turns):  # A 'prompt' column then only repeats it.
        return turns
    for name in ("prompt", *CONVERSATION_COLUMNS):
        if name == text_column or row.fields.get(name) in (None, ""):
            continue
        messages = row.conversation(name)
        if name != "prompt":
            return (messages and row.answer(name)[1]) or None
        if messages is not None:
            return [*messages, *turns] or None
        asked = str(row.fields[name])
        return [*turns, {"role": "user", "content": asked}] if turns else asked
    return turns or None
