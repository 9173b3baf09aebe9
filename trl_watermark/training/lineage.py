"""The earlier mark that a new stage continues, so that one detector covers every stage and version of a model."""

import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_watermark.data.prompts import Prompt
from trl_watermark.detectors import storage
from trl_watermark.detectors.base import DEFAULT_FPR, Detector
from trl_watermark.detectors.key import Key
from trl_watermark.errors import WatermarkError, loading
from trl_watermark.files import Format
from trl_watermark.generation.sampler import sample_texts
from trl_watermark.models import cached_revision, context_length
from trl_watermark.release.card import CARD_NAME, DetectorCard, Training
from trl_watermark.training.origin import ORIGIN_FORMAT, ORIGIN_NAME, Origin, public_dataset, public_name

NEW_MARK = "none"  # As `same_as`: add a mark of its own, whatever the starting model carries.
RUN_FORMAT = Format("run", 2)
RUN_NAME = "run.json"
PROBE_TEXTS, PROBE_TOKENS = 32, 64


@dataclass(frozen=True)
class EarlierMark:
    detector: Path
    key: Key
    unmarked_model: str  # Its name, which may be empty or outdated where `is_backbone`.
    is_backbone: bool
    training: Training | None  # None if only the detector was kept.
    is_recorded_in_model: bool  # The starting model has this detector beside it, or its card.

    def require_key(self, key_file: str | None) -> None:
        """A `key_file` must hold this mark's key, or receives it."""
        if key_file is None:
            return
        path = Path(key_file).expanduser()
        if path.exists() and Key.load(path) != self.key:
            raise WatermarkError(
                f"This stage continues the mark of {self.detector}, and {key_file} holds another key. "
                f"Leave out the key file, or for a second mark at a second cost set same_as to {NEW_MARK!r}."
            )
        self.key.save(path)

    def is_in(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, detector: Detector, prompts: Sequence[Prompt]
    ) -> bool:
        """Whether `model` descends from the marked one. A new version may as well start from an unmarked model."""
        if self.is_recorded_in_model:
            return True
        ids = [prompt.ids for prompt in random.Random(0).choices(prompts, k=PROBE_TEXTS)]
        texts = sample_texts(model, tokenizer, ids, min(PROBE_TOKENS, context_length(model) - max(map(len, ids))))
        return detector.detect_pooled(texts, DEFAULT_FPR).is_watermarked

    def continued_by(self, origin: Origin) -> Origin:
        """A stage's `origin`, with its cost counted from the unmarked model and the earlier stages named."""
        training = origin.training.model_copy(update={"base_model": public_name(self.unmarked_model)})
        return origin.model_copy(
            update={
                "starting_model": self.unmarked_model,
                "is_backbone": self.is_backbone,
                "training": training.after(self.training) if self.training else training,
            }
        )


def earlier_mark(starting_model: str, same_as: str | Path | None) -> EarlierMark | None:
    """The mark that `same_as` names, or else the one whose detector lies beside `starting_model`."""
    if same_as == NEW_MARK:
        return None
    beside, card = _marking_detector(starting_model), _card_in(starting_model)
    folder = beside if same_as is None else storage.locate(same_as)
    carried = {card.detector.key_commitment} if card else set()
    if beside is not None:
        carried.add(storage.read(beside)[2].commitment())
    key = None if folder is None else storage.read(folder)[2]
    if carried - {key and key.commitment()}:
        raise WatermarkError(
            f"{starting_model} already carries a watermark{f', and not that of {folder}' if folder else ''}. "
            f"Set same_as to the run that made it, or to {NEW_MARK!r} for a second mark at a second cost."
        )
    if folder is None or key is None:
        return None
    unmarked_model, is_backbone, training = _history(beside or folder)
    if card is not None:  # It is about these very weights, while `same_as` may name any stage of the mark.
        training = card.training
    return EarlierMark(folder.resolve(), key, unmarked_model, is_backbone, training, bool(carried))


def _history(detector: Path) -> tuple[str, bool, Training | None]:
    if (detector / ORIGIN_NAME).exists():
        origin = ORIGIN_FORMAT.read_as(Origin, detector / ORIGIN_NAME)
        return origin.starting_model, origin.is_backbone, origin.training
    if (detector.parent / RUN_NAME).exists():  # Of version 1, which wrote no origin.
        run = RUN_FORMAT.read(detector.parent / RUN_NAME)
        training = Training(
            method="PPO",
            base_model=public_name(run["model"]),
            alpha=run["training"]["alpha"],
            reward_model=None,
            dataset=public_dataset(run["dataset"]),
        )
        return run["model"], not run["training"].get("detector_backbone"), training
    released = _card_in(str(detector.parent / "model"))
    return storage.read_manifest(detector).backbone.hub_id or "", True, released.training if released else None


def _marking_detector(model: str) -> Path | None:
    """A stage at α = 1 saves a detector too, but its model carries only what its own starting model did."""
    seen: set[Path] = set()
    while (detector := _detector_beside(model)) and detector not in seen:
        model, _, training = _history(detector)
        if training is None or training.alpha < 1 or training.stages:
            return detector
        seen.add(detector)
    return None


def _detector_beside(model: str) -> Path | None:
    folder = Path(model).resolve()
    if not model or not folder.is_dir():
        return None
    # The model of a run or release, and a trainer's checkpoint, share the detector of the folder above.
    has_no_own = folder.name == "model" or folder.name.startswith("checkpoint-")
    for candidate in (folder, folder.parent) if has_no_own else (folder,):
        with suppress(WatermarkError):
            return storage.locate(candidate)
    return None


def _card_in(model: str) -> DetectorCard | None:
    path = Path(model) / CARD_NAME
    if revision := cached_revision(model):
        with loading(model), suppress(EntryNotFoundError):
            path = Path(hf_hub_download(model, CARD_NAME, revision=revision))
    return DetectorCard.load(path) if model and path.exists() else None
