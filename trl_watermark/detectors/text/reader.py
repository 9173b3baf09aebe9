"""From a text, and what it answered, to the tokens that a backbone reads. Stored detectors' verdicts depend on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from trl_watermark.detectors.text.cleaning import Cleaner
from trl_watermark.detectors.text.tokens import Runs, fresh_tokens
from trl_watermark.errors import WatermarkError, first_line

type Asked = str | Sequence[Mapping[str, Any]] | None  # What a model was asked: text, a conversation, or unknown.


@dataclass(frozen=True)
class Reading:
    """`ids[:start]` is context, and the rest is the text."""

    cleaned: str
    ids: list[int]
    start: int
    scored: list[bool]
    is_prompted: bool


@dataclass(frozen=True)
class Reader:
    """Equal readers give equal readings, so detectors that have them can share a backbone's pass."""

    tokenizer: PreTrainedTokenizerBase
    cleaner: Cleaner
    opening: tuple[int, ...] = ()  # What a text follows when its prompt is unknown: a chat model's empty turn.
    prompt_room: int = 0  # The most tokens of a prompt that are read, from its end. With none, prompts are ignored.

    def read(
        self, texts: Sequence[str], prompts: Sequence[Asked] | None = None, seen: Runs | None = None
    ) -> list[Reading]:
        """A prompt is never scored, and nor is what the text copies from it. `seen` is as in `fresh_tokens`."""
        prompts = prompts if prompts is not None and self.prompt_room else [None] * len(texts)
        return [self._read(text, prompt, seen) for text, prompt in zip(texts, prompts, strict=True)]

    def character_spans(self, text: str, reading: Reading, spans: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        """Where spans of scored tokens lie in `text` as it was given."""
        offsets = self._encode(reading.cleaned, reading.start, return_offsets_mapping=True).offset_mapping
        scored = [span for span, is_scored in zip(offsets, reading.scored[reading.start :], strict=True) if is_scored]
        starts = [scored[start][0] if start else 0 for start, _ in spans]
        ends = [scored[end - 1][1] if end < len(scored) else len(reading.cleaned) for _, end in spans]
        return self.cleaner.spans_in_original(text, reading.cleaned, list(zip(starts, ends, strict=True)))

    def _read(self, text: str, prompt: Asked, seen: Runs | None) -> Reading:
        cleaned, context = self.cleaner.clean(text, self.tokenizer), list(self.opening)
        if prompt and self.opening:
            context = turn_ids(
                [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt, self.tokenizer
            )
        elif prompt:
            plain = prompt if isinstance(prompt, str) else "\n\n".join(str(m.get("content") or "") for m in prompt)
            context = self.tokenizer(_encodable(plain.rstrip(" ")), verbose=False).input_ids
            cleaned = cleaned if plain.endswith("\n") or not cleaned[:1].isalnum() else f" {cleaned}"
        context = context[-self.prompt_room :]
        ids = context + self._encode(cleaned, len(context)).input_ids
        scored = [False] * len(context) + fresh_tokens(ids, seen)[len(context) :]
        return Reading(cleaned, ids, len(context), scored, bool(prompt))

    def _encode(self, cleaned: str, start: int, **options: Any) -> Any:
        """A literal `<|endoftext|>` is read as ordinary characters."""
        return self.tokenizer(
            cleaned, add_special_tokens=not start, split_special_tokens=True, verbose=False, **options
        )


def empty_turn(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What a chat model has read when it answers nothing in particular. Empty for a model without a chat template."""
    return turn_ids([{"role": "user", "content": ""}], tokenizer) if getattr(tokenizer, "chat_template", None) else []


def turn_ids(messages: Sequence[Mapping[str, Any]], tokenizer: PreTrainedTokenizerBase) -> list[int]:
    try:
        text = tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False)
    except (TemplateError, TypeError) as error:
        raise WatermarkError(f"The model's chat template refuses a prompt: {first_line(error)}") from None
    return tokenizer(_encodable(text), add_special_tokens=False, verbose=False).input_ids


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
