"""The text of a document, as its author wrote it. Each format's library is imported when a file needs it."""

import io
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from trl_watermark.errors import WatermarkError, first_line

SUFFIXES = (".docx", ".odt", ".rtf", ".pdf", ".html", ".htm", ".eml", ".xlsx")
MAX_MARKUP_BYTES = 32 * 2**20  # Parsed, markup takes many times its size.
READERS = {
    "docx": "office",
    "odt": "office",
    "rtf": "office",
    "pdf": "pdf",
    "html": "web",
    "eml": "mail",
    "xlsx": "spreadsheet",
}

_MAIL_HEADERS = re.compile(rb"([!-9;-~]+:.*\n([ \t].*\n)*+){2,}+\r?\n")
_MIME_HEADER = re.compile(rb"^(mime-version|content-transfer-encoding|message-id):", re.IGNORECASE | re.MULTILINE)
_PACKAGE_PARTS = {b"word/": "docx", b"xl/": "xlsx", b"mimetypeapplication/vnd.oasis.opendocument.text": "odt"}


def kind_of(head: bytes, name: str, suffix: str, may_be_markup: bool) -> str | None:
    """The kind of document that starts with `head`, or None for a file that is no document."""
    start = head[:65536].removeprefix(b"\xef\xbb\xbf").lstrip()
    if start.startswith(b"%PDF-"):
        return "pdf"
    if start.startswith(b"{\\rtf"):
        return "rtf"
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise WatermarkError(
            f"{name} has a password, or is in an old Office format. Save it as .docx or .xlsx, with no password."
        )
    if start.startswith(b"PK\x03\x04") and suffix not in (".docx", ".odt", ".xlsx"):
        return next((kind for part, kind in _PACKAGE_PARTS.items() if part in start), None)
    if re.match(rb"From \S+ .*\d\d:\d\d.*\n[!-9;-~]+:", start):
        raise WatermarkError(f"{name} is a mailbox. Save each message as an .eml file.")
    if (headers := _MAIL_HEADERS.match(start)) and _MIME_HEADER.search(headers[0]):
        return "eml"
    if suffix in SUFFIXES:
        return "html" if suffix == ".htm" else suffix[1:]
    is_html = re.match(rb"(<\?xml[^>]*>\s*)?<(!doctype html|html)", start, re.IGNORECASE)
    return "html" if may_be_markup and is_html else None


def reader_for(kind: str) -> Callable[..., Any]:
    return getattr(import_module(f"{__name__}.{READERS[kind]}"), f"read_{kind}")


def read(kind: str, content: bytes, name: str, max_bytes: int) -> tuple[str, str]:
    """The text, and a note on whatever was left out that a person might think was judged."""
    reader = reader_for(kind)
    with parsing(name, kind):
        text, note = reader(content, name, min(max_bytes, MAX_MARKUP_BYTES))
    if not text.strip():
        raise WatermarkError(f"{name} holds no text. {note}".strip())
    return text.replace("\0", ""), note  # PDFs give NUL for a glyph with no known letter.


@contextmanager
def parsing(name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except WatermarkError:
        raise
    except Exception as error:  # On a damaged file these libraries raise errors of every type.
        raise WatermarkError(f"{name} is damaged, or is not a .{kind} file: {first_line(error)}") from error


def require_within(size: int, limit: int, name: str) -> None:
    if size > limit:
        raise WatermarkError(f"{name} unpacks to more than the limit of {limit:,} bytes.")


def unpacked(content: bytes, name: str, limit: int) -> io.BytesIO:
    """A package with its markup unpacked and its pictures emptied, so that no library can unpack past the limit."""
    plain = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as packed, zipfile.ZipFile(plain, "w") as copy:
        parts = {part.filename: part for part in packed.infolist()}
        sizes = {path: part.file_size for path, part in parts.items() if path.endswith((".xml", ".rels"))}
        require_within(sum(sizes.values()), limit, name)
        for path, part in parts.items():
            if part.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("it is packed in a way that office programs don't use")
            with packed.open(part) as stream:
                copy.writestr(path, stream.read(sizes.get(path, 0)))
    return plain
