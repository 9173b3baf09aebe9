"""Rows as TRL's reward and SFT trainers take them, from TRL's own forms and from PKU-SafeRLHF's."""

import json
from typing import Any

from trl_watermark.data.conversations import TEMPLATE_COLUMNS
from trl_watermark.data.rows import CONVERSATION_COLUMNS, Row
from trl_watermark.errors import WatermarkError


def preference(row: Row) -> dict[str, Any]:
    """`chosen` and `rejected`, with `prompt` if the row has one. Of PKU-SafeRLHF's answers, the safer is chosen."""
    names = ["chosen", "rejected"]
    if "safer_response_id" in row.fields:
        names = [f"response_{index}" for index in ("01" if str(row.fields["safer_response_id"]) == "0" else "10")]
    pair = {side: _content(row, name) for side, name in zip(("chosen", "rejected"), names, strict=True)}
    return _with_prompt(row, pair) | _template_columns(row)


def demonstration(row: Row) -> dict[str, Any]:
    """`prompt` and `completion`, or a whole `text` or conversation."""
    column = row.column(("completion", "chosen", "safer_response_id", "messages", "text", "conversations"))
    answer = preference(row)["chosen"] if column == "safer_response_id" else _content(row, column)
    if "prompt" in row.fields and column not in (*CONVERSATION_COLUMNS, "text"):
        return _with_prompt(row, {"completion": answer}) | _template_columns(row)
    return {"text" if isinstance(answer, str) else "messages": answer} | _template_columns(row)


def as_conversation(record: dict[str, Any]) -> dict[str, Any]:
    """A plain prompt and its answers as chat turns, for a model that has a chat template."""
    if not isinstance(record.get("prompt"), str):
        return record
    roles = {name: "user" if name == "prompt" else "assistant" for name in record if name not in TEMPLATE_COLUMNS}
    return record | {name: [{"role": role, "content": record[name]}] for name, role in roles.items()}


def with_same_columns(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Give every record the template's columns that any has, since a `Dataset` takes its columns from the first."""
    empty = {"tools": "null", "chat_template_kwargs": {}}
    used = {name: value for name, value in empty.items() if any(name in record for record in records)}
    return [
        {name: record[name] for name in record if name not in used}
        | {name: record.get(name, value) for name, value in used.items()}
        for record in records
    ]


def _template_columns(row: Row) -> dict[str, Any]:
    """Tools go as JSON, which TRL reads, because Arrow would give each the parameters of all the others."""
    options = row.template_options()
    tools = {"tools": json.dumps(options.pop("tools"))} if "tools" in options else {}
    return tools | ({"chat_template_kwargs": options} if options else {})


def _with_prompt(row: Row, answers: dict[str, Any]) -> dict[str, Any]:
    if "prompt" not in row.fields:
        return answers
    prompt, answer = _content(row, "prompt"), next(iter(answers.values()))
    # Some datasets repeat, as plain text, a prompt that the conversations already hold.
    return answers if isinstance(prompt, str) and isinstance(answer, list) else {"prompt": prompt, **answers}


def _content(row: Row, name: str) -> Any:
    value = row.fields[row.column([name])]
    if (messages := row.conversation(name)) is not None:
        return messages
    if not row.text([name]).strip():
        raise WatermarkError(f"{row.location}: {name!r} is empty.")
    return value
