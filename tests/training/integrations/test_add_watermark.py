"""The examples, and `add_watermark` on TRL's own trainers."""

import copy
import json
import runpy
import sys
import warnings
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig, PeftModel, PrefixTuningConfig, get_peft_model
from tiny import MARKED, QUICK, TEST_KEY, logged, mean_score, saved_score, texts_of, trlwm
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback
from trl.trainer import async_grpo_trainer

from trl_watermark import Detector, WatermarkError, add_watermark
from trl_watermark.detectors.key import Key
from trl_watermark.detectors.keyed.detector import KeyedDetector
from trl_watermark.training import lora, placing
from trl_watermark.training.origin import adapter_in, saved_subject

EXAMPLES = Path(__file__).parents[3] / "examples"
IDS = torch.tensor([[5, 6, 7]])
SOME = {"target_modules": ["q_proj", "v_proj"]}


@pytest.mark.parametrize("method", ["ppo", "grpo", "rloo", "dpo", "sft"])
def test_each_example_leaves_a_model_that_releases(method, tmp_path, base_model, tokenizer, data_for, monkeypatch):
    flags = f"--model_name_or_path {base_model} --dataset_name {data_for(method.upper())} --output_dir {tmp_path}/out"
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
    monkeypatch.setitem(KeyedDetector.default_settings, "num_fit_texts", 32)
    monkeypatch.setattr(sys, "argv", [f"{method}.py", *flags.split()])
    assert runpy.run_path(str(EXAMPLES / f"{method}.py"))["trainer"].watermark_problems == []
    assert not list(tmp_path.glob("out/**/training_args.bin"))
    small = ["--texts", 16, "--tokens", 96, "--other-model", base_model]
    assert trlwm("release", tmp_path / "out", "--to", tmp_path / "release", *small) == 0
    assert json.loads((tmp_path / "release/model/config.json").read_text())["use_cache"]
    assert mean_score(Detector.from_pretrained(tmp_path / "out"), texts_of(tmp_path / "release/model")) > MARKED


@pytest.mark.parametrize(
    ("method", "adapter", "settings"),
    [
        ("DPO", True, {"weight_decay": 10.0, "neftune_noise_alpha": 5}),
        ("DPO", False, {"sync_ref_model": True, "ref_model_sync_steps": 1}),
        ("KTO", LoraConfig(**SOME, use_dora=True), {}),
        ("GRPO", LoraConfig(**SOME, init_lora_weights="pissa"), {"beta": 0.1}),
        ("Distillation", False, {}),
        ("plain", False, {}),
    ],
)
def test_training_is_that_of_the_bare_trainer_and_what_is_saved_is_marked(
    trl_trainer, method, adapter, settings, tmp_path
):
    evaluates = method in ("DPO", "KTO")
    settings = settings | {"learning_rate": 1e-3} | ({"eval_strategy": "steps"} if evaluates else {})
    logs, logits = [], []
    for mark in (None, {}):
        trainer = trl_trainer(method, copy.deepcopy(adapter), mark, **settings)
        trainer.train()
        if evaluates:
            trainer.evaluate()
        logs.append([logged(trainer, name) for name in ("loss", "kl", "eval_loss", "eval_rewards/accuracies")])
        logits.append(lora.unwrapped(trainer.model).eval()(IDS).logits)
    assert logs[0] == logs[1] and len(logs[0][0]) == 2
    assert (logits[0] - logits[1]).abs().max() > 0.3  # The script's own model is marked too.
    trainer.save_model()
    assert saved_score(tmp_path / "out") > MARKED
    with saved_subject(tmp_path / "out", None) as source:
        assert source.training.method == {"plain": "fine-tuning"}.get(method, method)
        assert source.training.sharpening == trainer.watermark.weights.sharpening


