"""Batched sampling from a causal language model."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_watermark.generation.decoders import Decoder, fastest_decoder
from trl_watermark.generation.drawing import Choice, in_cache_sized_pieces
from trl_watermark.generation.lower_blocks import LowerStates
from trl_watermark.models import (
    last_hidden_states,
    logits_of,
    pad,
    rows_per_pass,
    rows_written_at_once,
    stop_token_ids,
    token_logprobs,
)

GPU_STEPS_BETWEEN_COUNTS = 8  # Counting the unfinished rows waits for the GPU, which then waits for the next step.

# From the tokens so far, (batch, length), and the model's log-probabilities, to the ones to draw from.
Processor = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Samples:
    """Prompts, padded on the left, and their responses, padded on the right."""

    prompt_ids: Tensor  # (batch, prompt)
    prompt_mask: Tensor  # (batch, prompt)
    response_ids: Tensor  # (batch, response)
    response_mask: Tensor  # (batch, response): true up to and including the stop token
    logprobs: Tensor  # (batch, response): of each token, in the distribution that it was drawn from
    hidden: Tensor  # (batch, response, hidden): the state that each token was drawn from
    stopped: Tensor  # (batch,): whether the response ended by itself
    lower: LowerStates | None = None

    def __len__(self) -> int:
        return len(self.prompt_ids)

    def __getitem__(self, rows: Tensor | slice) -> "Samples":
        return replace(self, **{name: value[rows] for name, value in vars(self).items() if value is not None})

    @classmethod
    def concatenate(cls, parts: Sequence["Samples"]) -> "Samples":
        columns = {}
        for name in vars(parts[0]).keys() - {"lower"}:
            rows = [row for part in parts for row in getattr(part, name)]
            side = "left" if name.startswith("prompt") else "right"
            columns[name] = torch.stack(rows) if name == "stopped" else pad_sequence(rows, True, padding_side=side)
        lower = [part.lower for part in parts if part.lower is not None]
        return cls(**columns, lower=LowerStates.concatenate(lower) if len(lower) == len(parts) else None)

    @classmethod
    @torch.no_grad()
    def replay(
        cls,
        model: PreTrainedModel,
        prompts: Sequence[Sequence[int]],
        responses: Sequence[Sequence[int]],
        stop_ids: Sequence[int] = (),
        temperature: float = 1.0,
    ) -> "Samples":
        """Responses that were written elsewhere, as if `model` had drawn them."""
        ids, mask = pad(responses, model.device)
        stopped = torch.tensor([response[-1] in stop_ids for response in responses], device=model.device)
        logprobs = torch.zeros(ids.shape, device=model.device)
        unread = cls(*pad(prompts, model.device, "left"), ids, mask, logprobs, logprobs, stopped)
        hidden = unread.read_by(model)
        logprobs[mask] = token_logprobs(model, hidden[mask], ids[mask], temperature)
        return replace(unread, hidden=hidden)

    def rows_per_pass(self, at_most: int) -> int:
        return rows_per_pass(self.prompt_ids.shape[1] + self.response_ids.shape[1], self.prompt_ids.device, at_most)

    def responses(self) -> list[list[int]]:
        """Each response's tokens, with its stop token."""
        return [ids[mask].tolist() for ids, mask in zip(self.response_ids, self.response_mask, strict=True)]

    def texts(self, tokenizer: PreTrainedTokenizerBase) -> list[str]:
        """The responses as a reader would see them: no prompt and no stop token."""
        ended = zip(self.responses(), self.stopped.tolist(), strict=True)
        return [tokenizer.decode(ids[:-1] if stopped else ids, skip_special_tokens=True) for ids, stopped in ended]

    @torch.no_grad()
    def states_in(self, model: PreTrainedModel, batch_size: int = 16) -> Tensor:
        """`read_by` for any number of samples, without gradients."""
        size = self.rows_per_pass(batch_size)
        return torch.cat([self[i : i + size].read_by(model) for i in range(0, len(self), size)])

    def read_by(self, model: PreTrainedModel) -> Tensor:
        """`model`'s counterpart of `hidden`, (batch, response, hidden)."""
        ids = torch.cat([self.prompt_ids, self.response_ids], 1)[:, :-1]
        mask = torch.cat([self.prompt_mask, self.response_mask], 1)[:, :-1]
        first = int(mask.any(0).long().argmax())
        skipping: AbstractContextManager[None] = nullcontext()
        if self.lower is not None and model in self.lower.blocks.models:
            states = torch.cat([self.lower.prompt[:, first:], self.lower.response[:, :-1]], 1)
            skipping = self.lower.blocks.skipped(model, states)
        with skipping:
            return last_hidden_states(model, ids[:, first:], mask[:, first:])[:, -self.response_ids.shape[1] :]


