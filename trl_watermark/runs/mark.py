"""The job of `trlwm mark`: watermark a finished model, with no trainer and no reward model."""

import copy
import gc
import logging
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase, set_seed

from trl_watermark.detectors import storage
from trl_watermark.detectors.base import Detector
from trl_watermark.detectors.key import Key, require_outside
from trl_watermark.detectors.keyed.detector import KeyedDetector
from trl_watermark.errors import WatermarkError
from trl_watermark.evaluation.negatives import TrainingNegatives
from trl_watermark.evaluation.report import Report
from trl_watermark.evaluation.subject import MARK_ONLY, Training
from trl_watermark.files import replacing
from trl_watermark.marking.anatomy import require_markable
from trl_watermark.marking.examples import fitting_texts
from trl_watermark.marking.fit import fit_mark
from trl_watermark.marking.strength import Strength
from trl_watermark.marking.weights import MarkWeights
from trl_watermark.models import (
    context_length,
    fingerprint,
    frozen_copy,
    is_quantized,
    load_causal_lm,
    load_config,
    vocabulary_fingerprint,
)
from trl_watermark.runs.check import closing_check
from trl_watermark.runs.folder import Run
from trl_watermark.runs.opening import subject_of
from trl_watermark.runs.prompts import dataset_name, load_prompts
from trl_watermark.runs.recipe import MarkRecipe
from trl_watermark.training.lineage import EarlierMark, earlier_mark
from trl_watermark.training.origin import Origin, public_name
from trl_watermark.training.saving import write_model

logger = logging.getLogger(__name__)


def mark(run: Run, recipe: MarkRecipe, on_step: Callable[[int, int], None]) -> Report:
    """Fit the mark, save, and measure the saved files on held-out prompts.

    Only one model is in memory at a time: the unmarked one is the saved one with the changed tensors put back.
    """
    originals = _fit_and_save(run, recipe, on_step)
    gc.collect()
    saved, tokenizer = _load(run.model, recipe)
    starting = frozen_copy(saved, share_weights=True)
    for name in list(originals):
        weight = starting.get_parameter(name)
        weight.data = originals.pop(name).to(weight)
    detector = _load_detector(run.detector, starting, tokenizer, recipe.device)
    first = subject_of(run).starting_model
    unmarked = detector.backbone if first is None else starting if first == recipe.model else _load(first, recipe)[0]
    return closing_check(run, saved, unmarked, tokenizer, detector)


def _fit_and_save(run: Run, recipe: MarkRecipe, on_step: Callable[[int, int], None]) -> dict[str, Tensor]:
    """Returns the tensors that the mark changed, as they were before."""
    require_outside(recipe.key_file, run.model)
    _require_plain_model(recipe.model)
    stored_dtype = load_config(recipe.model).dtype
    earlier = earlier_mark(recipe.model, recipe.same_as)
    logger.info("Loading %s", recipe.model)
    model, tokenizer = _load(recipe.model, recipe)
    if is_quantized(model):
        raise WatermarkError(f"{recipe.model} is quantised. Mark the model that it was made from, then quantise that.")
    require_markable(model)
    is_chat = tokenizer.chat_template is not None if recipe.chat is None else recipe.chat
    prompts, held_out = load_prompts(run, recipe, tokenizer, is_chat, context_length(model) - recipe.check_tokens)
    is_chat = is_chat or not all(isinstance(prompt.content, str) for prompt in prompts)

    set_seed(recipe.seed)
    negatives = TrainingNegatives(model, tokenizer, prompts, human_texts=[], attacks=["none"])
    if earlier is None:
        key = Key.generate() if recipe.key_file is None else Key.load_or_create(Path(recipe.key_file))
        detector = KeyedDetector(
            model, tokenizer if is_chat else _without_template(tokenizer), key, **recipe.detector_settings
        )
        logger.info("Fitting the detector")
        detector.prepare(negatives)
    else:
        detector = _earlier_detector(earlier, recipe, model, tokenizer)
    ids = [prompt.ids for prompt in prompts]
    strength = Strength.of(recipe.alpha, is_chat)
    fit = fit_mark(model, detector, fitting_texts(model, detector, ids, negatives.samples), strength, on_step)

    training = Training(
        method=MARK_ONLY,
        base_model=public_name(recipe.model),
        alpha=recipe.alpha,
        reward_model=None,
        dataset=dataset_name(recipe, held_out),
        sharpening=fit.weights.sharpening,
    )
    origin = Origin.of(recipe.model, detector.backbone is model, training, held_out)
    if earlier is not None and earlier.is_in(model, tokenizer, detector, prompts):
        origin = earlier.continued_by(origin)
    if earlier is None:
        detector.save_pretrained(run.detector)  # While its backbone is still unmarked.
    else:
        storage.copy(earlier.detector, run.detector)
    origin.save(run.detector)
    originals = _write(fit.weights, model, stored_dtype)
    with replacing(run.model) as draft:
        write_model(model, tokenizer, draft)
    run.start(recipe, held_out)
    return originals


