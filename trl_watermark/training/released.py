"""Checkpoints of version 2. Their weights hold a mark of one layer: in the last ranks of any adapter."""

from typing import Any

import numpy as np
import torch
from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from trl_watermark.marking.weights import MarkWeights
from trl_watermark.models import last_hidden_states
from trl_watermark.models.low_rank import LowRank
from trl_watermark.training import lora, placing

SHARES = {0: 0.82, 0.25: 0.725, 0.5: 0.7, 0.75: 0.426, 1: 0}  # Of `kl_budget` that the mark had, by α.


def migrated(state: dict[str, Any], reference: PreTrainedModel, is_lifted: bool) -> dict[str, Any]:
    """The private half as version 3. Unless `lift` will take the mark out of the weights, it is left to stay there."""
    mark = dict(state.pop("watermark"))
    budget, update = mark.pop("budget"), mark.pop("edit")
    weights = update and MarkWeights({_marked_layer(reference): LowRank(**update)}).state_dict()
    share = float(np.interp(budget["alpha"], list(SHARES), list(SHARES.values()))) if budget["tilt"] > 0 else 0.0
    strength = {"tilt": budget["tilt"], "sharpening": 1.0}
    return state | {
        "commitment": mark.pop("commitment"),
        "alpha": budget["alpha"],
        "mark": mark | {"strength": strength, "weights": weights if is_lifted else None, "keeps_weights": True},
        "released_weights": weights,
        "holds_mark": True,
        "kl_coef": budget["fixed_beta"],
        "kl_budget": budget["total"],
        "budget": {"beta": budget["beta"], "resting_beta": budget["resting_beta"], "spent": share * budget["total"]},
    }


def make_room(policy: Any, weights: MarkWeights) -> None:
    """Give an adapter the shapes that the checkpoint's weights and optimiser state have."""
    if isinstance(policy, PeftModel):
        placing.widen(policy, weights.updates, [])


@torch.no_grad()
def lift(policy: Any, weights: MarkWeights) -> None:
    """Take the mark out of the weights that were just loaded. Ranks that are zero on both sides get no gradient."""
    ((name, update),) = weights.updates.items()
    if isinstance(policy, PeftModel):
        layer, rank = lora.unwrapped(policy).get_submodule(name), len(update.reader)
        layer.lora_A[policy.active_adapter].weight[-rank:] = 0
        layer.lora_B[policy.active_adapter].weight[:, -rank:] = 0
    else:
        MarkWeights({name: LowRank(update.reader, -update.writer)}).write_into(policy)


@torch.no_grad()
def _marked_layer(model: PreTrainedModel) -> str:
    """The name of the last linear layer that adds to every position's hidden state."""
    ids = torch.arange(7, device=model.device)[None]
    calls: list[tuple[str, int]] = []
    hooks = [
        layer.register_forward_hook(lambda _, __, output, name=name: calls.append((name, output.numel())))
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and "expert" not in name
    ]
    size = last_hidden_states(model, ids, torch.ones_like(ids)).numel()
    for hook in hooks:
        hook.remove()
    return next(name for name, output_size in reversed(calls) if output_size == size)