@pytest.mark.parametrize("kind", ["add_adapter", "named", "added tokens"])
def test_each_kind_of_adapter_is_saved_with_the_mark(trl_trainer, kind, base_model, tmp_path):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base_model), AutoTokenizer.from_pretrained(base_model)
    if kind == "add_adapter":
        model.add_adapter(LoraConfig(**SOME))
    elif kind == "named":
        model = get_peft_model(model, LoraConfig(**SOME), "mine")
        model.add_adapter("spare", LoraConfig(**SOME))
    else:
        tokenizer.add_tokens(["<think>"])
        model.resize_token_embeddings(520, mean_resizing=False)
        model = get_peft_model(model, LoraConfig(**SOME, trainable_token_indices=[512]))
    trainer = trl_trainer("SFT", False, {"check_texts": 16}, model, options={"processing_class": tokenizer})
    trainer.train()
    trainer.save_model()
    assert trainer.watermark_problems == [] and adapter_in(tmp_path / "out")
    assert saved_score(tmp_path / "out") > MARKED


def test_the_closing_check_judges_the_saved_files(trl_trainer, monkeypatch):
    monkeypatch.setattr(placing, "write", placing.lay_under)  # A marked model, whose adapter lacks the mark.
    trainer = trl_trainer("SFT", mark={"check_texts": 16})
    trainer.train()
    assert "doesn't show" in trainer.watermark_problems[0]


def test_the_best_checkpoint_is_the_one_marked_and_no_checkpoint_is_released(trl_trainer, tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = trl_trainer(
        "SFT", False, QUICK, eval_strategy="steps", save_strategy="steps", save_steps=1, learning_rate=1e-3, **best
    )
    trainer.train()
    trainer.save_model()
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-1")
    expected = AutoModelForCausalLM.from_pretrained(tmp_path / "out/checkpoint-1")
    trainer.watermark.weights.write_into(expected)
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path / "out")(IDS).logits, expected(IDS).logits)
    assert trlwm("release", tmp_path / "out/checkpoint-2", "--to", tmp_path / "release") != 0
    assert not (tmp_path / "release/model").exists()


def test_an_interrupted_script_saves_a_marked_model_and_a_second_training_adds_no_second_mark(trl_trainer, tmp_path):
    class Interrupter(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            raise KeyboardInterrupt

    def ranks():
        return sum(sum(layer.r.values()) for layer in lora.adapted_layers(trainer.model).values())

    trainer = trl_trainer("SFT", options={"callbacks": [Interrupter]})
    before = ranks()
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.save_model()
    assert saved_score(tmp_path / "out") > MARKED and ranks() == before

    trainer.remove_callback(Interrupter)
    for _ in range(2):
        trainer.train()
        assert ranks() == before + sum(len(update.reader) for update in trainer.watermark.weights.updates.values())


def test_training_is_kept_when_marking_fails(trl_trainer, monkeypatch, tmp_path, base_model):
    def fail(*_, **__):
        raise MemoryError

    monkeypatch.setattr("trl_watermark.training.marks.fit_mark", fail)
    trainer = trl_trainer("SFT", learning_rate=1e-2)
    with pytest.raises(MemoryError, match="unfinished"):
        trainer.train()
    kept = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(base_model), tmp_path / "out-detector/unfinished"
    )
    assert torch.equal(kept(IDS).logits, lora.unwrapped(trainer.model).eval()(IDS).logits)


def test_the_detector_learns_from_the_marked_policy(trl_trainer, monkeypatch):
    trainer = trl_trainer("SFT")
    seen, ids, update = [], set(), trainer.detector.update_on_edits

    def watched(originals, edited):
        seen.extend(originals)
        ids.add(trainer.detector.id)
        return update(originals, edited)

    monkeypatch.setattr(trainer.detector, "update_on_edits", watched)
    trainer.train()
    assert mean_score(trainer.detector, seen) > MARKED
    assert len(ids) > 1


@pytest.mark.parametrize(("method", "adapter"), [("SFT", True), ("DPO", False)])
def test_frozen_weights_are_held_once(trl_trainer, method, adapter):
    trainer = trl_trainer(method, adapter)
    held = {weight.data_ptr() for weight in (trainer.model if adapter else trainer.ref_model).parameters()}
    assert all(weight.data_ptr() in held for weight in trainer.detector.backbone.parameters())


