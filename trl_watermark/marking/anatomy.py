"""Where a model can hold a mark, found by running it, so that no architecture is named."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.func import functional_call
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from trl_watermark.errors import WatermarkError
from trl_watermark.models import last_hidden_states, require_supported_head

SHARE_OF_BLOCKS, FEWEST_BLOCKS, MOST_BLOCKS = 0.2, 4, 8
PROBE_TOKENS = 7
LEAST_DIRECTNESS = 0.2
_IN_BLOCK = re.compile(r"(?P<block>.*?\.\d+)\.(?P<kind>(?:(?!\.\d+\.).)+)")  # A second number would be an expert's.

Hook = Callable[[str, Tensor, Tensor], Tensor | None]  # From a layer's name, input and output to its new output.


@dataclass(frozen=True)
class Anatomy:
    """The linear layers of some blocks, in the order in which they run."""

    layers: list[str]
    writers: list[str]  # Those whose output is added to the state that ends as the last hidden one.

    @classmethod
    def of(cls, model: PreTrainedModel, blocks: Sequence[str] | None = None) -> Self:
        """By default, of the upper blocks."""
        by_block = layers_by_block(model)
        layers = [name for block in blocks or upper_blocks([*by_block]) for name in by_block[block]]
        ids, held = _probe_ids(model), [name for names in by_block.values() for name in names]
        _, responses = direct_responses(model, held, lambda: last_hidden_states(model, ids, torch.ones_like(ids)))
        writers = [name for name, seen in responses.items() if name in layers and _directness(seen) > LEAST_DIRECTNESS]
        if not writers:
            raise WatermarkError(
                f"{type(model).__name__} can't be marked: none of its linear layers adds to its last hidden state."
            )
        return cls(layers, writers)

    def group(self, name: str, by: str) -> set[str]:
        """The layers of the same "block" or "kind" as `name`."""
        return {other for other in self.layers if _place(other)[by] == _place(name)[by]}


@dataclass(frozen=True)
class FinalNorm:
    """The module that gives the last hidden state, and what its output is in proportion to, by parameter."""

    name: str
    gains: dict[str, Tensor]

    @classmethod
    @torch.no_grad()
    def of(cls, model: PreTrainedModel) -> Self | None:
        """None if there is no such module, or it has no gain."""
        calls: list[tuple[str, Tensor, Tensor]] = []
        norms = [name for name, module in model.named_modules() if _has_only_vectors(module)]
        ids = _probe_ids(model)
        with hooked(model, norms, lambda *call: calls.append(call)):
            hidden = last_hidden_states(model, ids, torch.ones_like(ids))
        if not calls or not torch.equal(calls[-1][2].flatten().to(hidden), hidden.flatten()):
            return None
        name, inputs, output = calls[-1]
        norm = model.get_submodule(name)
        for offset in (0, 1):  # Some families store the gain less one.
            gains = {part: value.float() + offset * (part == "weight") for part, value in norm.named_parameters()}
            doubled = {part: (value + gains[part]).to(value) for part, value in norm.named_parameters()}
            if (functional_call(norm, doubled, inputs) - 2 * output).norm() < 0.05 * output.norm():
                return cls(name, {part: gain.cpu() for part, gain in gains.items()})
        return None


def require_markable(model: PreTrainedModel) -> None:
    require_supported_head(model)
    Anatomy.of(model)


@contextmanager
def hooked(model: nn.Module, names: Iterable[str], hook: Hook) -> Iterator[None]:
    def call(name: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor | None:
        return hook(name, inputs[0], output) if inputs and isinstance(output, Tensor) else None

    with ExitStack() as hooks:
        for name in names:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(call, name)))
        yield


def direct_responses(
    model: PreTrainedModel, layers: list[str], run: Callable[[], Tensor]
) -> tuple[Tensor, dict[str, Tensor]]:
    """`run`'s last hidden states, and how they follow each layer's output while the other layers' outputs are held.

    A response is Hutchinson's estimate of the Jacobian's diagonal, (positions, hidden).
    """
    outputs: dict[str, Tensor] = {}

    def cut(name: str, _: Tensor, output: Tensor) -> Tensor:
        outputs[name] = output.detach().requires_grad_()
        return outputs[name].clone()

    with hooked(model, layers, cut), torch.enable_grad():
        hidden = run()
        own_draws = torch.Generator().manual_seed(hidden.numel())  # A script's training must draw what it would have.
        signs = torch.randint(2, hidden.shape, generator=own_draws).to(hidden) * 2 - 1
        gradients = torch.autograd.grad(hidden, list(outputs.values()), signs, allow_unused=True) if outputs else ()
    return hidden.detach(), {
        name: (gradient.to(signs.device).reshape(signs.shape) * signs).flatten(0, 1).float()
        for name, gradient in zip(outputs, gradients, strict=True)
        if gradient is not None and gradient.numel() == signs.numel()
    }


@torch.no_grad()
def layers_by_block(model: PreTrainedModel) -> dict[str, list[str]]:
    """Only linear layers that run once, on every position."""
    linear = [
        n for n, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D) and _IN_BLOCK.fullmatch(n)
    ]
    calls: list[tuple[str, int]] = []
    ids = _probe_ids(model)
    with hooked(model, linear, lambda name, inputs, _: calls.append((name, inputs.shape[:-1].numel()))):
        last_hidden_states(model, ids, torch.ones_like(ids))
    counts = Counter(name for name, _ in calls)
    blocks: dict[str, list[str]] = {}
    for name, positions in calls:
        if counts[name] == 1 and positions == PROBE_TOKENS:
            blocks.setdefault(_place(name)["block"], []).append(name)
    return blocks


def upper_blocks(blocks: Sequence[str]) -> Sequence[str]:
    return blocks[-min(max(round(SHARE_OF_BLOCKS * len(blocks)), FEWEST_BLOCKS), MOST_BLOCKS) :]


def _place(name: str) -> Any:
    return _IN_BLOCK.fullmatch(name)


def _probe_ids(model: PreTrainedModel) -> Tensor:
    return torch.arange(3, 3 + PROBE_TOKENS, device=model.device)[None]


def _directness(response: Tensor) -> float:
    """Near 1 where every position agrees on each coordinate's sign, and near 0 for an estimate that is all noise."""
    signs = response.sign()
    return ((signs.sum(0).square() - len(signs)).mean() / (len(signs) * (len(signs) - 1))).item()


def _has_only_vectors(module: nn.Module) -> bool:
    return {weight.ndim for weight in module.parameters()} == {1} and not any(module.children())
