"""The stages before co-training, on TRL's own trainers: supervised fine-tuning, and the reward model."""

import logging
import random
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PrinterCallback, TrainerCallback, set_seed

from trl_watermark.data.pairs import as_conversation, preference
from trl_watermark.data.prompts import Prompt
from trl_watermark.data.readers import read_source
from trl_watermark.errors import WatermarkError, loading
from trl_watermark.evaluation.figures import Figure, share
from trl_watermark.evaluation.report import Report, weight_hashes
from trl_watermark.files import replacing
from trl_watermark.models import has_fast_bf16, load_causal_lm
from trl_watermark.runs.recipe import RewardTraining, SupervisedTraining
from trl_watermark.training import lora
from trl_watermark.training.processes import from_main
from trl_watermark.training.rewards.models import RewardModel

logger = logging.getLogger(__name__)

MAX_HELD_OUT_PAIRS = 256


def fine_tune(
    model_name: str,
    records: list[dict[str, Any]],
    settings: SupervisedTraining,
    folder: Path,
    callbacks: list[TrainerCallback],
) -> None:
    """Train on demonstrations, and save a plain model to `folder`."""
    from trl import SFTConfig, SFTTrainer

    model, tokenizer = load_causal_lm(model_name, dtype=torch.float32 if not settings.lora_rank else None)
    dataset = _dataset(list(map(as_conversation, records)) if tokenizer.chat_template else records)
    with TemporaryDirectory() as workspace:
        args = SFTConfig(workspace, max_steps=settings.steps, **_shared_arguments(settings))
        adapter = _adapter(settings.lora_rank, "CAUSAL_LM")
        trainer = SFTTrainer(model, args, train_dataset=dataset, processing_class=tokenizer, peft_config=adapter)
        _train(trainer, callbacks)

    def save() -> None:
        with replacing(folder) as draft:
            lora.merged(trainer.model).save_pretrained(draft)
            tokenizer.save_pretrained(draft)

    from_main(save)


def train_reward_model(settings: RewardTraining, folder: Path, callbacks: list[TrainerCallback]) -> Figure:
    """Train on preference pairs, save a plain model to `folder`, and return its accuracy on held-out prompts."""
    from trl import RewardConfig, RewardTrainer

    if folder.exists() and any(folder.iterdir()):
        raise WatermarkError(f"{folder} is not empty. Choose another --output.")
    pairs = [
        preference(row) for row in islice(read_source(settings.dataset, settings.dataset_config), settings.max_pairs)
    ]
    with loading(settings.model):
        tokenizer = AutoTokenizer.from_pretrained(settings.model, trust_remote_code=False)
    training, held_out = _split(list(map(as_conversation, pairs)) if tokenizer.chat_template else pairs)
    set_seed(0)
    with loading(settings.model):
        model = AutoModelForSequenceClassification.from_pretrained(
            settings.model, num_labels=1, dtype=torch.float32, ignore_mismatched_sizes=True, trust_remote_code=False
        )
    tokenizer.eos_token = tokenizer.eos_token or tokenizer.sep_token  # `RewardTrainer` ends each text with one.
    with TemporaryDirectory() as workspace:
        args = RewardConfig(workspace, num_train_epochs=settings.epochs, **_shared_arguments(settings))
        adapter = _adapter(settings.lora_rank, "SEQ_CLS")
        trainer = RewardTrainer(
            model, args, train_dataset=_dataset(training), processing_class=tokenizer, peft_config=adapter
        )
        if not len(trainer.train_dataset):
            raise WatermarkError(f"Every pair is longer than max_length, {settings.max_length} tokens.")
        logger.info("Training on %d of %d pairs: the rest are too long", len(trainer.train_dataset), len(training))
        _train(trainer, callbacks)

    def save_and_measure() -> Figure:
        with replacing(folder) as draft:
            lora.merged(trainer.model).save_pretrained(draft)
            tokenizer.save_pretrained(draft)
            accuracy = _accuracy(RewardModel.from_pretrained(str(draft)), held_out)
            Report(weights=weight_hashes(draft), detector_id="", figures=[accuracy]).save(draft / "report.json")
        return accuracy

    return from_main(save_and_measure)


def _accuracy(reward: RewardModel, pairs: Sequence[dict[str, Any]]) -> Figure:
    """Measured the way that PPO will call the model, on pairs of any length."""

    def scores(side: str) -> torch.Tensor:
        prompts, responses = [], []
        for pair in pairs:
            answer = pair[side]
            is_chat = isinstance(answer, list)
            prompts.append(Prompt([], pair.get("prompt", []) + answer[:-1] if is_chat else pair.get("prompt", "")))
            responses.append(answer[-1]["content"] if is_chat else answer)
        return reward(prompts, responses)

    return share("held-out pairs ranked correctly", (scores("chosen") > scores("rejected")).tolist())


def _split(pairs: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Hold out a fifth of the prompts, with all their pairs."""

    def prompt_of(pair: dict[str, Any]) -> str:
        return str(pair.get("prompt") or (pair["chosen"][:-1] if isinstance(pair["chosen"], list) else pair["chosen"]))

    prompts = sorted(set(map(prompt_of, pairs)))
    if len(prompts) < 5:
        raise WatermarkError("The dataset needs pairs for at least five different prompts.")
    kept_back = set(random.Random(0).sample(prompts, min(MAX_HELD_OUT_PAIRS, len(prompts) // 5)))
    held_out = [pair for pair in pairs if prompt_of(pair) in kept_back]
    return [pair for pair in pairs if prompt_of(pair) not in kept_back], held_out[:MAX_HELD_OUT_PAIRS]


def _dataset(records: list[dict[str, Any]]) -> Dataset:
    if len({tuple((name, type(value)) for name, value in record.items()) for record in records}) != 1:
        raise WatermarkError("The dataset must hold rows, all of one form: plain or conversational.")
    return Dataset.from_list(records)


def _adapter(rank: int, task: str) -> LoraConfig | None:
    return LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type=task) if rank else None


def _shared_arguments(settings: RewardTraining | SupervisedTraining) -> dict[str, Any]:
    on_gpu = torch.cuda.is_available()
    return {
        "learning_rate": settings.learning_rate,
        "per_device_train_batch_size": settings.batch_size,
        "max_length": settings.max_length,
        "use_cpu": not on_gpu,
        "bf16": has_fast_bf16(),
        "activation_checkpointing": on_gpu,
        "use_cache": True,
        "save_strategy": "no",
        "disable_tqdm": True,
    }


def _train(trainer: Any, callbacks: list[TrainerCallback]) -> None:
    trainer.remove_callback(PrinterCallback)
    for callback in callbacks:
        trainer.add_callback(callback)
    trainer.train()
