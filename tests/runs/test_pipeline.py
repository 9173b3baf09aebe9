"""The stages before PPO, ready reward models, and the shipped recipes with small parts swapped in."""

import json

import pytest
import safetensors.torch
import torch
import yaml
from tiny import counting_reward, logged, mean_score, texts_of, trlwm
from transformers import AutoModelForSequenceClassification

from trl_watermark import Detector, RewardModel, WatermarkError
from trl_watermark.data.prompts import Prompt
from trl_watermark.evaluation.report import Report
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


@pytest.mark.parametrize("name", shipped("recipes"))
def test_each_shipped_recipe_runs_with_small_parts(name, tmp_path, base_model, reward_model, cost_model, pairs, capsys):
    settings = read_yaml(name, "recipes")
    definitions = {
        "safety": read_yaml("safety", "reward_models") | {"model": str(cost_model)},
        "helpfulness": {
            "train": {"model": str(base_model), "dataset": str(pairs), "learning_rate": 1e-3, "max_pairs": 20}
        },
    }
    (tmp_path / "rm.yaml").write_text(
        yaml.dump(definitions.get(settings.get("reward_model"), {"model": str(reward_model)}))
    )
    kind = settings.get("detector", "keyed")
    few = (
        {"num_fit_texts": 32} if kind == "keyed" else {"num_negatives": 8, "num_calibration_texts": 8, "max_tokens": 8}
    )
    settings |= {"model": str(base_model), "dataset": str(pairs), "reward_model": {str(tmp_path / "rm.yaml"): 2.0}}
    settings |= {
        "max_steps": 1,
        "kl_budget": 0.4,
        "response_length": 8,
        "check_texts": 16,
        "check_tokens": 128 if kind == "keyed" else 8,
    }
    settings |= {"detector_settings": settings.get("detector_settings", {}) | few, "detector_backbone": None}
    if "sft" in settings:
        settings["sft"]["steps"] = 2
    (tmp_path / "r.yaml").write_text(yaml.dump(settings))
    status = trlwm("align", "--recipe", tmp_path / "r.yaml", "--output", tmp_path / "run")
    # One step can't teach a classifier's mark, and the run must say so.
    assert (status, "no usable watermark" in capsys.readouterr().err) == ((0, False) if kind == "keyed" else (1, True))
    assert Detector.from_pretrained(tmp_path / "run").kind == kind
    assert (tmp_path / "run/sft").exists() == ("sft" in settings)


def test_quantised_lora_gives_plain_marked_weights(strong_recipe, tmp_path):
    (tmp_path / "r.yaml").write_text(strong_recipe.read_text() + "load_in_4bit: true\n")
    assert trlwm("align", "--recipe", tmp_path / "r.yaml", "--output", tmp_path / "run", "--max-steps", 2) == 0
    for folder in ("model", "detector/backbone"):
        assert "quantization_config" not in json.loads((tmp_path / "run" / folder / "config.json").read_text())
    assert mean_score(Detector.from_pretrained(tmp_path / "run"), texts_of(tmp_path / "run/model")) > 2.5
