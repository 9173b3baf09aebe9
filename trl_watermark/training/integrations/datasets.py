"""Prompts from a trainer's datasets, as TRL has prepared them or as a plain `Trainer` takes them."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from transformers import PreTrainedTokenizerBase

from trl_watermark.data.conversations import TEMPLATE_COLUMNS
from trl_watermark.data.prompts import DOCUMENT_OPENING_TOKENS, Prompt, TemplateOptions, encode_prompt
from trl_watermark.data.rows import Row
from trl_watermark.errors import WatermarkError

ROWS_READ = 2048


def template_options(trainer: Any) -> TemplateOptions:
    """What an online trainer gives the chat template beside each row."""
    tools = getattr(trainer, "tools", None)
    return {**(getattr(trainer.args, "chat_template_kwargs", None) or {}), **({"tools": tools} if tools else {})}


def prompts_in(
    dataset: Any, tokenizer: PreTrainedTokenizerBase, max_tokens: int, options: TemplateOptions
) -> list[Prompt]:
    if isinstance(dataset, dict):
        return [prompt for part in dataset.values() for prompt in prompts_in(part, tokenizer, max_tokens, options)]
    rows = enumerate(islice(() if dataset is None else dataset, ROWS_READ), 1)
    prompts = (encode_prompt(Row.of(f"Row {n}", _record(row)), tokenizer, False, options) for n, row in rows)
    return [prompt for prompt in prompts if prompt is not None and len(prompt.ids) <= max_tokens]


def _record(row: Any) -> dict[str, Any]:
    names = row.keys() if isinstance(row, Mapping) else ()
    if "image" in names or "images" in names:
        raise WatermarkError("add_watermark takes datasets of text. Train, and then use `trlwm mark` on the model.")
    for name in ("prompt", "messages"):
        if name in names:
            return {column: row[column] for column in (name, *TEMPLATE_COLUMNS) if column in names}
    if "prompt_ids" in names:
        return {"input_ids": row["prompt_ids"]}
    if "input_ids" in names:
        mask = row.get("attention_mask")
        ids = (
            row["input_ids"]
            if mask is None
            else [t for t, is_real in zip(row["input_ids"], mask, strict=True) if is_real]
        )
        return {"input_ids": ids[:DOCUMENT_OPENING_TOKENS]}
    if "text" in names:
        return {"text": row["text"]}
    raise WatermarkError("add_watermark needs rows with 'prompt', 'messages', 'input_ids' or 'text'.")
