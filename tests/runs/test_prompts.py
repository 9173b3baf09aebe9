"""A recipe's `chat_template_kwargs` reach every use of the template."""

import copy
import json

import pytest

from trl_watermark import WatermarkError
from trl_watermark.runs.arguments import training_fields
from trl_watermark.runs.fine_tuning import demonstrations
from trl_watermark.runs.folder import Run
from trl_watermark.runs.prompts import load_prompts
from trl_watermark.runs.recipe import Recipe
from trl_watermark.runs.trl_trainers import dataset


@pytest.fixture
def signing(tokenizer):
    signing = copy.deepcopy(tokenizer)
    signing.chat_template = "{{ messages[0].content }} {{ closing }}"
    return signing


def recipe_with(**settings):
    return Recipe.resolve(None, {"chat_template_kwargs": {"closing": "people"}} | settings, training_fields())


def test_they_reach_the_built_in_prompts(signing, tmp_path):
    prompts, held_out = load_prompts(Run(tmp_path), recipe_with(), signing, True, 200)
    assert {signing.decode(prompt.ids[-1:]) for prompt in prompts + held_out} == {"people"}


def test_they_reach_a_datasets_prompts_and_fine_tuning_but_yield_to_a_rows_own(signing, words, tmp_path):
    rows = [{"prompt": word, "completion": " we"} for word in words[:10]]
    rows[3]["chat_template_kwargs"] = {"closing": "world"}
    (tmp_path / "d.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    recipe = recipe_with(dataset=str(tmp_path / "d.jsonl"), chat=True, sft={"steps": 1, "learning_rate": 1e-3})
    prompts, held_out = load_prompts(Run(tmp_path), recipe, signing, True, 200)
    closings = {prompt.text: signing.decode(prompt.ids[-1:]) for prompt in prompts + held_out}
    assert closings == dict.fromkeys(words[:10], "people") | {words[3]: "world"}
    taught = dataset(demonstrations(recipe, recipe.sft, signing, held_out))
    assert {row["prompt"]: row["chat_template_kwargs"]["closing"] for row in taught} == {
        prompt.text: closings[prompt.text] for prompt in prompts
    }
    with pytest.raises(WatermarkError, match="no prompt goes through the template"):
        load_prompts(Run(tmp_path), recipe, signing, False, 200)
