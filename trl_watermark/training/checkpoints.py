"""Checkpoints have a public half, which `Trainer` writes, and a private half in the detector's folder."""

import json
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from transformers import TrainingArguments

from trl_watermark.detectors.base import PUBLISHED
from trl_watermark.errors import WatermarkError
from trl_watermark.files import Format, replacing
from trl_watermark.training import patches

CHECKPOINT_FORMAT = Format("checkpoint", 3)


def private_half(checkpoint: Path, private_folder: Path) -> Path:
    return private_folder / "checkpoints" / f"{checkpoint.name}.pt"


def save_private(checkpoint: Path, private_folder: Path, state: dict[str, Any]) -> None:
    checkpoint.mkdir(parents=True, exist_ok=True)
    (checkpoint / "trainer_state.json").unlink(missing_ok=True)  # It may be left from an interrupted save.
    with replacing(private_half(checkpoint, private_folder)) as draft:
        torch.save(CHECKPOINT_FORMAT.stamp(state), draft)
        draft.chmod(0o600)
    for path in (private_folder / "checkpoints").glob("checkpoint-*.pt"):
        if not checkpoint.with_name(path.stem).exists():
            path.unlink()


def load_private(checkpoint: Path, private_folder: Path, device: torch.device) -> tuple[dict[str, Any], bool]:
    """The state, and whether it is of version 2, which `released.py` migrates."""
    path = private_half(checkpoint, private_folder)
    if not path.exists():
        raise WatermarkError(f"Can't resume from {checkpoint}: its private half, {path}, is missing.")
    if str(device) == "cpu:0":
        patches.let_torch_load_onto_numbered_cpu()
    document = torch.load(path, device, weights_only=True)
    return CHECKPOINT_FORMAT.unstamp(document, path), document["version"] < 3


def holds_released(private_folder: Path) -> bool:
    """Whether the run in this folder began under checkpoints of version 2."""
    return any(first["version"] < 3 or first["released_weights"] for first in _any_private(private_folder))


def detector_form(private_folder: Path) -> str | None:
    """The `form` setting of the detector that the run in this folder began with."""
    return next((PUBLISHED if first["version"] < 3 else first["form"] for first in _any_private(private_folder)), None)


def _any_private(private_folder: Path) -> list[dict[str, Any]]:
    paths = islice(private_folder.glob("checkpoints/checkpoint-*.pt"), 1)
    return [torch.load(path, "cpu", weights_only=True, mmap=True) for path in paths]


def chosen(resume_from_checkpoint: str | Path | bool | None, args: TrainingArguments) -> Path | None:
    """The checkpoint that `Trainer.train`'s argument names."""
    if resume_from_checkpoint is not True:
        return Path(resume_from_checkpoint) if resume_from_checkpoint else None
    checkpoint = last_complete(Path(args.output_dir), args.world_size)
    if checkpoint is None:
        raise WatermarkError(f"{args.output_dir} holds no complete checkpoint to resume from.")
    return checkpoint


def last_complete(output_dir: Path, num_processes: int = 1) -> Path | None:
    """The newest checkpoint whose saving wasn't interrupted. Each process writes its own last file."""
    steps = {}
    for path in output_dir.glob("checkpoint-*/trainer_state.json"):
        random_states = list(path.parent.glob("rng_state*.pth"))
        if len(random_states) < num_processes or not all(map(is_zipfile, random_states)):
            continue
        try:
            steps[json.loads(path.read_bytes())["global_step"]] = path.parent
        except ValueError:
            continue
    return steps[max(steps)] if steps else None
