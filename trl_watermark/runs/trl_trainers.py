"""What fine-tuning and reward training share in driving TRL's trainers."""

from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback

from trl_watermark.data.pairs import with_same_columns
from trl_watermark.errors import WatermarkError
from trl_watermark.models import has_fast_bf16
from trl_watermark.runs.recipe import TrainerSettings


def dataset(records: list[dict[str, Any]]) -> Dataset:
    records = with_same_columns(records)
    if len({tuple((name, type(value)) for name, value in record.items()) for record in records}) != 1:
        raise WatermarkError("The dataset must hold rows, all of one form: plain or conversational.")
    return Dataset.from_list(records)


def adapter(rank: int, task: str) -> LoraConfig | None:
    return LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type=task) if rank else None


def arguments(settings: TrainerSettings) -> dict[str, Any]:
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


def train(trainer: Any, callbacks: list[TrainerCallback]) -> None:
    trainer.remove_callback(PrinterCallback)
    for callback in callbacks:
        trainer.add_callback(callback)
    trainer.train()
