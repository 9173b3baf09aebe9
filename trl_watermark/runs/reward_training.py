"""The job of `trlwm reward`: train a reward model on preference pairs."""

import logging
import random
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback, set_seed

from trl_watermark.data.pairs import as_conversation, preference
from trl_watermark.data.prompts import Prompt
from trl_watermark.data.readers import read_source
from trl_watermark.errors import WatermarkError, loading
from trl_watermark.evaluation.figures import Figure, share
from trl_watermark.evaluation.report import Report, weight_hashes
from trl_watermark.files import replacing
from trl_watermark.runs import trl_trainers
from trl_watermark.runs.recipe import RewardTraining
from trl_watermark.training import lora
from trl_watermark.training.processes import from_main
from trl_watermark.training.rewards.models import RewardModel

logger = logging.getLogger(__name__)

MAX_HELD_OUT_PAIRS = 256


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
        args = RewardConfig(workspace, num_train_epochs=settings.epochs, **trl_trainers.arguments(settings))
        adapter = trl_trainers.adapter(settings.lora_rank, "SEQ_CLS")
        trainer = RewardTrainer(
            model, args, train_dataset=trl_trainers.dataset(training), processing_class=tokenizer, peft_config=adapter
        )
        if not len(trainer.train_dataset):
            raise WatermarkError(f"Every pair is longer than max_length, {settings.max_length} tokens.")
        logger.info("Training on %d of %d pairs: the rest are too long", len(trainer.train_dataset), len(training))
        trl_trainers.train(trainer, callbacks)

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