def _require_plain_model(name: str) -> None:
    if Run(Path(name)).has_started:
        raise WatermarkError(f"{name} is a run. Its model is {Run(Path(name)).model}.")
    if (Path(name) / "adapter_config.json").exists():
        raise WatermarkError(f"{name} holds an adapter. Merge it into its base model first, with `merge_and_unload`.")


def _load(name: str | Path, recipe: MarkRecipe) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    model, tokenizer = load_causal_lm(name, recipe.dtype and getattr(torch, recipe.dtype), device=recipe.device)
    return model.requires_grad_(False), tokenizer


def _without_template(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """With it, the detector would read a base model's texts as answers, and their prompts as questions."""
    plain = copy.copy(tokenizer)
    plain.chat_template = None
    return plain


def _earlier_detector(
    earlier: EarlierMark, recipe: MarkRecipe, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> KeyedDetector:
    logger.info("Continuing the mark of %s", earlier.detector)
    earlier.require_key(recipe.key_file)
    detector = _load_detector(earlier.detector, model, tokenizer, recipe.device)
    if not isinstance(detector, KeyedDetector):
        raise WatermarkError(f"{earlier.detector} holds a {detector.kind} detector, whose mark only PPO can write.")
    if detector.tokenizer.get_vocab() != tokenizer.get_vocab():
        raise WatermarkError(f"{recipe.model} has another vocabulary than the detector in {earlier.detector} reads.")
    if changed := [name for name, value in recipe.detector_settings.items() if detector.settings.get(name) != value]:
        raise WatermarkError(f"A mark that is continued keeps its detector's settings, and these differ: {changed}.")
    return detector


def _load_detector(
    folder: Path, at_hand: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, device: str | None
) -> Detector:
    """The model `at_hand` becomes its backbone if their fingerprints match."""
    backbones = {(fingerprint(at_hand), vocabulary_fingerprint(tokenizer)): (at_hand, tokenizer)}
    return Detector.from_pretrained(folder, dtype=None, backbones=backbones, device=device)


def _write(weights: MarkWeights, model: PreTrainedModel, stored_dtype: torch.dtype | None) -> dict[str, Tensor]:
    """Mark `model` in place, in the type that it was stored in, and return the changed tensors as they were."""
    names = [f"{layer}.weight" for layer in weights.updates]
    names += [f"{weights.final_norm}.{name}" for name in weights.norm_changes]
    originals = {name: model.get_parameter(name).data.to("cpu", copy=True) for name in names}
    weights.write_into(model)
    for name, weight in model.named_parameters():
        narrowed = weight.data.to(stored_dtype or weight.dtype)
        # Some architectures keep a few tensors wider than the rest.
        if name in originals or torch.equal(narrowed.to(weight.dtype), weight):
            weight.data = narrowed
    return originals
