"""Computing once the lower blocks that a policy shares with its starting model, as under LoRA on the upper ones."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from trl_watermark.models import last_hidden_states


@dataclass(frozen=True)
class LowerBlocks:
    """The first `count` blocks, which give the same states in all of `models`, and are not trained."""

    path: str  # Of a model's list of blocks.
    count: int
    models: tuple[PreTrainedModel, ...]

    @classmethod
    @torch.no_grad()
    def shared_by(cls, policy: PreTrainedModel, reference: PreTrainedModel) -> Self | None:
        """Found by trial, so that any architecture, adapter or hook which would spoil the saving rules it out."""
        depth = getattr(policy.config.get_text_config(), "num_hidden_layers", None)
        lists = [
            name for name, part in policy.named_modules() if isinstance(part, nn.ModuleList) and len(part) == depth
        ]
        if not lists or type(policy) is not type(reference) or policy.device != reference.device:
            return None
        path, blocks = lists[0], policy.get_submodule(lists[0])
        if _num_trained(policy) > _num_trained(blocks):
            return None
        frozen = len(list(takewhile(lambda block: not _num_trained(block) and "forward" not in vars(block), blocks)))
        if not frozen:
            return None

        ids = torch.arange(1, 9, device=policy.device)[None]
        mask = torch.ones_like(ids, dtype=torch.bool)
        outputs: list[list[Any]] = [[], []]
        wholes = []
        for model, seen in zip((policy, reference), outputs, strict=True):
            with ExitStack() as hooks:
                for block in model.get_submodule(path)[:frozen]:
                    hooks.enter_context(block.register_forward_hook(lambda *call, seen=seen: seen.append(call[2])))
                wholes.append(last_hidden_states(model, ids, mask))
        count = len(list(takewhile(lambda pair: _are_equal(*pair), zip(*outputs, strict=False))))
        if not count or len(outputs[0]) != frozen:
            return None
        shared = cls(path, count, (policy, reference))
        for model, whole in zip(shared.models, wholes, strict=True):
            with shared.skipped(model, outputs[0][count - 1]):
                if not torch.equal(last_hidden_states(model, ids, mask), whole):
                    return None
        return shared

    def last_in(self, model: PreTrainedModel) -> nn.Module:
        return model.get_submodule(self.path)[self.count - 1]

    @contextmanager
    def skipped(self, model: PreTrainedModel, states: Tensor) -> Iterator[None]:
        """Inside, `model` takes `states` as these blocks' output."""
        blocks = model.get_submodule(self.path)[: self.count]
        for block in blocks:
            block.forward = lambda *_, **__: states
        try:
            yield
        finally:
            for block in blocks:
                del block.forward


@dataclass(frozen=True)
class LowerStates:
    """What `blocks` gave for each token of some samples, padded as their tokens are."""

    blocks: LowerBlocks
    prompt: Tensor  # (batch, prompt, hidden)
    response: Tensor  # (batch, response, hidden). A response's last token is never read, and has no state.

    def __getitem__(self, rows: Tensor | slice) -> "LowerStates":
        return replace(self, prompt=self.prompt[rows], response=self.response[rows])

    @classmethod
    def after_prompts(cls, blocks: LowerBlocks, prompt: Tensor, max_new_tokens: int) -> Self:
        return cls(blocks, prompt, prompt.new_zeros(len(prompt), max_new_tokens, *prompt.shape[2:]))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        prompt = pad_sequence([row for part in parts for row in part.prompt], True, padding_side="left")
        return cls(parts[0].blocks, prompt, pad_sequence([row for part in parts for row in part.response], True))


def _num_trained(module: nn.Module) -> int:
    return sum(weight.requires_grad for weight in module.parameters())


def _are_equal(first: Any, second: Any) -> bool:
    """Older architectures' blocks return tuples, and are left alone."""
    return isinstance(first, Tensor) and torch.equal(first, second)
