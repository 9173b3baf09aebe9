"""Prompts from a trainer's datasets, as TRL has prepared them or as a plain `Trainer` takes them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import compress, islice
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from trl_watermark.data.conversations import TEMPLATE_COLUMNS
from trl_watermark.data.prompts import DOCUMENT_OPENING_TOKENS, Prompt, TemplateOptions, built_in_prompts, encode_prompt
from trl_watermark.data.rows import Row
from trl_watermark.errors import WatermarkError

ROWS_READ = 2048
IGNORED_LABEL = -100
PLACEHOLDER = [{"role": "user", "content": ""}]  # GRPO's rows, when an environment brings the prompts.


def template_options(trainer: Any) -> TemplateOptions:
    """What an online trainer gives the chat template beside each row."""
    tools = getattr(trainer, "tools", None)
    return {**(getattr(trainer.args, "chat_template_kwargs", None) or {}), **({"tools": tools} if tools else {})}


def prompts_of(trainer: Any, tokenizer: PreTrainedTokenizerBase, max_tokens: int) -> tuple[list[Prompt], list[Prompt]]:
    """Those for training, and those for evaluation."""
    options, header = template_options(trainer), _answer_header(tokenizer)
    # An online trainer has the template's arguments in its config, and leaves such columns to the reward functions.
    columns = () if hasattr(trainer.args, "chat_template_kwargs") else TEMPLATE_COLUMNS

    def read(dataset: Any) -> Iterator[Prompt | None]:
        for part in dataset.values() if isinstance(dataset, dict) else [() if dataset is None else dataset]:
            for number, row in enumerate(islice(part, ROWS_READ), 1):
                record = _record(row, columns, header, max_tokens)
                yield encode_prompt(Row.of(f"Row {number}", record), tokenizer, False, options)

    def fitting(prompts: Iterable[Prompt | None]) -> list[Prompt]:
        return [prompt for prompt in prompts if prompt is not None and len(prompt.ids) <= max_tokens]

    training = fitting(read(trainer.train_dataset))
    if training and all(prompt.content == PLACEHOLDER for prompt in training):
        training = fitting(built_in_prompts("train", tokenizer, ROWS_READ, True, options))
    return training, fitting(read(trainer.eval_dataset))


def _record(row: Any, template_columns: Sequence[str], header: list[int], max_tokens: int) -> dict[str, Any]:
    names = row.keys() if isinstance(row, Mapping) else ()
    if "image" in names or "images" in names:
        raise WatermarkError("add_watermark takes datasets of text. Train, and then use `trlwm mark` on the model.")
    for name in ("prompt", "messages"):
        if name in names:
            return {column: row[column] for column in (name, *template_columns) if column in names}
    if "prompt_ids" in names:
        return {"input_ids": row["prompt_ids"]}
    if "input_ids" in names:
        return {"input_ids": _opening(row, header, max_tokens)}
    if "text" in names:
        return {"text": row["text"]}
    raise WatermarkError("add_watermark needs rows with 'prompt', 'messages', 'input_ids' or 'text'.")


def _opening(row: Mapping[str, Any], header: list[int], max_tokens: int) -> list[int]:
    """A tokenised row up to its first answer, or else its first words. Packing leaves only tokens and labels."""

    def real(name: str) -> list[int]:
        mask = row.get("attention_mask")
        return list(map(int, islice(row[name] if mask is None else compress(row[name], mask), max_tokens + 1)))

    ids = real("input_ids")
    for end in range(len(header), min(len(ids), max_tokens) + 1) if header else ():
        if ids[end - len(header) : end] == header:
            return ids[:end]
    labels = real("labels") if "labels" in row else []
    masked = next((index for index, label in enumerate(labels) if label != IGNORED_LABEL), 0)
    return ids[: masked if masked > 1 else DOCUMENT_OPENING_TOKENS]  # Some mask the first token of any text.


def _answer_header(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The tokens by which the chat template opens an answer, unless ordinary text could hold them too."""
    render = partial(tokenizer.apply_chat_template, [{"role": "user", "content": "Hello"}], return_dict=False)
    try:
        header = render(add_generation_prompt=True)[len(render()) :]
    except (TemplateError, TypeError, ValueError):  # There is no template, or it wants more than a question.
        return []
    return header if tokenizer.added_tokens_decoder.keys() & header else []
