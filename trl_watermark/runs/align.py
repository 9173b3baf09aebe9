"""The job that `trlwm align` does in a run's folder."""

import gc
import logging
import shutil
from itertools import islice
from typing import Any

import torch
from peft import LoraConfig
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase, PrinterCallback, TrainerCallback
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from trl_watermark.data.pairs import demonstration
from trl_watermark.data.prompts import Prompt, built_in_prompts, encode_prompt, encode_prompts, hold_out
from trl_watermark.data.readers import read_source, read_texts
from trl_watermark.detectors.base import Detector
from trl_watermark.detectors.key import require_outside
from trl_watermark.detectors.storage import MANIFEST_NAME
from trl_watermark.errors import WatermarkError, first_line, loading
from trl_watermark.evaluation.figures import show
from trl_watermark.evaluation.measure import basic_figures, compare
from trl_watermark.evaluation.report import Report, weight_hashes
from trl_watermark.files import replacing
from trl_watermark.models import context_length, has_fast_bf16, load_causal_lm, load_config
from trl_watermark.runs import stages
from trl_watermark.runs.folder import LOG_FORMAT, Run
from trl_watermark.runs.recipe import Recipe
from trl_watermark.training import checkpoints, lora
from trl_watermark.training.config import WatermarkPPOConfig
from trl_watermark.training.ppo.trainer import WatermarkPPOTrainer
from trl_watermark.training.processes import from_main, is_main

logger = logging.getLogger(__name__)

HELD_OUT_PROMPTS = 512
MAX_HUMAN_TEXTS = 20_000


def align(run: Run, recipe: Recipe, callbacks: list[TrainerCallback]) -> Report | None:
    """Train, or go on from the last checkpoint. Then save, and measure the saved weights on held-out prompts.

    Only the main process measures, and returns the report.
    """
    if not run.model.exists():
        _train(run, recipe, callbacks)
    if not is_main():
        return None
    gc.collect()  # The trainer is in a reference cycle, and holds the models that it trained with.
    unset_hf_deepspeed_config()  # Or under ZeRO-3, the models to measure would load in shards.
    for folder in (run.checkpoints, run.private_checkpoints):
        shutil.rmtree(folder, ignore_errors=True)

    logger.info("Measuring on %d held-out prompts", recipe.check_texts)
    subject = run.source(report=None)
    model, tokenizer = load_causal_lm(subject.model)
    detector = Detector.from_pretrained(subject.detector, dtype=None)
    starting_model = subject.load_starting_model(detector)
    comparison = compare(model, starting_model, tokenizer, subject.prompts, recipe.check_texts, recipe.check_tokens)
    figures = basic_figures(comparison, detector, tokenizer, subject.reward)
    report = Report(weights=weight_hashes(run.model), detector_id=detector.id, figures=figures)
    report.save(run.report)
    return report


def _train(run: Run, recipe: Recipe, callbacks: list[TrainerCallback]) -> None:
    args = _arguments(run, recipe)
    logger.info("Loading %s", recipe.model)
    with loading(recipe.model):
        room = context_length(load_config(recipe.model)) - args.response_length
        tokenizer = AutoTokenizer.from_pretrained(recipe.model, trust_remote_code=False)
    prompts, held_out = _load_prompts(recipe, tokenizer, room)
    human_texts = (
        list(islice(filter(None, read_texts(recipe.human_texts)), MAX_HUMAN_TEXTS)) if recipe.human_texts else []
    )
    ready_rewards = run.reward_models(recipe, trained=False)  # A mistake in these shows before any stage starts.
    _run_earlier_stages(run, recipe, tokenizer, held_out, callbacks)

    model, _ = load_causal_lm(run.starting_model(recipe), in_4_bits=recipe.load_in_4bit)
    rewards = ready_rewards | run.reward_models(recipe, trained=True)
    args.reward_weights = [recipe.reward_weights[name] for name in rewards]
    trainer = WatermarkPPOTrainer(
        args,
        tokenizer,
        model,
        reward_model=list(rewards.values()) or None,
        train_dataset=prompts,
        eval_dataset=held_out,
        callbacks=callbacks,
        peft_config=_lora_config(recipe, model),
        human_texts=human_texts,
    )
    trainer.remove_callback(PrinterCallback)
    from_main(lambda: run.start(recipe, held_out))
    checkpoint = checkpoints.last_complete(run.checkpoints, args.world_size)
    logger.info(f"Resuming from {checkpoint}" if checkpoint else "Fitting the detector")
    trainer.train(checkpoint)
    policy = trainer.whole_policy()

    def save() -> None:
        LOG_FORMAT.write(run.folder / "log.json", {"log": _finite(trainer.state.log_history)})
        # One may be left from an interrupted save. Its key, which is this run's, stays.
        (run.detector / MANIFEST_NAME).unlink(missing_ok=True)
        trainer.detector.save_pretrained(run.detector)
        with replacing(run.model) as draft:
            trainer.write_model(lora.merged(policy), draft)

    from_main(save)


