"""Where a trainer keeps its secrets: in a folder beside its output, never under a model."""

from pathlib import Path

from trl_watermark.detectors import storage
from trl_watermark.detectors.base import Detector
from trl_watermark.detectors.key import Key, require_outside


class Vault:
    """The home of a run's key, its detector and the private halves of its checkpoints."""

    def __init__(self, output_dir: str, key_file: str | None) -> None:
        require_outside(key_file, output_dir)
        self.output_dir = output_dir
        self.key_file = key_file
        self.folder = storage.private_folder(output_dir, output_dir)

    def find_key(self) -> Key:
        """The user's key, or this folder's, or else a new one, which `claim` stores."""
        if self.key_file is not None:
            return Key.load_or_create(Path(self.key_file).expanduser())
        stored = self.folder / storage.KEY_NAME
        return Key.load(stored) if stored.exists() else Key.generate()

    def claim(self, detector: Detector) -> None:
        """Store the key before any weight depends on it."""
        storage.require_vacant(self.folder, detector.run_id)
        storage.save_key(self.folder, detector.key)

    def beside(self, model_folder: Path) -> Path:
        """The folder for the detector of a model that is saved to `model_folder`."""
        return storage.private_folder(model_folder, self.output_dir)

    def require_outside(self, model_folder: str | Path) -> None:
        for secret in (self.key_file, self.folder):
            require_outside(secret, model_folder)
