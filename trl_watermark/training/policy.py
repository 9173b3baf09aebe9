"""Readying a policy and its frozen starting model for training."""

from typing import Any

from peft import PeftConfig, get_peft_model
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from trl_watermark.errors import WatermarkError
from trl_watermark.models import frozen_copy, is_quantized
from trl_watermark.training import lora, patches, placing
from trl_watermark.training.config import WatermarkPPOConfig
from trl_watermark.training.processes import make_whole


def with_reference(
    args: WatermarkPPOConfig, model: Any, ref_model: PreTrainedModel | None, peft_config: PeftConfig | None
) -> tuple[Any, PreTrainedModel, PreTrainedModel | None]:
    """The policy to train, the starting model, and any adapter's base, on the training device."""
    for loaded in filter(None, (model, ref_model)):
        make_whole(loaded)
    if args.n_gpu > 1:
        raise WatermarkError("Several GPUs need a process each: use `accelerate launch`, or CUDA_VISIBLE_DEVICES.")
    if ref_model is model:
        raise WatermarkError("ref_model can't be the policy itself. Pass None, and a copy is made.")
    if peft_config is not None and lora.has_adapter(model):
        raise WatermarkError("The model already has an adapter. Merge it first, or leave out peft_config.")
    for setting in ("model_adapter_name", "ref_adapter_name"):
        if getattr(args, setting) not in (None, *getattr(model, "peft_config", ())):
            raise WatermarkError(f"{setting} is {getattr(args, setting)!r}, and the model has no such adapter.")

    model = model.to(args.device)
    if peft_config is not None:
        model = get_peft_model(model, peft_config)
    if args.model_adapter_name:
        model.set_adapter(args.model_adapter_name)
    if args.use_vllm and is_quantized(model) and args.alpha < 1:
        raise WatermarkError("use_vllm can't see the mark of a quantised model. Load the model in 16 bits.")
    base = adapter_base(model)
    if ref_model is None and (args.ref_adapter_name or placing.looks_widened(model)):
        ref_model = lora.merged(model, args.ref_adapter_name)  # KL from the bare base would wear an earlier mark away.
    elif ref_model is None:
        ref_model = base or frozen_copy(model, share_weights=False)
    if not lora.has_adapter(model) and not is_quantized(model):
        train_in_fp32(model)
    return model, lora.merged(ref_model).requires_grad_(False).eval().to(args.device), base


def adapter_base(policy: Any) -> PreTrainedModel | None:
    """The frozen model that the policy's adapter was put on, if it has one."""
    if not lora.has_adapter(policy):
        return None
    config = policy.peft_config[lora.active_adapters(policy)[0]]
    if config.is_prompt_learning:
        raise WatermarkError(f"{config.peft_type.value} learns no weights of the model, so a mark has no place in it.")
    patches.keep_four_bit_layout(policy)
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
