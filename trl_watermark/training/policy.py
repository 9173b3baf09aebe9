"""Readying a policy and its frozen starting model for training."""

from typing import Any

from peft import PeftConfig, PeftModel, get_peft_model
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from trl_watermark.errors import WatermarkError
from trl_watermark.models import frozen_copy, is_quantized
from trl_watermark.training import lora
from trl_watermark.training.config import WatermarkPPOConfig
from trl_watermark.training.processes import make_whole


def with_reference(
    args: WatermarkPPOConfig, model: Any, ref_model: PreTrainedModel | None, peft_config: PeftConfig | None
) -> tuple[Any, PreTrainedModel]:
    """The policy to train and the starting model, on the training device."""
    for loaded in filter(None, (model, ref_model)):
        make_whole(loaded)
    if args.n_gpu > 1:
        raise WatermarkError("Several GPUs need a process each: use `accelerate launch`, or CUDA_VISIBLE_DEVICES.")
    if ref_model is model:
        raise WatermarkError("ref_model can't be the policy itself. Pass None, and a copy is made.")
    if peft_config is not None and isinstance(model, PeftModel):
        raise WatermarkError("The model already has an adapter. Merge it first, or leave out peft_config.")
    for setting in ("model_adapter_name", "ref_adapter_name"):
        if getattr(args, setting) not in (None, *getattr(model, "peft_config", ())):
            raise WatermarkError(f"{setting} is {getattr(args, setting)!r}, and the model has no such adapter.")

    model = model.to(args.device)
    if peft_config is not None:
        model = get_peft_model(model, peft_config)
    if args.model_adapter_name:
        model.set_adapter(args.model_adapter_name)
    if ref_model is None:
        ref_model = lora.merged(model, args.ref_adapter_name) if args.ref_adapter_name else starting_model(model)
    if not isinstance(model, PeftModel) and not is_quantized(model):
        train_in_fp32(model)
    return model, lora.merged(ref_model).requires_grad_(False).eval().to(args.device)


def starting_model(policy: Any) -> PreTrainedModel:
    """A frozen model that stays as the policy is now, less any adapter."""
    if not isinstance(policy, PeftModel):
        return frozen_copy(policy, share_weights=False)
    config = policy.active_peft_config
    # PiSSA and its like move part of the starting weights into the adapter.
    is_split = isinstance(getattr(config, "init_lora_weights", None), str) and config.init_lora_weights != "gaussian"
    return lora.merged(policy) if is_split else lora.without_adapter(policy)


def train_in_fp32(model: nn.Module) -> None:
    """Adam's steps on a whole model are smaller than 16-bit weights can record."""
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()


def enter_training(policy: nn.Module) -> None:
    """Dropout stays off, since it would make the probability ratios noise. Checkpointing needs `training`, though."""
    policy.eval()
    for layer in policy.modules():
        if isinstance(layer, GradientCheckpointingLayer) and layer.gradient_checkpointing:
            layer.training = True
            if isinstance(getattr(layer, "dropout", None), float):  # OPT's layers apply their own.
                layer.dropout = 0.0
