"""The program that reads one uploaded file, in memory.

Its input is a line of JSON, `[suffix, column]`, and then the file. Its output is a `Document`, or why it was refused.
"""

import hashlib
import json
import sys
from contextlib import redirect_stdout
from typing import Any

from pydantic import BaseModel, Field

from trl_watermark.data.entries import entries_in
from trl_watermark.errors import WatermarkError

MAX_UNPACKED_BYTES = 64 * 2**20
MAX_TEXTS, MAX_CHARACTERS = 1000, 8_000_000
REFUSED = 3


class FoundText(BaseModel):
    id: str | int = Field(description="The row's id, or else the document's name and, in a table, the row's number.")
    text: str
    prompt: str | list[dict[str, Any]] | None
    note: str = Field(description="What the file holds that wasn't read, such as scanned pages.")


class Document(BaseModel):
    name: str = Field(description="Stands for the file's name, which the service isn't told, in ids and errors.")
    sha256: str = Field(description="Of the file.")
    texts: list[FoundText]


def read(content: bytes, suffix: str, column: str | None) -> Document:
    document = Document(name=f"(file){suffix}", sha256=hashlib.sha256(content).hexdigest(), texts=[])
    size = 0
    for entry in entries_in(content, document.name, column, MAX_UNPACKED_BYTES):
        size += len(entry.text) + len(str(entry.prompt or ""))
        if len(document.texts) == MAX_TEXTS or size > MAX_CHARACTERS:
            raise WatermarkError(
                f"{document.name} is past the limit of {MAX_TEXTS:,} rows or {MAX_CHARACTERS:,} characters. Split it."
            )
        document.texts.append(FoundText(id=entry.id, text=entry.text, prompt=entry.prompt, note=entry.note))
    return document


def main() -> int:
    suffix, column = json.loads(sys.stdin.buffer.readline())
    try:
        with redirect_stdout(sys.stderr):  # A parser may print.
            document = read(sys.stdin.buffer.read(), suffix, column)
        output, status = json.dumps(document.model_dump(), ensure_ascii=False, default=str), 0
    except WatermarkError as error:
        output, status = str(error), REFUSED
    sys.stdout.buffer.write(output.encode(errors="replace"))  # A JSON file can hold half of an emoji.
    return status


if __name__ == "__main__":
    raise SystemExit(main())
