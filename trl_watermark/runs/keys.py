"""What keeps a run from losing its key, or the detector that goes with it."""

import shutil

from trl_watermark.detectors import storage
from trl_watermark.detectors.base import Detector
from trl_watermark.detectors.key import Key
from trl_watermark.errors import WatermarkError
from trl_watermark.runs.folder import Run


def require_unfinished(run: Run) -> None:
    """For a run without a model, before it trains: saving must replace nothing but its own interrupted save."""
    if run.model.exists() and (not run.model.is_dir() or any(run.model.iterdir())):
        raise WatermarkError(f"{run.model} holds no whole model, and saving would replace it. Move it away.")
    if (run.detector / storage.MANIFEST_NAME).exists() and not (run.private_checkpoints / storage.KEY_NAME).exists():
        raise WatermarkError(
            f"This run finished, and its model is no longer in {run.model}. Training again would replace the detector "
            "of that model. Put the model back, or start a new run with another --output."
        )


def clear_interrupted_save(run: Run, key: Key) -> None:
    """One may have left a detector of the same key. It has no model, so the next one may take its place."""
    storage.save_key(run.detector, key)  # Refuses a folder with another key, before anything there changes.
    (run.detector / storage.MANIFEST_NAME).unlink(missing_ok=True)


def read_back(run: Run, backbones: storage.Backbones | None = None) -> Detector:
    """Load the saved detector whole. Only then do the checkpoints go, which may hold the one other copy of its key."""
    leftovers = [folder for folder in (run.checkpoints, run.private_checkpoints) if folder.exists()]
    try:
        detector = Detector.from_pretrained(run.detector, dtype=None, backbones=backbones)
        for path in (path for folder in leftovers for path in folder.rglob(storage.KEY_NAME)):
            if Key.load(path) != detector.key:
                raise WatermarkError(f"{run.detector} has another key than {path}.")
    except WatermarkError as error:
        if not leftovers:
            raise
        raise WatermarkError(
            f"{error} The checkpoints are kept. To save from them again, move {run.model} and {run.detector} away."
        ) from error
    for folder in leftovers:
        shutil.rmtree(folder, ignore_errors=True)
    return detector
