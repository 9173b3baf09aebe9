"""The secret key, and everything derived from it."""

import hashlib
import os
import secrets
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trl_watermark.errors import WatermarkError
from trl_watermark.files import Format, enclosing_model_folder, git_pattern, ignore_in_git, writing

KEY_FORMAT = Format("key", 1)
KEY_BYTES = 32


@dataclass(frozen=True)
class Key:
    """256 secret bits."""

    secret: bytes = field(repr=False)

    @classmethod
    def generate(cls) -> "Key":
        return cls(secrets.token_bytes(KEY_BYTES))

    @classmethod
    def load(cls, path: Path) -> "Key":
        content = KEY_FORMAT.read(path)
        try:
            key = cls(bytes.fromhex(content["secret"]))
        except (KeyError, TypeError, ValueError):
            key = None
        if key is None or key.commitment() != content.get("commitment"):
            raise WatermarkError(f"{path} is damaged: its key doesn't match its checksum.")
        return key

    @classmethod
    def load_or_create(cls, path: Path) -> "Key":
        if not path.exists():
            cls.generate().save(path)
        require_private_place(path)
        key = cls.load(path)
        with suppress(OSError):  # A mounted secret's folder can't be written to.
            _hide_from_git(path)
        return key

    def save(self, path: Path) -> None:
        """Store the key for its owner alone, and hidden from git. Another key in that place is never replaced."""
        require_private_place(path)
        if path.exists():
            if Key.load(path) != self:
                raise WatermarkError(f"{path} holds another key, and a lost key can't be replaced. Save elsewhere.")
            return
        content = KEY_FORMAT.dumps({"secret": self.secret.hex(), "commitment": self.commitment()})
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            _hide_from_git(path)
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            try:
                with os.fdopen(descriptor, "wb") as stream:
                    stream.write(content)
                    stream.flush()
                    os.fsync(descriptor)
            except BaseException:
                path.unlink()  # Half a key, as a full disk leaves, would block every later attempt.
                raise

    def commitment(self) -> str:
        """Safe to publish: it binds the owner to this key and can't be inverted."""
        return hashlib.sha256(b"trl-watermark/commitment/1\0" + self.secret).hexdigest()

    def gaussian(self, rows: int, columns: int) -> Tensor:
        """A standard normal matrix. It comes from SHAKE-256, since torch's streams vary by device and version."""
        stream = hashlib.shake_256(b"trl-watermark/matrix/1\0" + self.secret).digest(4 * rows * columns)
        uniform = (np.frombuffer(stream, dtype="<u4") + 0.5) / 2**32
        return torch.special.ndtri(torch.from_numpy(uniform)).float().view(rows, columns)


def require_private_place(path: Path) -> None:
    folder = enclosing_model_folder(path)
    if folder is not None:
        raise WatermarkError(f"{path} lies inside the model folder {folder}, and uploading that would leak the key.")


def require_outside(secret: str | Path | None, model_folder: str | Path) -> None:
    """For a folder that is about to receive a model, and so doesn't look like one yet."""
    if secret is not None and Path(secret).expanduser().resolve().is_relative_to(Path(model_folder).resolve()):
        raise WatermarkError(f"{secret} lies inside {model_folder}, and uploading that would leak the key.")


def _hide_from_git(path: Path) -> None:
    path = path.resolve()
    ignore_in_git(path.parent, [git_pattern(path.name)])
