"""The examples, and `add_watermark` on TRL's own trainers."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
import trl
from datasets import load_dataset
from peft import LoraConfig
from tiny import TEST_KEY, counting_reward, logged, mean_score, texts_of, trlwm
from transformers import AutoModelForSequenceClassification

from trl_watermark import Detector, WatermarkError, add_watermark
from trl_watermark.detectors.key import Key

EXAMPLES = Path(__file__).parents[3] / "examples"
COLUMNS = {"dpo": ("prompt", "chosen", "rejected"), "sft": ("prompt", "completion")}


@pytest.fixture
def data_for(tmp_path, words):
    def write(method):
        (tmp_path / "data").mkdir(exist_ok=True)
        for split, starts in (("train", range(64)), ("test", range(64, 80))):
            columns = list(enumerate(COLUMNS.get(method, ["prompt"])))
            rows = [{name: " " + " ".join(words[i + 100 * n :][: 2 + 8 * n]) for n, name in columns} for i in starts]
            (tmp_path / f"data/{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / "data"

    return write


@pytest.fixture
def trl_trainer(tmp_path, base_model, data_for):
    def build(method, lora=True, watermark=True, **settings):
        settings = {
            "max_steps": 2,
            "use_cpu": True,
            "bf16": False,
            "logging_steps": 1,
            "save_strategy": "no",
        } | settings
        options = {"peft_config": LoraConfig(r=8, target_modules="all-linear") if lora else None}
        if method in ("grpo", "rloo"):
            settings["max_completion_length"], options["reward_funcs"] = 12, counting_reward
        args = getattr(trl, f"{method.upper()}Config")(str(tmp_path / "out"), disable_tqdm=True, **settings)
        dataset = load_dataset(str(data_for(method)), split="train", cache_dir=tmp_path / "cache")
        torch.manual_seed(0)
        trainer = getattr(trl, f"{method.upper()}Trainer")(str(base_model), args=args, train_dataset=dataset, **options)
        TEST_KEY.save(tmp_path / "test.key")
        small = {"key_file": str(tmp_path / "test.key"), "check_texts": 0, "detector_settings": {"num_fit_texts": 32}}
        return add_watermark(trainer, **small) if watermark else trainer

    return build


@pytest.mark.parametrize("method", ["ppo", "grpo", "rloo", "dpo", "sft"])
def test_each_example_leaves_a_model_that_releases(method, tmp_path, base_model, tokenizer, data_for, monkeypatch):
    flags = f"--model_name_or_path {base_model} --dataset_name {data_for(method)} --output_dir {tmp_path}/out"
    flags += " --use_cpu --bf16 false --max_steps 2" + " --use_peft --lora_target_modules q_proj v_proj" * (
        method != "rloo"
    )
    if method == "ppo":
        AutoModelForSequenceClassification.from_pretrained(base_model, num_labels=1).save_pretrained(tmp_path / "rm")
        tokenizer.save_pretrained(tmp_path / "rm")
        flags += f" --reward_model_path {tmp_path}/rm --response_length 8"
    elif method in ("grpo", "rloo"):
        flags += " --max_completion_length 8"
    monkeypatch.setattr(Key, "generate", lambda: TEST_KEY)
    monkeypatch.setattr(sys, "argv", [f"{method}.py", *flags.split()])
    assert runpy.run_path(str(EXAMPLES / f"{method}.py"))["trainer"].watermark_problems == []
    assert not list(tmp_path.glob("out/**/training_args.bin"))
    assert (
        trlwm(
            "release",
            tmp_path / "out",
            "--to",
            tmp_path / "release",
            "--texts",
            64,
            "--tokens",
            200,
            "--other-model",
            base_model,
        )
        == 0
    )
    assert json.loads((tmp_path / "release/model/config.json").read_text())["use_cache"]
    assert mean_score(Detector.from_pretrained(tmp_path / "out"), texts_of(tmp_path / "release/model")) > 2.5


@pytest.mark.parametrize(("method", "lora"), [("sft", True), ("sft", False), ("dpo", True), ("dpo", False)])
def test_an_offline_loss_does_not_see_the_mark(trl_trainer, method, lora):
    plain, marked = (trl_trainer(method, lora, watermark, learning_rate=1e-4) for watermark in (False, True))
    for trainer in (plain, marked):
        trainer.train()
    assert logged(marked, "loss") == pytest.approx(logged(plain, "loss"), abs=2e-3)
    ids = torch.tensor([[5, 6, 7]])
    assert (marked.model.train()(ids).logits - plain.model(ids).logits).abs().max() > 0.5  # Afterwards it shows.


@pytest.mark.parametrize("lora", [True, False])
def test_an_online_kl_penalty_does_not_see_the_mark_and_the_detector_trains(trl_trainer, lora):
    trainer = trl_trainer("grpo", lora, beta=0.1)
    trainer.train()
    assert logged(trainer, "kl")[0] == pytest.approx(0, abs=1e-5)
    assert trainer.detector.trust.token_network[2].weight.any()


def test_an_edit_whose_inputs_have_drifted_is_fitted_again(trl_trainer, tmp_path):
    def score():
        trainer.save_merged(tmp_path / "merged")
        return mean_score(trainer.detector, texts_of(tmp_path / "merged"))

    trainer = trl_trainer("sft")
    trainer.watermark.prepare(trainer.model)
    # The unmarked model computes the same after this, and the edit reads the opposite of what it was fitted on.
    mlp = trainer.model.get_base_model().model.layers[-1].mlp
    for layer in (mlp.up_proj, mlp.down_proj):
        layer.base_layer.weight.data.neg_()
    assert score() < -2
    trainer.train()
    assert score() > 2.5


@pytest.mark.parametrize("method", ["grpo", "sft"])
def test_resuming_gives_the_weights_of_an_unbroken_run(trl_trainer, tmp_path, method):
    unbroken, resumed = (trl_trainer(method, max_steps=4, save_strategy="steps", save_steps=2) for _ in range(2))
    unbroken.train()
    resumed.train(tmp_path / "out/checkpoint-2")
    assert resumed.detector.id == unbroken.detector.id
    assert all(map(torch.equal, resumed.model.parameters(), unbroken.model.parameters()))


def test_a_mark_that_did_not_take_is_reported_and_the_script_goes_on(trl_trainer, caplog):
    trainer = add_watermark(trl_trainer("sft", watermark=False), kl_budget=0.001, check_texts=16)
    trainer.train()
    assert "no usable watermark" in caplog.text and "kl_budget" in trainer.watermark_problems[0]


def test_mistakes_are_named(trl_trainer):
    with pytest.raises(WatermarkError, match="Did you mean 'alpha'"):
        add_watermark(trl_trainer("sft", watermark=False), alhpa=0.5)
    with pytest.raises(WatermarkError, match="already has"):
        add_watermark(trl_trainer("sft"))
