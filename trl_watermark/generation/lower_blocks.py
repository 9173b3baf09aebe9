"""Computing once the lower blocks that don't change: under LoRA on the upper ones, or while a mark is fitted."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from trl_watermark.models import decoder_of, last_hidden_states


@dataclass(frozen=True)
class LowerBlocks:
    """The first `count` blocks, which give the same states in all of `models`, and are not trained."""

    path: str  # Of a model's list of blocks.
    count: int
    models: tuple[PreTrainedModel, ...]

    @classmethod
    def shared_by(cls, policy: PreTrainedModel, reference: PreTrainedModel) -> Self | None:
        """Those that `policy` doesn't train, and that give the same states in `reference`."""
        path = _path_of_blocks(policy)
        if path is None or type(policy) is not type(reference) or policy.device != reference.device:
            return None
        blocks = policy.get_submodule(path)
        if _num_trained(policy) > _num_trained(blocks):
            return None
        frozen = len(list(takewhile(lambda block: not _num_trained(block), blocks)))
        return cls._by_trial(path, frozen, (policy, reference))

    @classmethod
    def below(cls, model: PreTrainedModel, layer: str) -> Self | None:
        """Those that run before the block that holds `layer`."""
        path = _path_of_blocks(model)
        if path is None or not layer.startswith(f"{path}."):
            return None
        return cls._by_trial(path, int(layer.removeprefix(f"{path}.").split(".")[0]), (model,))

    @classmethod
    @torch.no_grad()
    def _by_trial(cls, path: str, at_most: int, models: tuple[PreTrainedModel, ...]) -> Self | None:
        """Any architecture, adapter or hook which would spoil the saving rules it out."""
        at_most = len(
            list(takewhile(lambda block: "forward" not in vars(block), models[0].get_submodule(path)[:at_most]))
        )
        if not at_most:
            return None
        ids = torch.arange(1, 9, device=models[0].device)[None]
        mask = torch.ones_like(ids, dtype=torch.bool)
        outputs: list[list[Any]] = [[] for _ in models]
        wholes = []
        for model, seen in zip(models, outputs, strict=True):
            with ExitStack() as hooks:
                for block in model.get_submodule(path)[:at_most]:
                    hooks.enter_context(block.register_forward_hook(lambda *call, seen=seen: seen.append(call[2])))
                wholes.append(last_hidden_states(model, ids, mask))
        count = len(list(takewhile(_are_equal, zip(*outputs, strict=False))))
        if not count or len(outputs[0]) != at_most:
            return None
        lower = cls(path, count, models)
        for model, whole in zip(models, wholes, strict=True):
            try:
                with lower.skipped(model, outputs[0][count - 1]):
                    if not torch.equal(last_hidden_states(model, ids, mask), whole):
                        return None
            except LookupError:  # An upper block reads the keys and values that a lower one left for it.
                return None
        return lower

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


def _path_of_blocks(model: PreTrainedModel) -> str | None:
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    decoder = set(decoder_of(model).modules())  # An image encoder may be as deep.
    lists = (name for name, part in model.named_modules() if isinstance(part, nn.ModuleList) and part in decoder)
    return next((name for name in lists if len(model.get_submodule(name)) == depth), None)


def _num_trained(module: nn.Module) -> int:
    return sum(weight.requires_grad for weight in module.parameters())


def _are_equal(outputs: Sequence[Any]) -> bool:
    """Older architectures' blocks return tuples, and are left alone."""
    return all(isinstance(output, Tensor) and torch.equal(outputs[0], output) for output in outputs)
