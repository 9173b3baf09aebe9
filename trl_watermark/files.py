"""Versioned JSON documents, and writes that are whole or absent."""

import hashlib
import json
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError

from trl_watermark.errors import WatermarkError, first_line

MAX_TEXT_CHARACTERS = 20_000_000
MAX_DOCUMENT_BYTES = 256 * 2**20

Record = TypeVar("Record", bound=BaseModel)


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

    def read_as(self, kind: type[Record], path: Path) -> Record:
        try:
            return kind.model_validate(self.read(path))
        except ValidationError as error:
            raise WatermarkError(f"{path} is damaged: {first_line(error)}") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft path, file or folder, that becomes `path` in one step if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    workspace = Path(tempfile.mkdtemp(prefix=f".{path.name}.", dir=path.parent))
    try:
        yield workspace / "draft"
        if path.is_dir():
            path.replace(workspace / "previous")
        (workspace / "draft").replace(path)
    finally:
        shutil.rmtree(workspace)


@contextmanager
def writing(place: Path) -> Iterator[None]:
    """torch and safetensors report a failed write, such as on a full disk, with errors of their own."""
    try:
        yield
    except (RuntimeError, SafetensorError) as error:
        if not re.search("PytorchStreamWriter|inline_container|while serializing", str(error)):
            raise
        raise WatermarkError(f"Can't write to {place}. Is the disk full? {first_line(error)}") from None


def sha256_file(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def enclosing_model_folder(path: Path) -> Path | None:
    """The outermost folder at or above `path` that holds model weights or checkpoints."""
    weights = ("model*.safetensors", "adapter_model.safetensors", "pytorch_model*.bin", "checkpoint-*/*.safetensors")
    path = path.resolve()
    for folder in (*reversed(path.parents), path):
        if any(next(folder.glob(pattern), None) for pattern in weights):
            return folder
    return None