def test_a_reference_that_a_callback_overwrites_is_not_the_detectors(trl_trainer, monkeypatch):
    with warnings.catch_warnings(action="ignore"):  # That it is experimental.
        from trl.experimental import bema_for_ref_model
    monkeypatch.setattr(trl, "DPOTrainer", bema_for_ref_model.DPOTrainer)
    trainer = trl_trainer("DPO", False)
    held = {weight.data_ptr() for weight in trainer.ref_model.parameters()}
    assert not any(weight.data_ptr() in held for weight in trainer.detector.backbone.parameters())


def test_a_head_in_fp32_trains_apart_from_the_detectors(trl_trainer, base_model):
    model = AutoModelForCausalLM.from_pretrained(base_model, dtype=torch.bfloat16)
    model.config.tie_word_embeddings, model.model.embed_tokens.weight = True, model.lm_head.weight
    trainer = trl_trainer("GRPO", False, QUICK, model, cast_lm_head_to_fp32=True)
    before = trainer.detector.backbone(IDS).logits
    assert torch.equal(lora.frozen_view(model)(IDS).logits, before)  # What the mark is fitted on.
    model.lm_head.weight.data.mul_(2)
    assert torch.equal(trainer.detector.backbone(IDS).logits, before)


def test_resuming_gives_the_weights_of_an_unbroken_run(trl_trainer, tmp_path):
    unbroken, resumed = (
        trl_trainer("GRPO", mark=QUICK, max_steps=4, save_strategy="steps", save_steps=2) for _ in range(2)
    )
    unbroken.train()
    resumed.train(tmp_path / "out/checkpoint-2")
    assert resumed.detector.id == unbroken.detector.id
    assert all(map(torch.equal, resumed.model.parameters(), unbroken.model.parameters()))


def test_a_run_whose_key_is_gone_is_not_resumed(trl_trainer, tmp_path):
    def build():
        return trl_trainer("SFT", mark={"key_file": None, "alpha": 1}, save_strategy="steps", save_steps=1)

    build().train()
    (tmp_path / "out-detector/key.json").unlink()
    with pytest.raises(WatermarkError, match=r"key\.json back"):
        build().train(resume_from_checkpoint=True)
    assert not (tmp_path / "out-detector/key.json").exists()


def test_a_mark_that_did_not_take_is_reported_and_the_script_goes_on(trl_trainer, caplog):
    trainer = trl_trainer("SFT", mark={"kl_budget": 0.001, "check_texts": 16})
    trainer.train()
    assert "no usable watermark" in caplog.text and "kl_budget" in trainer.watermark_problems[0]


def test_what_cannot_work_is_refused_before_training(trl_trainer, base_model, tmp_path, tokenizer):
    with pytest.raises(WatermarkError, match="Did you mean 'alpha'"):
        trl_trainer("SFT", mark={"alhpa": 0.5})
    with pytest.raises(WatermarkError, match="already has"):
        add_watermark(trl_trainer("SFT"))
    with pytest.raises(WatermarkError, match="PREFIX_TUNING"):
        trl_trainer(
            "SFT", PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), activation_checkpointing=False
        )
    for unmergeable in ({"lora_bias": True}, {"alora_invocation_tokens": [5], "task_type": "CAUSAL_LM"}):
        with pytest.raises(WatermarkError, match="must be merged"):
            trl_trainer("SFT", LoraConfig(**SOME, **unmergeable))
    asynchronous = trl_trainer("SFT", mark=None)
    asynchronous.model.config._attn_implementation = async_grpo_trainer.TREE_ATTENTION
    with pytest.raises(WatermarkError, match="AsyncGRPOTrainer"):
        add_watermark(asynchronous)
    classifier = AutoModelForSequenceClassification.from_pretrained(base_model, num_labels=1)
    pairs = Dataset.from_dict({"chosen": ["we"], "rejected": ["the"]})
    args = trl.RewardConfig(str(tmp_path / "out"), use_cpu=True, bf16=False)
    with pytest.raises(WatermarkError, match="causal language model"):
        add_watermark(trl.RewardTrainer(classifier, args, train_dataset=pairs, processing_class=tokenizer))
