"""The one reader behind every command: files, folders, standard input and Hub datasets, as a stream of rows."""

__lazy_modules__ = ["datasets"]

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import datasets

from trl_watermark.data.formats import READABLE_SUFFIXES, Reading, numbered, rows_in, suffix_of
from trl_watermark.data.rows import Row
from trl_watermark.errors import WatermarkError, first_line, loading, printable

logger = logging.getLogger(__name__)

MAX_HUB_ROWS = 100_000
NOT_READ = "{} wasn't read: its name isn't that of a text, a document or a table."
_HUB_SOURCE = re.compile(r"(?P<id>\w[\w.-]*/[\w.-]+)(:((?P<config>[^/:]+)/)?(?P<split>[\w.]+))?")


def hub_id(source: str) -> str | None:
    """The dataset in `OWNER/NAME`, `OWNER/NAME:SPLIT` or `OWNER/NAME:CONFIG/SPLIT`. None for a file, present or not."""
    found = _HUB_SOURCE.fullmatch(source)
    if not found or Path(found["id"]).parent.is_dir() or source.lower().endswith((*READABLE_SUFFIXES, ".gz")):
        return None
    return found["id"]


def is_local(source: str) -> bool:
    return hub_id(source) is None


def read_source(
    source: str, config_name: str | None = None, text_per_line: bool = False, column: str | None = None
) -> Iterator[Row]:
    """`read_rows`, or the first `MAX_HUB_ROWS` of a Hub dataset."""
    return read_rows(source, text_per_line, column) if is_local(source) else _hub_rows(source, config_name)


def read_texts(source: str) -> Iterator[str]:
    """The texts of a collection, in which a plain file holds one a line."""
    return (row.written_text() for row in read_source(source, text_per_line=True))


def read_rows(source: str, text_per_line: bool = False, column: str | None = None) -> Iterator[Row]:
    """Read a file, every readable file in a folder, or standard input for "-".

    A plain text is one row, or with `text_per_line` one row for each line. `column` helps to find a table's header.
    """
    paths, others = files_in(source)
    for path in others:
        logger.warning(printable(NOT_READ.format(path)))
    for path in paths:
        try:
            with nullcontext(sys.stdin.buffer) if path == "-" else Path(path).open("rb") as stream:
                yield from rows_in(stream, path, Reading(text_per_line, column))
        except OSError as error:
            raise WatermarkError(f"Can't read {path}: {first_line(error)}") from None


def files_in(source: str) -> tuple[list[str], list[str]]:
    """A folder's files of the kinds that can be read, and its others. Anything but a folder stands for itself."""
    if source == "-" or not Path(source).is_dir():
        return [source], []
    found: list[Path] = []
    closed: list[OSError] = []
    for folder, subfolders, names in os.walk(source, onerror=closed.append):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        # Word and Excel keep a "~$" file beside each one that is open.
        found += (Path(folder, name) for name in names if not name.startswith((".", "~$")))
        found += (Path(folder, name) for name in subfolders if Path(folder, name).is_symlink())
    readable = {path for path in found if suffix_of(path.name) in READABLE_SUFFIXES and path.is_file()}
    if not readable:
        raise WatermarkError(f"{source} holds no {', '.join(READABLE_SUFFIXES)} file.")
    others = {*found, *(Path(error.filename) for error in closed)} - readable
    return list(map(str, sorted(readable))), list(map(str, sorted(others)))


def _hub_rows(source: str, config_name: str | None) -> Iterator[Row]:
    named = _HUB_SOURCE.fullmatch(source)
    assert named is not None
    with loading(named["id"]):
        splits = datasets.load_dataset(named["id"], named["config"] or config_name, streaming=True)
        split = named["split"] or (next(iter(splits)) if len(splits) == 1 else "train")
        if split not in splits:
            raise WatermarkError(
                f"{named['id']} has no {split!r} split. It has {list(map(str, splits))}: name one, as in "
                f"{named['id']}:{next(iter(splits))}."
            )
        yield from numbered(source, islice(splits[split], MAX_HUB_ROWS))
