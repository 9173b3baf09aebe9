"""Supervised fine-tuning, which a recipe may ask for before PPO."""

from dataclasses import replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase, TrainerCallback

from trl_watermark.data.pairs import as_conversation, demonstration
from trl_watermark.data.prompts import Prompt, encode_prompt
from trl_watermark.data.readers import read_source
from trl_watermark.errors import WatermarkError
from trl_watermark.files import replacing
from trl_watermark.models import load_causal_lm
from trl_watermark.runs import trl_trainers
from trl_watermark.runs.recipe import Recipe, SupervisedTraining
from trl_watermark.training import lora
from trl_watermark.training.processes import from_main


def demonstrations(
    recipe: Recipe, settings: SupervisedTraining, tokenizer: PreTrainedTokenizerBase, held_out: list[Prompt]
) -> list[dict[str, Any]]:
    """The dataset's prompts with their answers, less the held-out ones."""
    if recipe.dataset is None:
        raise WatermarkError("The recipe's sft stage needs a --dataset with answers.")
    kept_back, records = {tuple(prompt.ids) for prompt in held_out}, []
    for row in islice(read_source(recipe.dataset, recipe.dataset_config), settings.steps * settings.batch_size * 8):
        options = recipe.chat_template_kwargs | row.template_options()
        row = replace(row, fields={**row.fields, "chat_template_kwargs": options})
        prompt = encode_prompt(row, tokenizer, recipe.chat)
        if prompt and tuple(prompt.ids) not in kept_back:
            records.append(demonstration(row))
    return records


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
    dataset = trl_trainers.dataset(list(map(as_conversation, records)) if tokenizer.chat_template else records)
    with TemporaryDirectory() as workspace:
        args = SFTConfig(workspace, max_steps=settings.steps, **trl_trainers.arguments(settings))
        adapter = trl_trainers.adapter(settings.lora_rank, "CAUSAL_LM")
        trainer = SFTTrainer(model, args, train_dataset=dataset, processing_class=tokenizer, peft_config=adapter)
        trl_trainers.train(trainer, callbacks)

    def save() -> None:
        with replacing(folder) as draft:
            lora.merged(trainer.model).save_pretrained(draft)
            tokenizer.save_pretrained(draft)

    from_main(save)
