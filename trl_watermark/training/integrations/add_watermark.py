"""Adding the watermark to TRL's own GRPO, RLOO, DPO and SFT trainers.

The head start writes the mark into the policy before the first step, whatever the learning rate. The trainer's own loss
then has to see the policy and its reference equally marked, or it would train the mark away: an online trainer's
reference gets the same edit, and an offline trainer's policy is read without it.
"""

import dataclasses
import random
from collections.abc import Iterable
from itertools import islice
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import PreTrainedTokenizerBase, Trainer, TrainerCallback, TrainerControl, TrainerState
from trl import DPOTrainer, GRPOTrainer, RLOOTrainer, SFTTrainer

from trl_watermark.data.prompts import DOCUMENT_OPENING_TOKENS, Prompt, encode_prompt
from trl_watermark.data.readers import Row
from trl_watermark.detectors.keyed.detector import KeyedDetector
from trl_watermark.errors import WatermarkError, require_known
from trl_watermark.generation.sampler import Samples, sample_in_batches
from trl_watermark.marking import edit
from trl_watermark.models import context_length, logprobs_of, vocabulary_chunks
from trl_watermark.training import lora, patches, policy
from trl_watermark.training.config import WatermarkConfig
from trl_watermark.training.cotraining import CoTraining
from trl_watermark.training.marks import choose_mark
from trl_watermark.training.pair import Pair
from trl_watermark.training.paired import PairedTrainer
from trl_watermark.training.ppo import maths
from trl_watermark.training.processes import from_main, make_whole
from trl_watermark.training.vault import Vault

ROWS_READ = 2048
MAX_PROMPT_TOKENS = 512
INSPECTION_STEPS = 100
INSPECTION_TEXTS, INSPECTION_TOKENS = 16, 96
# The edit is fitted again once it costs this much of its share, or earns this little of the best reward.
MOST_KL, LEAST_REWARD = 1.25, 0.7


def add_watermark[AnyTrainer: Trainer](
    trainer: AnyTrainer, human_texts: Iterable[str] = (), **settings: Any
) -> AnyTrainer:
    """Watermark the model that `trainer` is about to train, and return `trainer`.

    `settings` are the fields of `WatermarkConfig`. `save_model` then also writes the detector, and `push_to_hub`
    releases merged weights with a detector card.
    """
    require_known(settings, [field.name for field in dataclasses.fields(WatermarkConfig)])
    config = WatermarkConfig(**settings)
    _require_supported(trainer, config)
    tokenizer, model = trainer.processing_class, trainer.model
    make_whole(model)
    reference = policy.starting_model(model.to(trainer.args.device))
    room = min(MAX_PROMPT_TOKENS, context_length(reference) - INSPECTION_TOKENS)
    prompts = _prompts_in(trainer.train_dataset, tokenizer, room)
    if not prompts:
        raise WatermarkError(f"The dataset's first {ROWS_READ} rows hold no prompt of up to {room} tokens.")
    vault = Vault(trainer.args.output_dir, config.key_file)
    mark: Any = choose_mark(config, CoTraining.of(config, vault, reference, tokenizer, prompts, list(human_texts)))

    patches.graft(PairedTrainer, trainer)
    trainer.pair_with(Pair.of(trainer, mark, vault, _prompts_in(trainer.eval_dataset, tokenizer, room), None))
    if config.alpha < 1:
        if mark.layer is None:
            raise WatermarkError("add_watermark needs full fine-tuning, or LoRA without DoRA or a special init.")
        _hide_mark_from_loss(trainer, mark.layer)
        trainer.completions = []
        patches.graft(_Recording, trainer)
        trainer.add_callback(_CoTraining(trainer))
    return trainer


class _Recording(PairedTrainer):
    completions: list[str]

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if model.training and "completion_ids" in inputs:
            rows = zip(inputs["completion_ids"], inputs["completion_mask"].bool(), strict=True)
            self.completions += [self.processing_class.decode(ids[m], skip_special_tokens=True) for ids, m in rows]
        return self._inherited("compute_loss")(model, inputs, *args, **kwargs)


class _CoTraining(TrainerCallback):
    """Trains the detector on the policy's text, and keeps the mark fitted to the policy as that changes."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.watermark = trainer.watermark

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        texts, self.trainer.completions = self.trainer.completions, []
        is_due = control.should_training_stop or state.global_step % INSPECTION_STEPS == 0
        if is_due:
            whole = self.trainer.whole_policy()
            written, refitted = from_main(lambda: self._inspect(lora.inert_copy(whole)))
            self.watermark.write(self.trainer.model, refitted)
            texts = texts or written
        if texts:
            self.watermark.update(texts)

    def _inspect(self, model: Any) -> tuple[list[str], edit.Edit | None]:
        """Some of the policy's texts, and a new edit if the present one has drifted."""
        watermark = self.watermark
        (samples,) = self._sample(model, INSPECTION_TEXTS)
        texts, undoing = samples.texts(self.trainer.processing_class), watermark.weights.scaled(-1)
        if self.trainer.whole_policy.is_sharded:  # Shards, and DeepSpeed's master weights, can't be edited from here.
            return texts, None
        with edit.hooked(model.get_submodule(watermark.layer), lambda _: undoing):
            kl, reward = _cost_and_reward(model, samples, watermark.detector)
            share = watermark.budget.watermark_share
            if kl <= MOST_KL * share and reward >= LEAST_REWARD * 2 * share / watermark.budget.tilt:
                return texts, None
            batches = self._sample(model, watermark.detector.settings["num_fit_texts"])
            readings = [batch.states_in(watermark.detector.backbone) for batch in batches]
            return texts, watermark.fit(model, batches, readings)

    def _sample(self, model: Any, count: int) -> list[Samples]:
        prompts = [prompt.ids for prompt in random.choices(self.watermark.cotraining.negatives.prompts, k=count)]
        return list(sample_in_batches(model, self.trainer.processing_class, prompts, INSPECTION_TOKENS))


