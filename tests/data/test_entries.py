"""Whose text is judged, and what counts as its prompt."""

import gzip
import json
import random

import pandas
import pytest
from datasets import Dataset

from trl_watermark import WatermarkError
from trl_watermark.data.copies import NearCopies
from trl_watermark.data.corpus import corpus_passages
from trl_watermark.data.entries import Entry, entries_in

QUESTION = {"role": "user", "content": "Why's {that} {so}?\n"}
ANSWER = {"role": "assistant", "content": 'It is "array(1, dtype=object)".'}
CALL = {"type": "function", "function": {"name": "look", "arguments": {"at": "sky"}}}
TOOL_TURNS = [{"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "blue"}]


def entry(record, column=None):
    (found,) = entries_in(json.dumps(record).encode(), "t.jsonl", column)
    return found


@pytest.mark.parametrize("through_arrow", [False, True])
def test_conversations_as_pandas_writes_them_to_csv(through_arrow):
    rows = [{"messages": [QUESTION, *TOOL_TURNS, ANSWER]}]
    frame = Dataset.from_list(rows).to_pandas() if through_arrow else pandas.DataFrame(rows)
    assert list(entries_in(frame.to_csv().encode(), "t.csv")) == [
        Entry("t.csv:1", ANSWER["content"], [QUESTION, *TOOL_TURNS])
    ]


@pytest.mark.parametrize("role", ["Assistant", "model", "gpt", "ai"])
def test_each_name_for_the_assistant(role):
    found = entry({"messages": [QUESTION | {"role": "Human"}, ANSWER | {"role": role}]})
    assert (found.text, found.prompt) == (ANSWER["content"], [QUESTION])


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"text": None, "completion": "yes"}, None),
        ({"text": "", "completion": "yes", "prompt": "q"}, "q"),
        ({"text": "yes", "completion": " yes", "prompt": None}, None),
        ({"prompt": [QUESTION], "completion": [{"role": "assistant", "content": "yes"}]}, [QUESTION]),
        ({"messages": [QUESTION], "completion": "yes"}, [QUESTION]),
        ({"prompt": "q", "messages": [QUESTION, {"role": "assistant", "content": "yes"}]}, [QUESTION]),
        (
            {"conversations": [{"from": "human", "value": QUESTION["content"]}, {"from": "gpt", "value": "yes"}]},
            [QUESTION],
        ),
        ({"messages": [{"role": "model", "parts": [{"text": "hm", "thought": True}, {"text": "yes"}]}]}, None),
        ([QUESTION, {"role": "assistant", "content": "yes"}], [QUESTION]),
    ],
)
def test_the_answer_and_its_prompt(record, prompt):
    (found,) = entries_in(json.dumps(record).encode(), "t.json")
    assert (found.text, found.prompt) == ("yes", prompt)


def test_tool_calls_null_content_and_parts():
    logged_call = CALL | {"function": {"name": "look", "arguments": '{"at": "sky"}'}}
    turns = [
        {"role": "user", "content": [{"type": "image_url", "image_url": {}}, {"type": "text", "text": "Sky?"}]},
        {"role": "assistant", "content": None, "tool_calls": [logged_call]},
        {"role": "tool", "content": "blue"},
        {"role": "assistant", "content": [{"type": "text", "text": "It is "}, {"type": "text", "text": "blue."}]},
        {"role": "user", "content": "Sure?"},
        {"role": "assistant", "content": "Yes."},
    ]
    found = entry({"messages": turns})
    assert (found.text, found.prompt) == ("It is blue.\n\nYes.", [{"role": "user", "content": "Sky?"}, *TOOL_TURNS])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "one", "completion": "other"}, "different texts in 'text' and 'completion'"),
        ({"messages": [QUESTION, {"role": "narrator", "content": "words"}]}, "the role 'narrator'"),
        ({"messages": str([QUESTION, ANSWER])[:-9]}, "cut short"),
        ({"messages": [{"role": "assistant", "body": "words"}]}, "a 'role' and a 'content'"),
        ({"messages": [{"role": "assistant", "content": 3}]}, "must be text, null or a list of parts"),
        ({"body": "words"}, "--column"),
        ({}, "--column"),
    ],
)
def test_an_ambiguous_row_is_refused_by_name(record, message):
    with pytest.raises(WatermarkError, match=f"t.jsonl:1.*{message}"):
        entry(record)


def test_a_named_column_and_the_rest_of_its_row():
    content = b"Posts\n\nID;Author;Post Body;text\n7;Ann;words;other\n"
    assert list(entries_in(content, "t.csv", "post body")) == [
        Entry("7", "words", None, {"Author": "Ann", "text": "other"})
    ]
    assert next(entries_in(b"An essay.", "t.txt", "post body")).text == "An essay."


def test_an_upload_of_rows_has_a_limit_when_unpacked():
    with pytest.raises(WatermarkError, match="limit of 1,000 bytes"):
        next(entries_in(gzip.compress(b'"words"\n' * 1000), "t.jsonl.gz", max_bytes=1000))


def test_near_copies_are_traced_to_their_original():
    texts, copies, generator = corpus_passages("held_out", 100, 300), NearCopies(), random.Random(0)
    assert [copies.original_of(index, text) for index, text in enumerate(texts)] == [None] * 100
    edited = " ".join("changed" if generator.random() < 0.1 else word for word in texts[0].split())
    excerpt, embedded = " ".join(texts[2].split()[50:110]), "Others' words. " * 200 + texts[3]
    assert [copies.original_of("new", text) for text in (edited, texts[1].upper(), excerpt, embedded)] == [0, 1, 2, 3]
