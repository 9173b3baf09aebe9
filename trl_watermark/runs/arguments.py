"""A recipe as the trainer's arguments."""

import dataclasses
import re
from typing import Any

import torch
from peft import LoraConfig
from transformers import PreTrainedModel

from trl_watermark.detectors.key import require_outside
from trl_watermark.errors import WatermarkError, first_line
from trl_watermark.models import decoder_of, has_fast_bf16, is_multimodal
from trl_watermark.runs.folder import Run
from trl_watermark.runs.recipe import Recipe
from trl_watermark.training.config import WatermarkConfig, WatermarkPPOConfig

# `trlwm align` decides these itself, and a token must never be stored.
NOT_FOR_RECIPES = ("output_dir", "disable_tqdm", "push_to_hub", "hub_token", "reward_weights")


def training_fields() -> dict[str, Any]:
    """The config fields that a recipe may set, with their types where those are plain."""
    own = WatermarkConfig.__annotations__ | WatermarkPPOConfig.__annotations__
    plain = (bool, int, float, str, int | None, float | None, bool | None)
    return {
        field.name: own.get(field.name, field.type if field.type in plain else Any)
        for field in dataclasses.fields(WatermarkPPOConfig)
        if field.init and field.name not in NOT_FOR_RECIPES
    }


def ppo_arguments(run: Run, recipe: Recipe) -> WatermarkPPOConfig:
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


def lora_config(recipe: Recipe, model: PreTrainedModel) -> LoraConfig | None:
    if not recipe.lora_rank:
        return None
    num_frozen = int(model.config.get_text_config().num_hidden_layers * (1 - recipe.lora_depth))
    decoder = next(name for name, module in model.named_modules() if module is decoder_of(model))
    left_out = [r".*\.(?:mamba|mixer)\.out_proj"]  # Mamba's kernels read this weight directly, so PEFT refuses it.
    if num_frozen:
        left_out.append(rf".*\.(?:layers|h|blocks)\.(?:{'|'.join(map(str, range(num_frozen)))})\..*")
    if is_multimodal(model.config):
        left_out.append(rf"(?!{re.escape(decoder)}\.).*")
    frozen = "|".join(left_out)
    rank, is_transposed = recipe.lora_rank, any(type(layer).__name__ == "Conv1D" for layer in model.modules())
    return LoraConfig(
        r=rank, lora_alpha=rank, target_modules="all-linear", exclude_modules=frozen, fan_in_fan_out=is_transposed
    )
