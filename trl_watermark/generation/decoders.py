"""Two ways to hold a model's attention cache while it writes: one that grows, and a fixed one that a GPU replays."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import Cache, DynamicCache, DynamicLayer, PreTrainedModel, StaticLayer
from transformers.cache_utils import DynamicSlidingWindowLayer

from trl_watermark.generation.lower_blocks import LowerBlocks
from trl_watermark.generation.prompt_reading import read_prompts
from trl_watermark.generation.replay import Replay
from trl_watermark.models import decoder_of, is_quantized, last_hidden_states, mean_kl, positions

logger = logging.getLogger(__name__)

CACHE_GROWTH = 32  # Tokens.
# Nats a token between a fast way of writing and the model's own pass. Rounding in bf16 stays well below it.
MOST_DRIFT = 0.01
RECORDING_COST_BYTES = 100e9  # What a GPU could read of a cache in the time that recording a step takes.

_passed_trial: WeakKeyDictionary[PreTrainedModel, bool] = WeakKeyDictionary()


class Decoder:
    """Feeds a batch to a model a token at a time. Finished rows can leave the batch."""

    cache: Cache
    lower_output: Tensor  # What `lower` gave for the tokens last read, (batch, tokens, hidden).

    def __init__(self, model: PreTrainedModel, lower: LowerBlocks | None = None) -> None:
        self.model = model
        self.lower = lower

    def start(self, ids: Tensor, mask: Tensor, max_new_tokens: int) -> Tensor:
        """Read left-padded prompts, and return the state that predicts each one's next token, (batch, hidden)."""
        self.cache = DynamicCache(config=self.model.config)
        self.cache.layers = [_RoomyLayer() if type(layer) is DynamicLayer else layer for layer in self.cache.layers]
        self.mask = mask
        # A GPU reads padding for less than it costs to start several passes.
        if ids.is_cpu and self.lower is None and all(type(layer) is _RoomyLayer for layer in self.cache.layers):
            return read_prompts(self.model, ids, mask, self.cache)
        return self._read(ids, mask, positions(mask))

    def step(self, ids: Tensor) -> Tensor:
        """Read one more token a row, (batch, 1)."""
        self.mask = pad(self.mask, (0, 1), value=True)
        return self._read(ids, self.mask, self.mask.sum(1, keepdim=True) - 1)

    def gains_by_dropping(self, num_finished: int, steps_left: int) -> bool:
        """Dropping rows copies the cache, so it waits for several."""
        return num_finished >= 0.15 * len(self.mask)

    def keep(self, rows: Tensor) -> None:
        self.cache.reorder_cache(rows)
        self.mask = self.mask[rows]

    def finish(self) -> None:
        """Give back the batch's memory."""
        del self.cache

    def _read(self, ids: Tensor, mask: Tensor, position_ids: Tensor) -> Tensor:
        inputs = {"attention_mask": mask, "position_ids": position_ids, "cache": self.cache, "use_cache": True}
        with self.lower.last_in(self.model).register_forward_hook(self._remember) if self.lower else nullcontext():
            return decoder_of(self.model)(ids, **inputs).last_hidden_state[:, -1]

    def _remember(self, block: torch.nn.Module, inputs: Any, output: Tensor) -> None:
        self.lower_output = output  # A replayed step runs no hook, but writes to this same tensor.


