"""A model's last hidden states for many sequences of tokens, with little work spent on padding or done twice."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer, PreTrainedModel

from trl_watermark.models.batches import pad, rows_per_pass
from trl_watermark.models.head import decoder_of, last_hidden_states

MOST_TOKENS_A_PASS = 16_384
LEAST_OPENING = 8  # A shorter one doesn't repay a pass of its own.

type Sequences = Sequence[Sequence[int]]


class Opening:
    """The tokens that some sequences all begin with, such as a chat template's system turn, read once."""

    def __init__(self, model: PreTrainedModel, ids: Tensor) -> None:
        """`ids` is (1, length). Every layer must keep plain keys and values for all its tokens."""
        self.model, self.length, self.cache = model, ids.shape[1], DynamicCache()
        self.hidden = (
            decoder_of(model)(ids, cache=self.cache, use_cache=True).last_hidden_state if self.length else None
        )

    def continued(self, ids: Tensor) -> tuple[Tensor, DynamicCache]:
        """The states of `ids`, which follow the opening and are padded on the right, and the cache after them."""
        cache = DynamicCache()
        for index, layer in enumerate(self.cache.layers):
            cache.update(*(part.expand(len(ids), -1, -1, -1) for part in (layer.keys, layer.values)), index)
        return decoder_of(self.model)(ids, cache=cache, use_cache=True).last_hidden_state, cache


def states_of(model: PreTrainedModel, sequences: Sequences) -> Iterator[tuple[int, Tensor]]:
    """Each sequence's index and states, (length, hidden). The longest come first, to show a lack of memory."""
    order = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
    opening, done = _opening(model, sequences), 0
    while done < len(order):
        length = len(sequences[order[done]])
        batch = order[done : done + rows_per_pass(length, model.device, MOST_TOKENS_A_PASS // length)]
        ids, mask = pad([sequences[index] for index in batch], model.device)
        if opening is None or opening.hidden is None:
            # The padding comes last, where no token of a causal model sees it, and a full mask is faster.
            hidden = last_hidden_states(model, ids, torch.ones_like(mask))
        else:
            rest, _ = opening.continued(ids[:, opening.length :])
            hidden = torch.cat([opening.hidden.expand(len(ids), -1, -1), rest], 1)
        yield from ((index, row[: len(sequences[index])]) for index, row in zip(batch, hidden, strict=True))
        done += len(batch)


def shared_states_of(model: PreTrainedModel, sequences: Sequences) -> Iterator[tuple[int, Tensor]]:
    """`states_of` in any order, where a sequence that another begins with takes its states from that one."""
    groups: list[list[int]] = []  # Each starts with its longest.
    for index in sorted(range(len(sequences)), key=lambda index: tuple(sequences[index]), reverse=True):
        own = tuple(sequences[index])
        if groups and tuple(sequences[groups[-1][0]][: len(own)]) == own:
            groups[-1].append(index)
        else:
            groups.append([index])
    for group, hidden in states_of(model, [sequences[group[0]] for group in groups]):
        yield from ((index, hidden[: len(sequences[index])]) for index in groups[group])


def _opening(model: PreTrainedModel, sequences: Sequences) -> Opening | None:
    """Only on a CPU: a GPU reads the opening again for less than it costs to keep a cache."""
    if len(sequences) < 2 or model.device.type != "cpu":
        return None
    shared = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False))]
    if len(shared) <= LEAST_OPENING:
        return None
    if {type(layer) for layer in DynamicCache(config=model.config).layers} != {DynamicLayer}:
        return None
    return Opening(model, torch.tensor([shared[:-1]]))  # Every sequence keeps a token of its own.