@torch.no_grad()
def _cost_and_reward(unmarked: Any, samples: Samples, detector: KeyedDetector) -> tuple[float, float]:
    """The KL and the keyed reward that the edit adds to a token, on samples that were drawn with it."""
    mask, backbone = samples.response_mask, detector.backbone
    with_edit, without, read = (
        samples.hidden[mask],
        samples.states_in(unmarked)[mask],
        samples.states_in(backbone)[mask],
    )
    kl = reward = 0.0
    for rows in vocabulary_chunks(len(read), read.device):
        ours, theirs = logprobs_of(unmarked, with_edit[rows]), logprobs_of(unmarked, without[rows])
        rewards = detector.token_rewards(read[rows])
        width = min(rewards.shape[1], ours.shape[1])
        kl += maths.expectation(ours.exp(), ours - theirs).sum().item()
        reward += maths.expectation((ours.exp() - theirs.exp())[:, :width], rewards[:, :width]).sum().item()
    return kl / len(read), reward / len(read)


def _hide_mark_from_loss(trainer: Any, layer_name: str) -> None:
    watermark, layer = trainer.watermark, lora.unwrapped(trainer.model).get_submodule(layer_name)
    adapter = trainer.model.active_adapter if isinstance(layer, BaseTunerLayer) else None

    def is_reference(module: Any) -> bool:
        """With an adapter, TRL's reference is the policy with that adapter off, or with another on."""
        return adapter is not None and (module.disable_adapters or adapter not in module.active_adapters)

    def is_learning(module: Any) -> bool:
        """`Trainer` leaves the model in training mode, and what it writes afterwards must carry the mark."""
        return trainer.is_in_train and module.training and not is_reference(module)

    if isinstance(trainer, DPOTrainer | SFTTrainer):
        edit.hooked(layer, lambda module: watermark.weights.scaled(-1) if is_learning(module) else None)
    elif trainer.ref_model is None:
        edit.hooked(layer, lambda module: watermark.weights if is_reference(module) else None)
    else:
        reference = trainer.accelerator.unwrap_model(trainer.ref_model)
        edit.hooked(reference.get_submodule(layer_name), lambda _: watermark.weights)


def _require_supported(trainer: Any, config: WatermarkConfig) -> None:
    if hasattr(trainer, "pair"):
        raise WatermarkError("This trainer already has a watermark.")
    if not isinstance(trainer, GRPOTrainer | RLOOTrainer | DPOTrainer | SFTTrainer):
        raise WatermarkError(
            f"add_watermark takes TRL's GRPO, RLOO, DPO and SFT trainers, not {type(trainer).__name__}."
        )
    if config.detector != "keyed" or not config.head_start:
        raise WatermarkError(
            "add_watermark needs the keyed detector and its head start. WatermarkPPOTrainer takes others."
        )
    if not isinstance(trainer.processing_class, PreTrainedTokenizerBase):
        raise WatermarkError("add_watermark takes text models, whose processing_class is a tokenizer.")
    if getattr(trainer.args, "sync_ref_model", False):
        raise WatermarkError("add_watermark can't honour sync_ref_model, which would copy the mark into the reference.")
    if trainer.state.global_step:
        raise WatermarkError("Call add_watermark before train().")


def _prompts_in(dataset: Any, tokenizer: PreTrainedTokenizerBase, max_tokens: int) -> list[Prompt]:
    """Prompts from a dataset as TRL has prepared it."""
    if isinstance(dataset, dict):
        return [prompt for part in dataset.values() for prompt in _prompts_in(part, tokenizer, max_tokens)]
    prompts = []
    for number, row in enumerate(islice(dataset or (), ROWS_READ), 1):
        record = next(({name: row[name]} for name in ("prompt", "messages") if name in row), None)
        if record is None:
            ids = row["prompt_ids"] if "prompt_ids" in row else row["input_ids"][:DOCUMENT_OPENING_TOKENS]
            record = {"input_ids": ids}
        prompt = encode_prompt(Row.of(f"Row {number}", record), tokenizer)
        if prompt is not None and len(prompt.ids) <= max_tokens:
            prompts.append(prompt)
    return prompts
