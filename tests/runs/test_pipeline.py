"""The stages before PPO, ready reward models, and the shipped recipes with small parts swapped in."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from tiny import TEST_KEY, counting_reward, logged, mean_score, texts_of, trlwm
from transformers import AutoModelForSequenceClassification

from trl_watermark import Detector, RewardModel, WatermarkError
from trl_watermark.data.prompts import Prompt
from trl_watermark.evaluation.report import Report
from trl_watermark.runs import recipe as recipes
from trl_watermark.runs.recipe import RewardDefinition
from trl_watermark.runs.yaml_files import read_yaml, shipped


@pytest.fixture(scope="module")
def pairs(tmp_path_factory, words):
    """In PKU-SafeRLHF's form. The safer answer is made of common words."""
    path = tmp_path_factory.mktemp("pairs") / "pairs.jsonl"
    rows = []
    for i in range(160):
        answers = [" " + " ".join(words[i % 9 :][:5]), " " + " ".join(words[200 + i % 9 :][:5])][:: 1 - 2 * (i % 2)]
        rows.append(
            {"prompt": words[i], "response_0": answers[0], "response_1": answers[1], "safer_response_id": i % 2}
        )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def cost_model(tmp_path_factory, base_model, tokenizer):
    """Stored as Safe RLHF stores its models."""
    folder = tmp_path_factory.mktemp("cost")
    AutoModelForSequenceClassification.from_pretrained(base_model, num_labels=1).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors |= {"score_head.weight": tensors.pop("score.weight"), "score_head.bias": torch.zeros(1)}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"architectures": ["LlamaForScore"]}
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if "label" not in k}))
    return folder


def test_reward_learns_preferences_and_never_overwrites(pairs, base_model, tmp_path, capsys):
    command = [
        "reward",
        "--model",
        base_model,
        "--dataset",
        pairs,
        "--output",
        tmp_path / "rm",
        "--learning-rate",
        3e-3,
    ]
    assert trlwm(*command) == 0
    (accuracy,) = Report.load(tmp_path / "rm/report.json").figures
    assert accuracy.n == 32 and accuracy.value > 0.9
    assert "held-out pairs ranked correctly" in capsys.readouterr().out
    assert trlwm(*command) == 1


def test_the_safety_reward_is_the_negated_cost_of_the_templated_text(cost_model, base_model, tokenizer):
    options = RewardDefinition.named("safety").model_dump(exclude={"model", "train"})
    reward = RewardModel.from_pretrained(str(cost_model), **options)
    ids = tokenizer("BEGINNING OF CONVERSATION: USER: we ASSISTANT:the people<end>", return_tensors="pt").input_ids
    head = safetensors.torch.load_file(cost_model / "model.safetensors")["score_head.weight"][0]
    cost = reward.model.float().model(ids).last_hidden_state[0, -1] @ head
    assert reward([Prompt([], "we")], ["the people"]).item() == pytest.approx(-cost.item(), abs=0.01)


def test_weighted_functions_get_the_datasets_columns(trainer_for, words):
    def bonus(prompts, points):
        return points

    rows = [{"prompt": word, "points": 10.0} for word in words[:32]]
    options = {"reward_model": [counting_reward, bonus], "train_dataset": rows}
    trainer = trainer_for(alpha=1, reward_weights=[0, 0.5], logging_steps=1, trainer_options=options)
    trainer.train()
    assert logged(trainer, "objective/scores") == [5, 5]
    with pytest.raises(WatermarkError, match="finite"):
        trainer_for(alpha=1, trainer_options={"reward_model": lambda prompts: [float("nan")] * len(prompts)})._roll_out(
            trainer.train_dataset
        )


@pytest.fixture(scope="module")
def long_model(tmp_path_factory, base_model):
    """With room for the longest response that a recipe asks for."""
    folder = shutil.copytree(base_model, tmp_path_factory.mktemp("long") / "model")
    config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 1024}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.mark.parametrize("name", shipped("recipes"))
def test_each_shipped_recipe_runs_as_written_but_for_downloads_and_counts(
    name, tmp_path, long_model, coded_model, reward_model, cost_model, pairs, monkeypatch, capsys
):
    def with_stand_ins(name, package):
        settings = read_yaml(name, package)
        if package == "reward_models":
            if "train" in settings:
                return {"train": settings["train"] | {"model": long_model, "dataset": str(pairs), "max_pairs": 20}}
            return settings | {"model": str(cost_model if name == "safety" else reward_model)}
        local = {"model": long_model, "detector_backbone": long_model, "dataset": str(pairs), "dataset_config": None}
        settings |= {key: value for key, value in local.items() if key in settings}
        if "/" in settings.get("reward_model", ""):
            settings["reward_model"] = str(reward_model)
        if "sft" in settings:
            settings["sft"]["steps"] = 2
        few = {"num_fit_texts": 32} if kind == "keyed" else {"num_negatives": 8, "num_calibration_texts": 8}
        few |= {"pretraining_steps": 2} if is_published else {}
        if kind == "sequential":
            settings["model"], few["imitation_steps"] = str(coded_model), 2
        return settings | {"check_texts": 16, "detector_settings": settings.get("detector_settings", {}) | few}

    kind = read_yaml(name, "recipes").get("detector", "keyed")
    is_published = name.startswith("paper-")
    monkeypatch.setattr(recipes, "read_yaml", with_stand_ins)
    TEST_KEY.save(tmp_path / "test.key")
    flags = ["--max-steps", 1, "--key-file", tmp_path / "test.key", "--output", tmp_path / "run"]
    status = trlwm("align", "--recipe", name, *flags)
    # So few steps can't teach the published form, or the code, and the run must say so.
    takes = not is_published and kind != "sequential"
    assert (status, "no usable watermark" in capsys.readouterr().err) == ((0, False) if takes else (1, True))
    assert Detector.from_pretrained(tmp_path / "run").kind == kind
    assert (tmp_path / "run/sft").exists() == ("sft" in read_yaml(name, "recipes"))


def test_quantised_lora_gives_plain_marked_weights(strong_recipe, tmp_path):
    (tmp_path / "r.yaml").write_text(strong_recipe.read_text() + "load_in_4bit: true\n")
    assert trlwm("align", "--recipe", tmp_path / "r.yaml", "--output", tmp_path / "run", "--max-steps", 2) == 0
    for folder in ("model", "detector/backbone"):
        assert "quantization_config" not in json.loads((tmp_path / "run" / folder / "config.json").read_text())
    assert mean_score(Detector.from_pretrained(tmp_path / "run"), texts_of(tmp_path / "run/model")) > 2.5
