import copy
import json

import pytest
from datasets import Dataset

from trl_watermark import WatermarkError
from trl_watermark.data.corpus import corpus_prompts
from trl_watermark.data.pairs import as_conversation, demonstration, with_same_columns
from trl_watermark.data.prompts import built_in_prompts, built_in_training_prompts, encode_prompts
from trl_watermark.data.questions import built_in_questions
from trl_watermark.data.rows import Row

TOOLS = [{"type": "function", "function": {"name": "of"}}]


def test_the_built_in_questions_are_distinct_and_split():
    questions, training, held_out = (built_in_questions(split) for split in (None, "train", "held_out"))
    assert len(set(questions)) == len(questions) > 1500 and len(held_out) >= 512
    assert sorted(training + held_out) == sorted(questions)
    assert not [question for question in questions if set(question) & set("{}|")]


def test_a_chat_model_is_asked_questions(tokenizer):
    held_out = built_in_prompts("held_out", tokenizer, 2, is_chat=True)
    assert held_out[0].content == [{"role": "user", "content": built_in_questions("held_out")[0]}]
    assert [prompt.text for prompt in built_in_training_prompts(held_out, tokenizer)] == built_in_questions("train")


def test_a_run_that_began_on_speeches_resumes_on_them(tokenizer, monkeypatch):
    monkeypatch.setattr("trl_watermark.data.prompts.corpus_prompts", lambda split: corpus_prompts(split)[:3])
    held_out, training = (
        [f'Write a speech that begins "{text}".' for text in corpus_prompts(split)[:3]]
        for split in ("held_out", "train")
    )
    prompts = built_in_training_prompts(encode_prompts(held_out, tokenizer, 50, as_chat=True), tokenizer)
    assert [prompt.content for prompt in prompts] == [[{"role": "user", "content": text}] for text in training]


@pytest.fixture
def with_tools(tokenizer):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = (
        "{{ opening }} {% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}{% for m in messages %}"
        "{% if m.role == 'system' %}{{ raise_exception('No system turn') }}{% endif %}{{ m.content + ' ' }}"
        "{% if 'tool_calls' in m %}{{ m.tool_calls[0].function.arguments.word }} {% endif %}{% endfor %}"
    )
    return tokenizer


def test_a_prompt_with_parts_tool_calls_and_null_content(with_tools):
    turns = [
        {"role": "user", "content": [{"type": "text", "text": "we"}], "tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"arguments": '{"word": "of"}'}}]},
        {"role": "tool", "content": "the"},
        {"role": "gpt", "content": "and"},
    ]
    (prompt,) = encode_prompts([{"prompt": None, "messages": turns}], with_tools, 50)
    assert (with_tools.decode(prompt.ids), prompt.text.split()) == ("we of the", ["we", "the"])
    with pytest.raises(WatermarkError, match="Prompt 1: the model's chat template refuses it"):
        encode_prompts([{"messages": [{"role": "system", "content": "we"}]}], with_tools, 50)


def test_the_template_gets_a_rows_tools_and_options_before_the_defaults(with_tools):
    rows = [
        {"prompt": "we", "tools": TOOLS, "chat_template_kwargs": {"opening": "and"}},
        {"prompt": "we", "tools": json.dumps(TOOLS), "chat_template_kwargs": {"opening": None}},
        {"prompt": "we", "tools": None},
    ]
    prompts = encode_prompts(rows, with_tools, 50, as_chat=True, template_options={"opening": "the"})
    assert [with_tools.decode(prompt.ids) for prompt in prompts] == ["and of we", "the of we", "the we"]


def test_demonstrations_keep_their_tools_and_options_for_trl():
    plain = {"prompt": "we", "completion": "the"}
    rows = [Row.of("row", row) for row in (plain, plain | {"tools": TOOLS, "chat_template_kwargs": {"opening": "and"}})]
    first, second = Dataset.from_list(with_same_columns([as_conversation(demonstration(row)) for row in rows]))
    assert (json.loads(first["tools"]), json.loads(second["tools"])) == (None, TOOLS)
    assert second["chat_template_kwargs"] == {"opening": "and"}
    assert second["completion"] == [{"role": "assistant", "content": "the"}]
