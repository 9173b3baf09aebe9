"""Putting texts into batches that suit a model and its device."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

CPU_TOKENS_PER_THREAD = 448
CACHE_BYTES, FEWEST_WRITTEN, MOST_WRITTEN = 2.4e9, 16, 256


def context_length(model: PreTrainedModel | PreTrainedConfig) -> int:
    return getattr(getattr(model, "config", model).get_text_config(), "max_position_embeddings", None) or 2**31


def stop_token_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    configured = model.generation_config.eos_token_id
    candidates = [tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
    return sorted({token for token in candidates if token is not None})


def pad(sequences: Sequence[Sequence[int]], device: torch.device, side: str = "right") -> tuple[Tensor, Tensor]:
    """Token ids and their mask, both (batch, length). The mask comes from lengths, so padding may be any token."""
    rows = [torch.tensor(sequence, dtype=torch.long) for sequence in sequences]
    ids = pad_sequence(rows, batch_first=True, padding_side=side)
    mask = pad_sequence([torch.ones_like(row, dtype=torch.bool) for row in rows], batch_first=True, padding_side=side)
    return ids.to(device), mask.to(device)


def positions(mask: Tensor) -> Tensor:
    return (mask.long().cumsum(-1) - 1).clamp(min=0)


def rows_per_pass(length: int, device: torch.device, at_most: int) -> int:
    """How many texts of `length` tokens to read at once. A CPU is fastest on as few as stay in its cache."""
    if device.type == "cpu":
        at_most = min(at_most, CPU_TOKENS_PER_THREAD * torch.get_num_threads() // length)
    return max(1, at_most)


def rows_written_at_once(model: PreTrainedModel, length: int) -> int:
    """Each step of writing reads all the weights, so the more texts share it the better, as far as their cache fits."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or 1
    width = config.hidden_size * (getattr(config, "num_key_value_heads", None) or heads) / heads
    bytes_a_text = 2 * config.num_hidden_layers * width * model.dtype.itemsize * length
    return min(max(int(CACHE_BYTES / bytes_a_text), FEWEST_WRITTEN), MOST_WRITTEN)


def vocabulary_chunks(count: int, device: torch.device) -> list[slice]:
    """Split `count` positions so that their logits stay in a CPU's cache, or fill a GPU."""
    size = 64 if device.type == "cpu" else 1024
    return [slice(start, start + size) for start in range(0, count, size)]
