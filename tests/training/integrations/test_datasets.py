"""The prompts that `add_watermark` finds in a trainer's datasets."""

import copy

import pytest
from datasets import Dataset

QUESTION, ANSWER = [{"role": "user", "content": " of the" * 20}], [{"role": "assistant", "content": " and" * 9}]


@pytest.fixture
def prompts_for(trl_trainer, tokenizer):
    def read(method, row, reader=tokenizer, **settings):
        options = {"train_dataset": Dataset.from_list([row] * 8), "eval_dataset": None, "processing_class": reader}
        return trl_trainer(method, False, options=options, **settings).watermark.cotraining.negatives.prompts

    return read


def test_a_packed_conversation_is_cut_where_its_first_answer_begins(prompts_for, tokenizer):
    reader = copy.deepcopy(tokenizer)
    reader.add_tokens(["<answer>"], special_tokens=True)
    reader.chat_template = (
        "{% for m in messages %}{{ '<answer>' * (m.role == 'assistant') }}{{ m.content }}{% endfor %}"
        "{{ '<answer>' * add_generation_prompt }}"
    )
    prompts = prompts_for("SFT", {"messages": QUESTION + ANSWER}, reader, packing=True, max_length=128)
    assert {reader.decode(prompt.ids).split()[-1][-8:] for prompt in prompts} == {"<answer>"}
    assert {len(prompt.ids) for prompt in prompts} == {41}


def test_a_packed_completion_is_left_out_of_its_prompt(prompts_for, tokenizer):
    prompts = prompts_for("SFT", {"prompt": " of the", "completion": " and" * 9}, packing=True, max_length=128)
    assert {tuple(prompt.ids) for prompt in prompts} == {tuple(tokenizer(" of the").input_ids)}


def test_an_online_trainers_tools_column_is_for_its_reward_functions(prompts_for):
    assert prompts_for("GRPO", {"prompt": QUESTION, "tools": "search, calculator"})[0].content == QUESTION


def test_built_in_questions_stand_in_for_those_of_an_environment(prompts_for):
    prompts = prompts_for("GRPO", {"prompt": [{"role": "user", "content": ""}]})
    assert len({prompt.text for prompt in prompts}) > 100
