"""The job that `trlwm align` does in a run's folder."""

import gc
import logging
from itertools import islice

from transformers import PreTrainedTokenizerBase, PrinterCallback, TrainerCallback
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from trl_watermark.data.prompts import Prompt
from trl_watermark.data.readers import read_texts
from trl_watermark.errors import WatermarkError
from trl_watermark.evaluation.figures import show
from trl_watermark.evaluation.report import Report
from trl_watermark.files import replacing
from trl_watermark.models import context_length, load_causal_lm, load_config, load_tokenizer
from trl_watermark.runs import keys
from trl_watermark.runs.arguments import lora_config, ppo_arguments
from trl_watermark.runs.check import closing_check
from trl_watermark.runs.fine_tuning import demonstrations, fine_tune
from trl_watermark.runs.folder import LOG_FORMAT, Run
from trl_watermark.runs.opening import subject_of
from trl_watermark.runs.prompts import dataset_name, load_prompts
from trl_watermark.runs.recipe import Recipe
from trl_watermark.runs.reward_training import train_reward_model
from trl_watermark.runs.rewards import reward_models
from trl_watermark.training import checkpoints, lora, saving
from trl_watermark.training.lineage import NEW_MARK, earlier_mark
from trl_watermark.training.origin import Origin, public_name
from trl_watermark.training.ppo.trainer import WatermarkPPOTrainer
from trl_watermark.training.processes import from_main, is_main

logger = logging.getLogger(__name__)

MAX_HUMAN_TEXTS = 20_000


def align(run: Run, recipe: Recipe, callbacks: list[TrainerCallback]) -> Report | None:
    """Train, or go on from the last checkpoint. Then save, and measure the saved weights on held-out prompts.

    Only the main process measures, and returns the report.
    """
    if not run.has_model:
        keys.require_unfinished(run)
        _train(run, recipe, callbacks)
    if not is_main():
        return None
    gc.collect()  # The trainer is in a reference cycle, and holds the models that it trained with.
    unset_hf_deepspeed_config()  # Or under ZeRO-3, the models to measure would load in shards.
    model, tokenizer = load_causal_lm(run.model)
    detector = keys.read_back(run)
    subject = subject_of(run)
    return closing_check(run, model, subject.load_starting_model(detector), tokenizer, detector, subject.reward)


def _train(run: Run, recipe: Recipe, callbacks: list[TrainerCallback]) -> None:
    response_length = ppo_arguments(run, recipe).response_length
    logger.info("Loading %s", recipe.model)
    room = context_length(load_config(recipe.model)) - response_length
    tokenizer = load_tokenizer(recipe.model)
    same_as = _same_as(run, recipe)
    prompts, held_out = load_prompts(run, recipe, tokenizer, recipe.chat, room)
    human_texts = (
        list(islice(filter(None, read_texts(recipe.human_texts)), MAX_HUMAN_TEXTS)) if recipe.human_texts else []
    )
    ready_rewards = reward_models(run, recipe, trained=False)  # A mistake in these shows before any stage starts.
    _run_earlier_stages(run, recipe, tokenizer, held_out, callbacks)

    args = ppo_arguments(run, recipe)  # Making them resets accelerate, which an earlier stage may have left in bf16.
    args.same_as = same_as
    model, _ = load_causal_lm(run.starting_model(recipe), in_4_bits=recipe.load_in_4bit)
    rewards = ready_rewards | reward_models(run, recipe, trained=True)
    args.reward_weights = [recipe.reward_weights[name] for name in rewards]
    trainer = WatermarkPPOTrainer(
        args,
        tokenizer,
        model,
        reward_model=list(rewards.values()) or None,
        train_dataset=prompts,
        eval_dataset=held_out,
        callbacks=callbacks,
        peft_config=lora_config(recipe, model),
        human_texts=human_texts,
    )
    trainer.remove_callback(PrinterCallback)
    from_main(lambda: run.start(recipe, held_out))
    checkpoint = checkpoints.last_complete(run.checkpoints, args.world_size)
    logger.info(f"Resuming from {checkpoint}" if checkpoint else "Fitting the detector")
    trainer.train(checkpoint)
    policy = trainer.pair.marked_policy()

    def save() -> None:
        LOG_FORMAT.write(run.log, {"log": _finite(trainer.state.log_history)})
        keys.clear_interrupted_save(run, trainer.detector.key)
        saving.save_detector(trainer.history, run.detector)
        _as_recipe_tells(trainer.origin(), recipe, held_out).save(run.detector)
        with replacing(run.model) as draft:
            trainer.write_model(lora.merged(policy), draft)

    from_main(save)


def _same_as(run: Run, recipe: Recipe) -> str | None:
    """Settled before any stage starts. After fine-tuning, the trainer would find no detector beside its model."""
    same_as = recipe.training.get("same_as")
    if recipe.alpha == 1 and same_as not in (None, NEW_MARK):
        raise WatermarkError("An alpha of 1 adds no watermark, so it can't continue one. Lower it, or drop same_as.")
    if recipe.alpha == 1 or checkpoints.holds_released(run.private_checkpoints):
        return same_as
    earlier = earlier_mark(recipe.model, same_as)
    if earlier is None:
        return NEW_MARK
    logger.info("Continuing the mark of %s", earlier.detector)
    from_main(lambda: earlier.require_key(recipe.training.get("key_file")))
    return str(earlier.detector)


def _as_recipe_tells(origin: Origin, recipe: Recipe, held_out: list[Prompt]) -> Origin:
    """The trainer knows neither the dataset's name, nor which model an `sft` stage began with."""
    origin.training.dataset, origin.adapter_base = dataset_name(recipe, held_out), None
    if not origin.training.stages:
        origin.training.base_model = public_name(recipe.model)
        origin.starting_model = recipe.model if origin.is_backbone else origin.starting_model
    return origin


def _run_earlier_stages(
    run: Run,
    recipe: Recipe,
    tokenizer: PreTrainedTokenizerBase,
    held_out: list[Prompt],
    callbacks: list[TrainerCallback],
) -> None:
    if recipe.sft is not None and not run.fine_tuned.exists():
        records = demonstrations(recipe, recipe.sft, tokenizer, held_out)
        logger.info("Supervised fine-tuning")
        fine_tune(recipe.model, records, recipe.sft, run.fine_tuned, callbacks)
        from_main(lambda: run.start(recipe, held_out))
    for name, definition in recipe.reward_definitions().items():
        if definition.train is not None and not run.trained_reward(name).exists():
            logger.info("Training the reward model %s", name)
            accuracy = train_reward_model(definition.train, run.trained_reward(name), callbacks)
            logger.info("%s: %s of %d", accuracy.name.capitalize(), show(accuracy), accuracy.n)
            from_main(lambda: run.start(recipe, held_out))


def _finite(log: list[dict[str, float]]) -> list[dict[str, float]]:
    """JSON has no infinity, which fp16's gradient norms can reach."""
    return [{name: value for name, value in entry.items() if abs(value) < float("inf")} for entry in log]
