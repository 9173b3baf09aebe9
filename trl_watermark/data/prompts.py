"""Training prompts in TRL's standard, conversational and tokenised forms."""

import random
from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass, field, replace
from itertools import compress, takewhile
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from trl_watermark.data.conversations import Conversation
from trl_watermark.data.corpus import Split, corpus_prompts
from trl_watermark.data.questions import built_in_questions
from trl_watermark.data.rows import Row
from trl_watermark.errors import WatermarkError, first_line

TemplateOptions = Mapping[str, Any] | None  # Further arguments of the chat template. A row's own come first.

PROMPT_COLUMNS = ("input_ids", "prompt", "messages", "text", "chosen", "conversations")
DOCUMENT_OPENING_TOKENS = 32
SPEECH_REQUEST = 'Write a speech that begins "{}".'  # A chat model's built-in prompts in older runs.


@dataclass(frozen=True)
class Prompt:
    """What the policy reads, and the same for a reward model with another tokenizer."""

    ids: list[int]
    content: str | Conversation
    columns: Mapping[str, Any] = field(default_factory=dict, compare=False)  # Its row, for reward functions.

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "\n\n".join(m["content"] for m in self.content)


def built_in_prompts(
    split: Split,
    tokenizer: PreTrainedTokenizerBase,
    count: int | None = None,
    is_chat: bool = False,
    template_options: TemplateOptions = None,
) -> list[Prompt]:
    """Questions through the template for a chat model, and openings of sentences for any other."""
    if is_chat:
        return encode_prompts(built_in_questions(split)[:count], tokenizer, 2**31, True, template_options)
    openings = corpus_prompts(split)[:count]
    return [Prompt(ids, text) for ids, text in zip(tokenizer(openings).input_ids, openings, strict=True)]


def built_in_training_prompts(
    held_out: list[Prompt], tokenizer: PreTrainedTokenizerBase, template_options: TemplateOptions = None
) -> list[Prompt]:
    """The built-in prompts that go with those that a run has held out, so that it resumes on the ones it began with."""
    if held_out[0].text == SPEECH_REQUEST.format(corpus_prompts("held_out")[0]):
        return encode_prompts(map(SPEECH_REQUEST.format, corpus_prompts("train")), tokenizer, 2**31, as_chat=True)
    return built_in_prompts("train", tokenizer, None, not isinstance(held_out[0].content, str), template_options)


def encode_prompts(
    records: Iterable[Any],
    tokenizer: PreTrainedTokenizerBase,
    max_tokens: int,
    as_chat: bool = False,
    template_options: TemplateOptions = None,
) -> list[Prompt]:
    """Encode `Prompt`s, `Row`s, dataset rows or strings, less empty ones. `as_chat` makes text a user's turn."""
    prompts = []
    for number, record in enumerate(records, 1):
        row = record if isinstance(record, Row | Prompt) else Row.of(f"Prompt {number}", record)
        prompt = row if isinstance(row, Prompt) else encode_prompt(row, tokenizer, as_chat, template_options)
        if prompt is None:
            continue
        if isinstance(record, dict):
            prompt = replace(prompt, columns={name: record[name] for name in record if name not in PROMPT_COLUMNS[:2]})
        if len(prompt.ids) > max_tokens:
            raise WatermarkError(
                f"{row.location if isinstance(row, Row) else f'Prompt {number}'} has {len(prompt.ids)} tokens, and "
                f"the model's context leaves room for {max_tokens} beside a response. Shorten or remove it."
            )
        prompts.append(prompt)
    if not prompts:
        raise WatermarkError("The dataset holds no prompt.")
    return prompts


def hold_out(prompts: list[Prompt], count: int) -> tuple[list[Prompt], list[Prompt]]:
    """Split into training and held-out prompts. At most a fifth is held out, and no prompt is in both."""
    distinct = list({tuple(prompt.ids): prompt for prompt in prompts}.values())
    if len(distinct) < 2:
        raise WatermarkError("The dataset needs at least two different prompts, so that one can be held out.")
    held_out = random.Random(0).sample(distinct, max(1, min(count, len(distinct) // 5)))
    excluded = {tuple(prompt.ids) for prompt in held_out}
    return [prompt for prompt in prompts if tuple(prompt.ids) not in excluded], held_out


def encode_prompt(
    row: Row, tokenizer: PreTrainedTokenizerBase, as_chat: bool = False, template_options: TemplateOptions = None
) -> Prompt | None:
    column = row.column(PROMPT_COLUMNS)
    value = row.fields[column]
    if value is None:
        return None
    if column == "input_ids":
        return _from_token_ids(row, tokenizer)
    if (messages := row.conversation(column)) is not None:
        return _encode_conversation(row, messages, tokenizer, template_options)
    text = row.text([column])
    if not text.strip():
        return None
    if column == "chosen":
        pairs = zip(text.split(" "), row.text(["rejected"]).split(" "), strict=False)
        text = " ".join(word for word, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        if not text.strip():
            raise WatermarkError(f"{row.location} has no 'prompt' column, and its two answers share no opening.")
    if as_chat:
        return _encode_conversation(row, [{"role": "user", "content": text}], tokenizer, template_options)
    if column == "text":
        # A document stands for its opening words.
        ids = tokenizer(text[: 32 * DOCUMENT_OPENING_TOKENS]).input_ids[:DOCUMENT_OPENING_TOKENS]
        return Prompt(ids, tokenizer.decode(ids, skip_special_tokens=True))
    # Text that has been through a chat template already starts with its own begin token.
    has_begin_token = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    return Prompt(tokenizer(text, add_special_tokens=not has_begin_token, verbose=False).input_ids, text)


def _from_token_ids(row: Row, tokenizer: PreTrainedTokenizerBase) -> Prompt | None:
    try:
        ids = [int(token) for token in row.fields["input_ids"]]
    except (TypeError, ValueError):
        ids = [-1]
    if (mask := row.fields.get("attention_mask")) is not None:
        if not isinstance(mask, Sized) or isinstance(mask, str) or len(mask) != len(ids):
            raise WatermarkError(f"{row.location}: 'attention_mask' must be a list as long as 'input_ids'.")
        ids = list(compress(ids, row.fields["attention_mask"]))
    if ids and not 0 <= min(ids) <= max(ids) < len(tokenizer):
        raise WatermarkError(f"{row.location}: 'input_ids' must be a list of this tokenizer's token ids.")
    return Prompt(ids, tokenizer.decode(ids, skip_special_tokens=True)) if ids else None


def _encode_conversation(
    row: Row, messages: Conversation, tokenizer: PreTrainedTokenizerBase, template_options: TemplateOptions
) -> Prompt | None:
    if tokenizer.chat_template is None:
        raise WatermarkError(f"{row.location} is a conversation, and the model's tokenizer has no chat template.")
    if messages and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    if not messages:
        return None
    options = {**(template_options or {}), **row.template_options()}
    options |= {"add_generation_prompt": True, "tokenize": True, "return_dict": False}
    try:
        return Prompt(tokenizer.apply_chat_template(messages, **options), messages)
    except (TemplateError, TypeError, ValueError) as error:
        raise WatermarkError(f"{row.location}: the model's chat template refuses it: {first_line(error)}") from error
