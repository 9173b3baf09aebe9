"""What a trainer records beside its detector, so that `evaluate` and `release` can take its output."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Self

from peft import PeftModel
from pydantic import BaseModel
from transformers import PreTrainedModel

from trl_watermark.data.prompts import Prompt
from trl_watermark.data.readers import hub_id
from trl_watermark.detectors import storage
from trl_watermark.errors import WatermarkError, loading
from trl_watermark.evaluation.subject import Subject
from trl_watermark.files import Format, workspace_beside
from trl_watermark.models import cached_revision, copy_processor_files, load_causal_lm, load_tokenizer
from trl_watermark.release.card import Training

ORIGIN_FORMAT = Format("origin", 2)
ORIGIN_NAME = "origin.json"
ADAPTER_CONFIG_NAME = "adapter_config.json"
MAX_PROMPTS = 512


class AdapterBase(BaseModel):
    """The model that a saved adapter is loaded onto."""

    name: str
    num_embeddings: int  # More than its files have, where tokens were added.

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        return cls(name=_findable(model.name_or_path), num_embeddings=len(model.get_input_embeddings().weight))

    def load(self) -> PreTrainedModel:
        model = load_causal_lm(self.name)[0]
        if len(model.get_input_embeddings().weight) != self.num_embeddings:
            model.resize_token_embeddings(self.num_embeddings, mean_resizing=False)  # The adapter holds the new rows.
        return model


class Origin(BaseModel):
    starting_model: str  # The unmarked one.
    is_backbone: bool
    training: Training
    prompts: list[tuple[list[int], Any]]
    adapter_base: AdapterBase | None = None  # Unless it is the starting model.

    @classmethod
    def of(cls, starting_model: str, is_backbone: bool, training: Training, prompts: Sequence[Prompt]) -> Self:
        stored = [(prompt.ids, prompt.content) for prompt in prompts[:MAX_PROMPTS]]
        return cls(starting_model=_findable(starting_model), is_backbone=is_backbone, training=training, prompts=stored)

    def save(self, detector_folder: Path) -> None:
        ORIGIN_FORMAT.write(detector_folder / ORIGIN_NAME, self.model_dump())


@contextmanager
def saved_subject(folder: Path, report: Path | None) -> Iterator[Subject]:
    """The output of `trainer.save_model(folder)`. An adapter is merged for as long as the block lasts."""
    detector, adapter = storage.locate(folder), adapter_in(folder)
    if not (detector / ORIGIN_NAME).exists() or not any((adapter or folder).glob("*.safetensors")):
        raise WatermarkError(f"{folder} is neither a finished run nor a model that a watermarked trainer saved.")
    origin = ORIGIN_FORMAT.read_as(Origin, detector / ORIGIN_NAME)
    prompts = [Prompt(*prompt) for prompt in origin.prompts]
    starting = None if origin.is_backbone else origin.starting_model
    with nullcontext(folder) if adapter is None else workspace_beside(folder) as workspace:
        model = folder
        if adapter is not None:
            model, pin = workspace / "model", storage.read_manifest(detector).backbone
            if origin.adapter_base is not None:
                base = origin.adapter_base.load()
            else:
                base = load_causal_lm(starting)[0] if starting else storage.load_backbone(detector, pin, None, {})[0]
            base.config.use_cache = True
            with loading(folder):
                with_adapter(base, adapter).merge_and_unload().save_pretrained(model)
                load_tokenizer(folder).save_pretrained(model)
            copy_processor_files(base, model)
        yield Subject(model, detector, starting, prompts, None, origin.starting_model, origin.training, report)


def adapter_in(folder: Path) -> Path | None:
    """Where the adapter is, if that is what was saved. PEFT gives one with a name a folder of that name."""
    if (folder / ADAPTER_CONFIG_NAME).exists():
        return folder
    if any(folder.glob("model*.safetensors")):
        return None
    found = sorted(path.parent for path in folder.glob(f"*/{ADAPTER_CONFIG_NAME}"))
    named = [path for path in found if not (path / "tokenizer_config.json").exists()]  # Not a save of its own.
    if len(named) > 1:
        names = " and ".join(repr(path.name) for path in named)
        raise WatermarkError(f"{folder} holds the adapters {names}. Move out all but the one that was trained.")
    return named[0] if named else None


def with_adapter(base: PreTrainedModel, adapter: Path) -> PeftModel:
    with loading(adapter):
        return PeftModel.from_pretrained(base, adapter)


def public_name(model: str) -> str | None:
    """A model's Hub id. A local folder's name stays private."""
    return model if cached_revision(model) else None


def public_dataset(dataset: str | None) -> str | None:
    return hub_id(dataset) if dataset else None


def _findable(model: str) -> str:
    return str(Path(model).resolve()) if model and Path(model).exists() else model
