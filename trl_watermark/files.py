"""Versioned JSON documents, and writes that are whole or absent."""

import errno
import hashlib
import json
import os
import re
import tempfile
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError

from trl_watermark.errors import WatermarkError, first_line

MAX_TEXT_CHARACTERS = 20_000_000
MAX_DOCUMENT_BYTES = 256 * 2**20
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# These write through native code, whose errors carry no number. They are known by where they were raised.
NATIVE_WRITERS = {("torch", "save"), ("safetensors", "save_file"), ("transformers", "_save_pretrained")}


@dataclass(frozen=True)
class Format:
    """A kind of stored document, and the version that this release writes. It reads the earlier ones too."""

    name: str
    version: int

    def stamp(self, content: Mapping[str, Any]) -> dict[str, Any]:
        return {"format": f"trl-watermark/{self.name}", "version": self.version, **content}

    def unstamp(self, document: Any, source: Path) -> dict[str, Any]:
        if not isinstance(document, dict) or document.get("format") != f"trl-watermark/{self.name}":
            raise WatermarkError(f"{source} is not a trl-watermark {self.name} file.")
        if document.get("version") not in range(1, self.version + 1):
            raise WatermarkError(
                f"{source} has {self.name} format {document.get('version')!r}, and this release reads "
                f"up to {self.version}. Upgrade trl-watermark."
            )
        return {name: value for name, value in document.items() if name not in ("format", "version")}

    def dumps(self, content: Mapping[str, Any]) -> bytes:
        return (json.dumps(self.stamp(content), indent=2, allow_nan=False) + "\n").encode()

    def write(self, path: Path, content: Mapping[str, Any]) -> None:
        with replacing(path) as draft:
            draft.write_bytes(self.dumps(content))

    def read(self, path: Path) -> dict[str, Any]:
        try:
            if path.stat().st_size > MAX_DOCUMENT_BYTES:
                raise ValueError(f"it is larger than {MAX_DOCUMENT_BYTES // 2**20} MiB")
            document = json.loads(path.read_bytes())
        except FileNotFoundError:
            raise WatermarkError(f"{path} is missing.") from None
        except (ValueError, RecursionError) as error:
            raise WatermarkError(f"{path} is damaged, or is not a {self.name} file: {first_line(error)}") from None
        return self.unstamp(document, path)

    def read_as[Record: BaseModel](self, kind: type[Record], path: Path) -> Record:
        try:
            return kind.model_validate(self.read(path))
        except ValidationError as error:
            raise WatermarkError(f"{path} is damaged: {first_line(error)}") from None


@contextmanager
def workspace_beside(path: Path) -> Iterator[Path]:
    """A private, temporary folder on the disk that will hold `path`. If a kill leaves it behind, git ignores it."""
    nearest = next(folder for folder in path.absolute().parents if folder.exists())
    with writing(path), tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=nearest) as name:
        (Path(name) / ".gitignore").write_text("*\n")
        yield Path(name)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft path, file or folder, that becomes `path` if the block succeeds. Otherwise `path` stays."""
    with workspace_beside(path) as workspace:
        draft = workspace / "draft"
        yield draft
        path.parent.mkdir(parents=True, exist_ok=True)
        if not (draft.is_dir() and path.is_dir()):
            draft.replace(path)
            return
        previous = path.replace(f"{workspace}.previous")  # Outside the workspace, which goes whatever happens.
        try:
            draft.replace(path)
        except BaseException:
            previous.replace(path)
            raise
        previous.replace(workspace / "previous")


@contextmanager
def writing(place: Path) -> Iterator[None]:
    """Turn a write that found no room into one clear line, whichever library made it."""
    try:
        yield
    except Exception as error:
        if not _is_failed_write(error):
            raise
        raise WatermarkError(f"Can't write to {place}. Is the disk full? {first_line(error)}") from error


def _is_failed_write(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno in NO_ROOM
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    callers = {(frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code.co_name) for frame in frames}
    return type(error) in (RuntimeError, SafetensorError, Exception) and not callers.isdisjoint(NATIVE_WRITERS)


def sha256_file(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def ignore_in_git(folder: Path, patterns: Iterable[str]) -> None:
    """Add `patterns` to the folder's `.gitignore`, and keep what it holds."""
    path = folder / ".gitignore"
    content = path.read_bytes() if path.exists() else b""
    lines = content.splitlines()
    missing = [pattern for pattern in map(os.fsencode, patterns) if pattern not in lines]
    if missing and lines != [b"*"]:
        with path.open("ab") as stream:
            stream.write(b"\n".join([b""] * (content[-1:] not in (b"", b"\n")) + [*missing, b""]))


def git_pattern(name: str) -> str:
    """The `.gitignore` line for this very name."""
    return "/" + re.sub(r"[\r\n]", "?", re.sub(r"[\\*?\[ ]", r"\\\g<0>", name))


def is_model_folder(folder: Path) -> bool:
    """Whether it holds a model or an adapter that would load. Weights without a config are only a stray file."""
    layouts = {"config.json": ("model*.safetensors", "pytorch_model*.bin"), "adapter_config.json": ("adapter_model.*",)}
    return any(
        next(folder.glob(config), None) and next(folder.glob(pattern), None)
        for config, patterns in layouts.items()
        for pattern in patterns
    )


def enclosing_model_folder(path: Path) -> Path | None:
    """The outermost folder at or above `path` that holds a model or a trainer's checkpoints."""
    path = path.resolve()
    for folder in (*reversed(path.parents), path):
        if any(map(is_model_folder, (folder, *folder.glob("checkpoint-*")))):
            return folder
    return None