class StaticDecoder(Decoder):
    """Keeps a step's shapes and addresses fixed, so that a GPU records it once for a batch and then replays it.

    Recording takes about as long as two plain steps. Nothing is compiled, so a new length costs nothing more.
    """

    @staticmethod
    def suits(model: PreTrainedModel) -> bool:
        """Recurrent and other special layers keep state in Python, which a replay doesn't run."""
        is_whole = len({weight.device for weight in model.parameters()}) == 1 and not is_quantized(model)
        kinds = {type(layer) for layer in DynamicCache(config=model.config).layers}
        return is_whole and kinds <= {DynamicLayer, DynamicSlidingWindowLayer}

    def start(self, ids: Tensor, mask: Tensor, max_new_tokens: int) -> Tensor:
        # Rounded up, because attention kernels are planned once for each length that they meet.
        length = -(-(ids.shape[1] + max_new_tokens) // CACHE_GROWTH) * CACHE_GROWTH
        # A sliding layer's own cache counts its steps in Python. It gets a whole one, and its mask does the sliding.
        self.cache = Cache(layers=[StaticLayer(length) for _ in DynamicCache(config=self.model.config).layers])
        self.mask = pad(mask, (0, length - ids.shape[1]), value=True)  # Causality hides the unwritten part.
        self.position_ids = mask.sum(1, keepdim=True) - 1
        self._replay = Replay(self._advance)
        return self._read(ids, self.mask, positions(mask))

    def step(self, ids: Tensor) -> Tensor:
        return self._replay(ids)

    def gains_by_dropping(self, num_finished: int, steps_left: int) -> bool:
        """A smaller batch has to be recorded again, and on a GPU it saves little but the reading of its cache."""
        bytes_a_row = sum(layer.keys[0].nbytes + layer.values[0].nbytes for layer in self.cache.layers)
        repays = num_finished * bytes_a_row * steps_left > RECORDING_COST_BYTES
        return num_finished >= 0.25 * len(self.mask) and (repays or not self.mask.is_cuda)

    def keep(self, rows: Tensor) -> None:
        super().keep(rows)
        self.position_ids = self.position_ids[rows]
        self._replay = Replay(self._advance)

    def finish(self) -> None:
        del self.cache, self._replay

    def _advance(self, ids: Tensor) -> Tensor:
        return self._read(ids, self.mask, self.position_ids.add_(1))

    def _read(self, ids: Tensor, mask: Tensor, position_ids: Tensor) -> Tensor:
        with _attention_with_full_masks(self.model):
            return super()._read(ids, mask, position_ids)


def fastest_decoder(model: PreTrainedModel) -> Decoder:
    """On a GPU, replayed steps if this model has passed a short trial of them. Otherwise the plain loop."""
    if model.device.type != "cuda" or not StaticDecoder.suits(model):
        return Decoder(model)
    if model not in _passed_trial:
        drift = trial_drift(StaticDecoder(model))
        _passed_trial[model] = drift <= MOST_DRIFT
        if not _passed_trial[model]:
            logger.warning("Replayed steps are %.3f nats a token from this model's own, so they aren't used.", drift)
    return StaticDecoder(model) if _passed_trial[model] else Decoder(model)


@torch.no_grad()
def trial_drift(decoder: Decoder) -> float:
    """The KL from a few of the decoder's steps, on padded prompts, to the model's own pass over the same tokens."""
    model, prompt_length = decoder.model, 4
    ids = torch.arange(24, device=model.device).view(2, -1) * 7919 % len(model.get_input_embeddings().weight)
    mask = torch.ones_like(ids, dtype=torch.bool)
    mask[0, :2] = False
    states = [decoder.start(ids[:, :prompt_length], mask[:, :prompt_length], ids.shape[1] - prompt_length)]
    states += [decoder.step(column) for column in ids[:, prompt_length:].split(1, 1)]
    decoder.finish()
    expected = last_hidden_states(model, ids, mask)[:, prompt_length - 1 :]
    return mean_kl(model, torch.stack(states, 1).flatten(0, 1), model, expected.flatten(0, 1))


@contextmanager
def _attention_with_full_masks(model: PreTrainedModel) -> Iterator[None]:
    """Flash attention takes the newest token to be the cache's last, and so would attend to the unwritten part."""
    chosen = model.config._attn_implementation
    if chosen not in ("sdpa", "eager"):
        is_capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
        model.config._attn_implementation = "sdpa" if model._supports_sdpa and not is_capped else "eager"
    try:
        yield
    finally:
        if model.config._attn_implementation != chosen:
            model.config._attn_implementation = chosen


class _RoomyLayer(DynamicLayer):
    """Writes into spare room. `DynamicLayer` copies the whole cache for each token."""

    def __init__(self) -> None:
        super().__init__()
        self.room: list[Tensor] = []

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[-2]
        if self.room and end <= self.room[0].shape[-2]:
            self.room[0][..., start:end, :], self.room[1][..., start:end, :] = key_states, value_states
        else:
            self.room = [pad(states, (0, 0, 0, CACHE_GROWTH)) for states in super().update(key_states, value_states)]
        self.keys, self.values = (states[..., :end, :] for states in self.room)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        length = self.get_seq_length()
        self.room = [states[beam_idx.to(states.device)] for states in self.room]
        if self.room:
            self.keys, self.values = (states[..., :length, :] for states in self.room)
