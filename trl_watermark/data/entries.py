"""The texts to judge in a file, each with its id and what the model was asked."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from trl_watermark.data.conversations import Conversation
from trl_watermark.data.formats import Reading, rows_in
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