def _arguments(run: Run, recipe: Recipe) -> WatermarkPPOConfig:
    settings: dict[str, Any] = {
        "bf16": has_fast_bf16() and not recipe.lora_rank,
        "use_cpu": not torch.cuda.is_available(),
    }
    try:
        # The trainer's own check is off, since `align` measures the weights as it saved them.
        args = WatermarkPPOConfig(str(run.checkpoints), disable_tqdm=True, check_texts=0, **settings | recipe.training)
    except (TypeError, ValueError) as error:
        raise WatermarkError(first_line(error)) from error
    for folder in (run.model, run.private_checkpoints, run.fine_tuned, run.trained_rewards):
        require_outside(args.key_file, folder)
    if recipe.load_in_4bit and not recipe.lora_rank:
        raise WatermarkError("load_in_4bit needs a lora_rank above 0.")
    return args


def _run_earlier_stages(
    run: Run,
    recipe: Recipe,
    tokenizer: PreTrainedTokenizerBase,
    held_out: list[Prompt],
    callbacks: list[TrainerCallback],
) -> None:
    if recipe.sft is not None and not run.fine_tuned.exists():
        if recipe.dataset is None:
            raise WatermarkError("The recipe's sft stage needs a --dataset with answers.")
        rows = islice(read_source(recipe.dataset, recipe.dataset_config), recipe.sft.steps * recipe.sft.batch_size * 8)
        kept_back = {tuple(prompt.ids) for prompt in held_out}
        encoded = ((row, encode_prompt(row, tokenizer, recipe.chat)) for row in rows)
        records = [demonstration(row) for row, prompt in encoded if prompt and tuple(prompt.ids) not in kept_back]
        logger.info("Supervised fine-tuning")
        stages.fine_tune(recipe.model, records, recipe.sft, run.fine_tuned, callbacks)
        from_main(lambda: run.start(recipe, held_out))
    for name, definition in recipe.reward_definitions().items():
        if definition.train is not None and not run.trained_reward(name).exists():
            logger.info("Training the reward model %s", name)
            accuracy = stages.train_reward_model(definition.train, run.trained_reward(name), callbacks)
            logger.info("%s: %s of %d", accuracy.name.capitalize(), show(accuracy), accuracy.n)
            from_main(lambda: run.start(recipe, held_out))


def _lora_config(recipe: Recipe, model: PreTrainedModel) -> LoraConfig | None:
    if not recipe.lora_rank:
        return None
    num_frozen = int(model.config.get_text_config().num_hidden_layers * (1 - recipe.lora_depth))
    frozen = rf".*\.(?:layers|h|blocks)\.(?:{'|'.join(map(str, range(num_frozen)))})\..*" if num_frozen else None
    rank, is_transposed = recipe.lora_rank, any(type(layer).__name__ == "Conv1D" for layer in model.modules())
    return LoraConfig(
        r=rank, lora_alpha=rank, target_modules="all-linear", exclude_modules=frozen, fan_in_fan_out=is_transposed
    )


def _load_prompts(recipe: Recipe, tokenizer: PreTrainedTokenizerBase, room: int) -> tuple[list[Prompt], list[Prompt]]:
    if recipe.dataset is not None:
        rows = read_source(recipe.dataset, recipe.dataset_config, text_per_line=True)
        return hold_out(encode_prompts(rows, tokenizer, room, recipe.chat), HELD_OUT_PROMPTS)
    training = built_in_prompts("train", tokenizer, is_chat=recipe.chat)
    return training, built_in_prompts("held_out", tokenizer, HELD_OUT_PROMPTS, recipe.chat)


def _finite(log: list[dict[str, float]]) -> list[dict[str, float]]:
    """JSON has no infinity, which fp16's gradient norms can reach."""
    return [{name: value for name, value in entry.items() if abs(value) < float("inf")} for entry in log]