@torch.no_grad()
def sample(
    model: PreTrainedModel | Decoder,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    stop_ids: Sequence[int],
    temperature: float = 1.0,
    processor: Processor | None = None,
    may_stop: bool = True,
    top_p: float = 1.0,
) -> Samples:
    """Sample from the model's own distribution. Penalties and cut-offs in its generation config don't apply.

    Temperature comes first, then `top_p`, then `processor`, as with a watermark in `transformers`. Temperature 0 takes
    the likeliest token: it ignores `top_p`, and `processor` and the result get log-probabilities at temperature 1.
    """
    decoder = model if isinstance(model, Decoder) else fastest_decoder(model)
    device = decoder.model.device
    prompt_ids, prompt_mask = pad(prompts, device, side="left")
    stops = torch.tensor(stop_ids, dtype=torch.long, device=device)
    choice = Choice(temperature, top_p, banned=None if may_stop else stops)
    state = decoder.start(prompt_ids, prompt_mask, max_new_tokens)

    shape = (len(prompts), max_new_tokens)
    ids, mask = prompt_ids.new_zeros(shape), prompt_mask.new_zeros(shape)
    chosen, hidden = torch.zeros(shape, device=device), state.new_zeros(*shape, state.shape[-1])
    stopped = prompt_mask.new_zeros(len(prompts))
    lower = LowerStates.after_prompts(decoder.lower, decoder.lower_output, max_new_tokens) if decoder.lower else None
    rows = torch.arange(len(prompts), device=device)  # Those still in the decoder's batch.
    for step in range(max_new_tokens):
        logits = logits_of(decoder.model, state)
        if processor is None:
            picked = [choice.pick(choice.logprobs(piece)) for piece in in_cache_sized_pieces(logits)]
            tokens, logprobs = (torch.cat(column) for column in zip(*picked, strict=True))
        else:
            tokens, logprobs = choice.pick(
                processor(torch.cat([prompt_ids, ids[:, :step]], 1), choice.logprobs(logits))
            )
        ids[rows, step], mask[rows, step] = tokens[:, 0], ~stopped[rows]
        chosen[rows, step], hidden[rows, step] = logprobs[:, 0], state
        stopped[rows] |= torch.isin(tokens[:, 0], stops)
        steps_left = max_new_tokens - step - 1
        if steps_left and (device.type == "cpu" or step % GPU_STEPS_BETWEEN_COUNTS == 0):
            writing = (~stopped[rows]).nonzero()[:, 0]
            if not len(writing):
                break
            # A processor may keep state for each row.
            if processor is None and decoder.gains_by_dropping(len(rows) - len(writing), steps_left):
                decoder.keep(writing)
                rows, tokens = rows[writing], tokens[writing]
        if steps_left:
            state = decoder.step(tokens)
            if lower is not None:
                lower.response[rows, step] = decoder.lower_output[:, 0]
    decoder.finish()
    longest = int(mask.sum(1).max())
    ids, mask, chosen, hidden = (part[:, :longest] for part in (ids, mask, chosen, hidden))
    lower = None if lower is None else replace(lower, response=lower.response[:, :longest])
    return Samples(prompt_ids, prompt_mask, ids, mask, chosen, hidden, stopped, lower)


def sample_in_batches(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    new_processor: Callable[[], Processor] | None = None,
    may_stop: bool = True,
    temperature: float = 1.0,
    top_p: float = 1.0,
) -> Iterator[Samples]:
    """Sample in batches of like size, each with a processor of its own."""
    if not prompts:
        return
    stop_ids = stop_token_ids(model, tokenizer)
    most = rows_written_at_once(model, max(map(len, prompts)) + max_new_tokens)
    batch_size = math.ceil(len(prompts) / math.ceil(len(prompts) / most))
    for start in range(0, len(prompts), batch_size):
        processor = new_processor() if new_processor else None
        batch = prompts[start : start + batch_size]
        yield sample(model, batch, max_new_tokens, stop_ids, temperature, processor, may_stop, top_p)


def sample_texts(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    temperature: float = 1.0,
    top_p: float = 1.0,
) -> list[str]:
    batches = sample_in_batches(model, tokenizer, prompts, max_new_tokens, temperature=temperature, top_p=top_p)
    return [text for samples in batches for text in samples.texts(tokenizer)]
