"""Edits to a model's weights, as people make them to open models."""

import copy
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad as pad_tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from trl_watermark.attacks.parts import counterparts
from trl_watermark.attacks.strength import parse_strength
from trl_watermark.models import pad
from trl_watermark.models.layers import linear_layers

GROUP_SIZE = 32  # Weights that share a scale, as in llama.cpp's simplest formats.
FINETUNE_BATCH, FINETUNE_TOKENS, FINETUNE_RANK, FINETUNE_RATE = 2, 64, 8, 2e-4

# Each kind's range of strengths, and its name in a report.
KINDS = {
    "quantize": (2, 16, "weights quantised to {:.0f} bits"),
    "prune": (0, 1, "smallest {:.0%} of weights pruned"),
    "noise": (0, 1, "weights given noise of {:.0%} of their spread"),
    "merge": (0, 1, "merged with {:.0%} of the starting model"),
    "finetune": (1, 10**6, "fine-tuned with LoRA for {:.0f} steps"),
}


@dataclass(frozen=True)
class WeightAttack:
    """Written `kind:strength`, as in "quantize:4"."""

    kind: str
    strength: float

    @classmethod
    def parse(cls, name: str) -> Self:
        kind, _, strength = name.partition(":")
        lowest, highest, _ = KINDS[kind]
        return cls(kind, parse_strength(name, strength, lowest, highest))

    @property
    def label(self) -> str:
        return KINDS[self.kind][2].format(self.strength)

    def apply(
        self, model: PreTrainedModel, starting_model: PreTrainedModel, documents: Sequence[Sequence[int]]
    ) -> PreTrainedModel:
        """An edited copy of `model`. `documents` are the tokens to fine-tune on."""
        model = copy.deepcopy(model)
        if self.kind == "finetune":
            return _finetuned(model, documents, int(self.strength))
        with torch.no_grad():
            if self.kind == "merge":
                starting = counterparts(model, starting_model)
                for name, weight in model.named_parameters():
                    weight.lerp_(starting[name].to(weight), self.strength)
            else:
                edit = {"quantize": quantized, "prune": pruned, "noise": noisy}[self.kind]
                for weight in _matrices(model):
                    weight.copy_(edit(weight.float(), self.strength))
        return model


def quantized(weight: Tensor, bits: float) -> Tensor:
    """Round each group of a row's weights to the nearest of 2^bits levels between its extremes."""
    groups = pad_tensor(weight, (0, -weight.shape[1] % GROUP_SIZE)).reshape(len(weight), -1, GROUP_SIZE)
    low, high = groups.aminmax(dim=-1, keepdim=True)
    step = ((high - low) / (2 ** int(bits) - 1)).clamp(min=1e-12)
    return (low + ((groups - low) / step).round() * step).flatten(1)[:, : weight.shape[1]]


def pruned(weight: Tensor, share: float) -> Tensor:
    smallest = weight.abs().argsort(1)[:, : round(share * weight.shape[1])]
    return weight.scatter(1, smallest, 0.0)


def noisy(weight: Tensor, share: float) -> Tensor:
    return weight + share * weight.std() * torch.randn_like(weight)


def _matrices(model: PreTrainedModel) -> Iterator[Tensor]:
    """The linear layers' weights as (outputs, inputs). Like most tools, this spares the embeddings."""
    for layer in linear_layers(model).values():
        yield layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def _finetuned(model: PreTrainedModel, documents: Sequence[Sequence[int]], steps: int) -> PreTrainedModel:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=FINETUNE_RANK, lora_alpha=2 * FINETUNE_RANK, target_modules="all-linear")
    adapted = get_peft_model(model, config)
    optimizer = torch.optim.AdamW([weight for weight in adapted.parameters() if weight.requires_grad], FINETUNE_RATE)
    rng = random.Random(0)
    for _ in range(steps):
        chosen = rng.choices(documents, k=FINETUNE_BATCH)
        starts = [rng.randint(0, max(0, len(ids) - FINETUNE_TOKENS)) for ids in chosen]
        ids, mask = pad([ids[s : s + FINETUNE_TOKENS] for ids, s in zip(chosen, starts, strict=True)], model.device)
        adapted(
            input_ids=ids, attention_mask=mask, labels=ids.masked_fill(~mask, -100), use_cache=False
        ).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return adapted.merge_and_unload()
