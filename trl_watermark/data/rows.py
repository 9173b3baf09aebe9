"""One record of any source, and which of its cells is the text that a model wrote."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from trl_watermark.data.conversations import Conversation, answer_and_question, conversation_in, structure_in
from trl_watermark.errors import WatermarkError

CONVERSATION_COLUMNS = ("messages", "conversations")
WRITTEN_COLUMNS = ("text", "completion", *CONVERSATION_COLUMNS)


@dataclass(frozen=True)
class Row:
    """One record. Column names are lower-cased and trimmed."""

    location: str  # The file, then the row's number, which counts empty rows too.
    fields: dict[str, Any]
    headings: dict[str, str] = field(default_factory=dict)  # The names as written. A bare text has none.
    note: str = ""  # What its file holds that wasn't read.

    @classmethod
    def of(cls, location: str, record: Any, note: str = "") -> "Row":
        if isinstance(record, str):
            return cls(location, {"text": record}, note=note)
        if not isinstance(record, dict):
            raise WatermarkError(f"{location}: expected an object with named columns, not {type(record).__name__}.")
        names = [column_name(heading) for heading in record]
        fields = dict(zip(names, record.values(), strict=True))
        if len(fields.keys() - {""}) < len(names) - names.count(""):
            raise WatermarkError(f"{location} has two columns of the same name: {list(record)}.")
        return cls(location, fields, dict(zip(names, map(str, record), strict=True)), note)

    def column(self, names: Sequence[str]) -> str:
        """The first of `names` that this row fills, or else the first that it has."""
        present = [name for name in names if name in self.fields]
        if not present:
            wanted = " or ".join(map(repr, names))
            raise WatermarkError(f"{self.location} has no {wanted} column. Its columns: {list(self.fields)}.")
        return next((name for name in present if self.fields[name] is not None), present[0])

    def text(self, names: Sequence[str] = ("text",)) -> str:
        name = self.column(names)
        value = self.fields[name]
        if value is not None and not isinstance(value, str):
            raise WatermarkError(f"{self.location}: {name!r} holds {type(value).__name__}, not text.")
        return value or ""

    def conversation(self, name: str) -> Conversation | None:
        return conversation_in(self.fields.get(name), f"{self.location}, {name!r}", name in CONVERSATION_COLUMNS)

    def template_options(self) -> dict[str, Any]:
        """What the row adds to the arguments of a chat template."""
        tools = structure_in(self.fields.get("tools"), f"{self.location}, 'tools'") or []
        options = (
            structure_in(self.fields.get("chat_template_kwargs"), f"{self.location}, 'chat_template_kwargs'") or {}
        )
        if not isinstance(tools, list) or not isinstance(options, dict):
            raise WatermarkError(f"{self.location}: 'tools' must be a list, and 'chat_template_kwargs' a mapping.")
        return {name: value for name, value in ({"tools": tools or None} | options).items() if value is not None}

    def written_text(self) -> str:
        """The text to judge: a plain one, or all that the assistant says in a conversation."""
        return self.answer(self.written_column())[0]

    def written_column(self) -> str:
        """The column that holds the text. A row that holds two different ones is refused."""
        present = [name for name in WRITTEN_COLUMNS if name in self.fields]
        if len(present) == 1:
            return present[0]
        if not present:
            raise WatermarkError(
                f"{self.location} has no 'text', 'completion' or 'messages' column. Its columns: {list(self.fields)}. "
                "Rename the one with the texts, or name it as the column to read (--column)."
            )
        texts = {name: self.answer(name)[0].strip() for name in present}
        filled = [name for name, text in texts.items() if text]
        if len({texts[name] for name in filled}) > 1:
            raise WatermarkError(
                f"{self.location} has different texts in {' and '.join(map(repr, filled))}. "
                "Keep one, or name it as the column to read (--column)."
            )
        return (filled or present)[0]

    def answer(self, name: str) -> tuple[str, Conversation]:
        """A column's text and, if it is a conversation, the turns that led to it."""
        messages = self.conversation(name)
        return (self.text([name]), []) if messages is None else answer_and_question(messages, self.location)


def column_name(heading: object) -> str:
    return str(heading).strip().lower()
