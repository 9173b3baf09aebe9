"""Adding the watermark to any `transformers.Trainer` of a text model, TRL's among them."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer

from trl_watermark.errors import WatermarkError, require_known
from trl_watermark.evaluation.negatives import TrainingNegatives
from trl_watermark.models import context_length, frozen_copy, standard_tokenizer
from trl_watermark.training import lora, patches, policy
from trl_watermark.training.choosing import choose_mark
from trl_watermark.training.config import WatermarkConfig
from trl_watermark.training.history import History
from trl_watermark.training.integrations import datasets, fp32_head
from trl_watermark.training.integrations.final_mark import FinalMark
from trl_watermark.training.marks import SAMPLE_TOKENS
from trl_watermark.training.pair import Pair
from trl_watermark.training.paired import PairedTrainer
from trl_watermark.training.processes import make_whole
from trl_watermark.training.vault import Vault

MAX_PROMPT_TOKENS = 512
TREE_ATTENTION = "tree_fa3"  # It makes no mask, so the padded batches that a mark is fitted on would be read wrongly.


def add_watermark[AnyTrainer: Trainer](
    trainer: AnyTrainer, human_texts: Iterable[str] = (), **settings: Any
) -> AnyTrainer:
    """Have `trainer` watermark its model when training ends, and return `trainer`. Training itself doesn't change.

    `settings` are the fields of `WatermarkConfig`. `save_model` then also writes the detector, and `push_to_hub`
    releases merged weights with a detector card.
    """
    require_known(settings, [field.name for field in dataclasses.fields(WatermarkConfig)])
    config = WatermarkConfig(**settings)
    _require_supported(trainer, config)
    tokenizer, options = _tokenizer_of(trainer), datasets.template_options(trainer)
    room = min(MAX_PROMPT_TOKENS, context_length(trainer.model) - SAMPLE_TOKENS)
    prompts, held_out = datasets.prompts_of(trainer, tokenizer, room)
    if not prompts:
        raise WatermarkError(f"The dataset's first {datasets.ROWS_READ} rows hold no prompt of up to {room} tokens.")

    make_whole(trainer.model)
    if getattr(trainer.args, "cast_lm_head_to_fp32", False):
        fp32_head.bind_casts(lora.unwrapped(trainer.model))
    base = policy.adapter_base(trainer.model.to(trainer.args.device))
    reference = base or _trainers_reference(trainer) or frozen_copy(trainer.model, share_weights=False)
    vault = Vault(trainer.args.output_dir, config.key_file)
    negatives = TrainingNegatives(reference, tokenizer, prompts, list(human_texts), config.attacks)
    with torch.random.fork_rng(devices=()):  # A new detector draws weights, and training must draw what it would have.
        mark, earlier = choose_mark(config, trainer.model, vault, negatives, FinalMark, FinalMark)
    history = History.of(Pair(trainer, mark, vault, base), _method(trainer), earlier, held_out, None, options)

    if trainer.processing_class is None:
        trainer.processing_class = tokenizer
    for methods in (PairedTrainer, _Evaluating):
        patches.graft(methods, trainer)
    trainer.pair_with(history)
    return trainer


class _Evaluating(PairedTrainer):
    """After training too, a trainer's metrics are those of its own objective. The closing check measures the mark."""

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self.pair.as_trained():
            return self._inherited("evaluate")(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self.pair.as_trained():
            return self._inherited("predict")(*args, **kwargs)


def _require_supported(trainer: Any, config: WatermarkConfig) -> None:
    if not isinstance(trainer, Trainer):
        raise WatermarkError(f"add_watermark takes a `transformers.Trainer`, not {type(trainer).__name__}.")
    if hasattr(trainer, "pair"):
        raise WatermarkError("This trainer already has a watermark.")
    model = lora.unwrapped(trainer.model)
    if not isinstance(model, PreTrainedModel) or not model.can_generate() or model.config.is_encoder_decoder:
        raise WatermarkError(f"add_watermark takes a causal language model, not {type(model).__name__}.")
    if model.config._attn_implementation == TREE_ATTENTION:
        raise WatermarkError(
            "add_watermark can't follow AsyncGRPOTrainer. Train, and then use `trlwm mark` on the model."
        )
    if config.detector != "keyed" or not config.head_start:
        raise WatermarkError(
            "add_watermark needs the keyed detector and its head start. WatermarkPPOTrainer takes others."
        )
    if trainer.model_init is not None:
        raise WatermarkError("add_watermark can't follow model_init, which replaces the model. Pass `model`.")
    if trainer.state.global_step:
        raise WatermarkError("Call add_watermark before train().")


def _tokenizer_of(trainer: Any) -> PreTrainedTokenizerBase:
    reader = (
        getattr(trainer.data_collator, "tokenizer", None)
        if trainer.processing_class is None
        else trainer.processing_class
    )
    if not isinstance(tokenizer := standard_tokenizer(reader), PreTrainedTokenizerBase):
        raise WatermarkError("add_watermark needs the model's tokenizer. Give it to the trainer as processing_class.")
    return tokenizer


def _trainers_reference(trainer: Any) -> PreTrainedModel | None:
    """The starting model on the memory of TRL's own `ref_model`, if that is the same and will stay so."""
    reference = getattr(trainer, "ref_model", None)
    is_whole = not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)
    # `sync_ref_model` and BEMA overwrite it in place, from a callback.
    handler = trainer.callback_handler
    may_change = any(hasattr(holder, "ref_model") for holder in (handler, *handler.callbacks))
    if not isinstance(reference, PreTrainedModel) or not is_whole or may_change:
        return None
    ours, theirs = trainer.model.state_dict(), reference.state_dict()
    is_same = ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)
    is_same = is_same and reference.name_or_path == trainer.model.name_or_path
    return frozen_copy(reference, share_weights=True) if is_same else None


def _method(trainer: Any) -> str:
    """The library's name for it. That of a script's own subclass stays private."""
    known = next(kind for kind in type(trainer).__mro__ if kind.__module__.startswith(("trl.", "transformers.")))
    return known.__name__.removesuffix("Trainer") if known.__module__.startswith("trl.") else "fine-tuning"
