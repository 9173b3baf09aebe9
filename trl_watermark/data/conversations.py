"""Conversations as chat APIs, ShareGPT and pandas store them, brought to the one form that chat templates take."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from trl_watermark.errors import WatermarkError

Conversation = list[dict[str, Any]]

TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs")
ROLES = {
    **dict.fromkeys(("assistant", "model", "gpt", "chatgpt", "ai", "bot", "chatbot"), "assistant"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **{role: role for role in ("system", "developer", "tool", "function", "function_call", "ipython", "observation")},
}
ROLE_KEYS, CONTENT_KEYS = ("role", "from"), ("content", "value", "parts", "text")

_LIST_OF_OBJECTS = re.compile(r"""\s*(array\()?\[\s*\{\s*["']""")
_NAMES_A_ROLE = re.compile(r"""["'](role|from)["']\s*:""")
# Strings come first, so that nothing inside one is changed.
_NUMPY_SYNTAX = re.compile(
    r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|(\})\s++(?=\{)|array(?=\()|,\s*+dtype=object"""
)


def conversation_in(value: Any, location: str, is_expected: bool = False) -> Conversation | None:
    """The messages in a cell, each with a standard `role` and text as its `content`. None if it holds no list."""
    if isinstance(value, str) and _LIST_OF_OBJECTS.match(value) and (is_expected or _NAMES_A_ROLE.search(value)):
        value = structure_in(value, location)
    if not isinstance(value, list):
        return None
    return [_message(turn, location) for turn in value]


def structure_in(cell: Any, location: str) -> Any:
    """A list or a mapping that a table holds as text: as JSON, or as Python or NumPy print it."""
    if not isinstance(cell, str):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(cell.strip() or "null")
    try:
        return ast.literal_eval(_NUMPY_SYNTAX.sub(lambda found: found[1] or (found[2] and "},") or "", cell.strip()))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise WatermarkError(
            f"{location}: {cell[:30]!r}… is neither JSON nor a whole Python value. Was it cut short?"
        ) from None


def answer_and_question(messages: Conversation, location: str) -> tuple[str, Conversation]:
    """All that the assistant says, and the turns before it first says something."""
    for message in messages:
        if message["role"] not in ROLES:
            raise WatermarkError(
                f"{location}: can't tell whether the role {message['role']!r} is the model's. "
                "Rename it 'assistant' or 'user'."
            )
    answers = [index for index, turn in enumerate(messages) if turn["role"] == "assistant" and turn["content"]]
    return "\n\n".join(messages[index]["content"] for index in answers), messages[: answers[0] if answers else None]


def _message(turn: Any, location: str) -> dict[str, Any]:
    # Arrow gives every message the keys of all the others, and templates test for a key's presence.
    given = {name: value for name, value in turn.items() if value is not None} if isinstance(turn, dict) else {}
    role = next((given[name] for name in ROLE_KEYS if name in given), None)
    if not isinstance(role, str) or not (turn.keys() & {*CONTENT_KEYS, "tool_calls", "function_call"}):
        raise WatermarkError(f"{location}: a list must hold messages, each with a 'role' and a 'content'.")
    role = ROLES.get(role.strip().lower(), role)
    content = next((given[name] for name in CONTENT_KEYS if name in given), "")
    if role == "tool" and not isinstance(content, str) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    message: dict[str, Any] = {"role": role, "content": _text(content, location)}
    message |= {name: value for name, value in given.items() if name not in ROLE_KEYS + CONTENT_KEYS}
    if isinstance(message.get("tool_calls"), list):
        message["tool_calls"] = list(map(_with_parsed_arguments, message["tool_calls"]))
    return message


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _text(content: Any, location: str) -> str:
    """Of a list of parts, images, tool calls and hidden reasoning are left out."""
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") or "" if isinstance(part, dict) else part for part in parts if not _is_thought(part)]
    if not all(isinstance(text, str) for text in texts) or (isinstance(content, dict) and "text" not in content):
        raise WatermarkError(f"{location}: a message's 'content' must be text, null or a list of parts.")
    return "".join(map(str, texts))


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and bool(part.get("thought") or part.get("type") in ("reasoning", "thinking"))


def _with_parsed_arguments(call: Any) -> Any:
    """Chat APIs log a call's arguments as JSON text, and templates take a mapping."""
    with suppress(TypeError, KeyError, ValueError):
        return call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
    return call
