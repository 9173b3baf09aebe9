"""What a release stored must open in every later one. Add fixtures for new versions, and never rewrite these."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from tiny import trlwm
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from trl_watermark import Detector, add_watermark
from trl_watermark.evaluation.report import Report
from trl_watermark.release.card import DetectorCard

FIXTURES = Path(__file__).parent / "fixtures"
EXPECTED = json.loads((FIXTURES / "stored-0.1/expected.json").read_text(encoding="utf-8"))
TEXTS = EXPECTED["texts"]  # Three by the finished run's model, then two by a person.


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """All that `record_stored.py` made, as if it had been made in the working directory."""
    folder = shutil.copytree(FIXTURES / "stored-0.1", tmp_path / "stored")
    for path in folder.rglob("*.json"):
        path.write_bytes(path.read_bytes().replace(b"<folder>", folder.as_posix().encode()))
    monkeypatch.chdir(folder)
    return folder


def assert_verdicts(detector, texts, expected):
    for result, row in zip(detector.detect(texts, fpr=0.1), expected, strict=True):
        assert (result.verdict, result.num_scored_tokens) == (row["verdict"], row["num_scored_tokens"])
        assert result.score == pytest.approx(row["score"], abs=1e-3)
        assert result.p_value == pytest.approx(row["p_value"], rel=1e-2)


@torch.no_grad()
def losses(folder):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    encoded = [tokenizer(text, return_tensors="pt").input_ids for text in TEXTS]
    return [model(ids, labels=ids).loss.item() for ids in encoded]


def assert_same(model_folder, detector_folder, name):
    detector = Detector.from_pretrained(detector_folder)
    assert detector.id == EXPECTED[name]["detector_id"]
    assert_verdicts(detector, TEXTS, EXPECTED[name]["verdicts"])
    assert losses(model_folder) == pytest.approx(EXPECTED[name]["losses"], abs=1e-3)


def assert_alike(model_folder, detector_folder, name, loss_tolerance):
    """Further steps sample texts, and those vary with the machine."""
    scores = [result.score for result in Detector.from_pretrained(detector_folder).detect(TEXTS)]
    assert scores == pytest.approx([row["score"] for row in EXPECTED[name]["verdicts"]], abs=0.3)
    assert losses(model_folder) == pytest.approx(EXPECTED[name]["losses"], abs=loss_tolerance)


@pytest.mark.parametrize("name", ["keyed-1", "classifier-1"])
def test_a_stored_detector_keeps_its_id_and_verdicts(name):
    expected = json.loads((FIXTURES / f"{name}.json").read_text())
    detector = Detector.from_pretrained(FIXTURES / name)
    assert detector.id == json.loads((FIXTURES / name / "detector.json").read_text())["id"]
    assert_verdicts(detector, [row["text"] for row in expected], expected)


def test_a_stored_sequential_detector_splits_sentences_as_it_did():
    detector, expected = Detector.from_pretrained(FIXTURES / "stored-0.1/sequential"), EXPECTED["sequential"]
    assert detector.id == expected["detector_id"]
    assert_verdicts(detector, expected["texts"], expected["verdicts"])


@pytest.mark.parametrize("path", ["card-1.json", "stored-0.1/released/model/detector_card.json"])
def test_a_stored_card_opens_whole(path):
    def without_additions(loaded, original):
        if isinstance(original, dict):
            return {name: without_additions(loaded[name], value) for name, value in original.items()}
        return list(map(without_additions, loaded, original, strict=True)) if isinstance(original, list) else loaded

    original = json.loads((FIXTURES / path).read_bytes())
    del original["format"], original["version"]
    assert without_additions(DetectorCard.load(FIXTURES / path).model_dump(), original) == original


def test_a_stored_release_verifies_and_detects(stored):
    assert trlwm("verify", "released") == 0
    assert trlwm("verify", "released/model", "--detector", "finished") == 0
    assert_same("released/model", "released", "run after 4 steps")


def test_a_stored_run_is_released_with_its_evaluation(stored):
    assert_same("finished/model", "finished", "run after 4 steps")
    assert Report.load(stored / "finished/report.json").detector_id == EXPECTED["run after 4 steps"]["detector_id"]
    assert trlwm("release", "finished", "--to", "again", "--other-model", "base") == 0
    assert trlwm("verify", "again", "--detector", "released") == 0
    card = DetectorCard.load(stored / "again/model/detector_card.json")
    evaluated = Report.load(stored / "finished/evaluation/report.json").figures
    (only_evaluated,) = (f for f in evaluated if f.name.startswith("signal, as a share"))
    assert only_evaluated.value in [figure.value for figure in card.figures]


def test_a_stored_evaluation_goes_on_from_its_cache(stored):
    def kl():
        (value,) = {f.value for f in Report.load(stored / "finished/evaluation/report.json").figures if f.name == name}
        return value

    name = "KL from the starting model, nats a token"
    # Texts that were written again could be the same, so the cached ones are made to stand out.
    for path in stored.glob("finished/evaluation/cache/*.json"):
        entry = json.loads(path.read_bytes())
        if entry["description"] == "Writing: this model":
            entry["value"]["kl"] = [2 * nats for nats in entry["value"]["kl"]]
            path.write_text(json.dumps(entry))
    before = kl()
    assert trlwm("evaluate", "finished", "--recipe", "suite.yaml") == 0
    assert kl() == pytest.approx(2 * before)


def test_a_stored_adapter_is_released(stored):
    assert trlwm("release", "adapter", "--to", "again", "--texts", 16, "--tokens", 96, "--other-model", "base") == 0
    assert_same("again/model", "again", "trainer after 4 steps")


def test_an_interrupted_run_has_the_weights_and_detector_that_it_had(stored):
    settings = json.loads((stored / "interrupted/run.json").read_bytes())
    settings["training"]["max_steps"] = 2
    (stored / "interrupted/run.json").write_text(json.dumps(settings))
    assert trlwm("align", "--resume", "--output", "interrupted") == 0
    assert_same("interrupted/model", "interrupted", "run after 2 steps")


def test_an_interrupted_run_trains_on(stored):
    assert trlwm("align", "--resume", "--output", "interrupted") == 0
    assert_alike("interrupted/model", "interrupted", "run after 4 steps", loss_tolerance=0.05)
    assert losses("interrupted/model") != pytest.approx(EXPECTED["run after 2 steps"]["losses"], abs=1e-4)


def resume_trainer(max_steps):
    """The script of `record_stored.py`, run again."""
    settings = {"learning_rate": 1e-3, "save_steps": 2, "use_cpu": True, "bf16": False, "disable_tqdm": True}
    trainer = SFTTrainer(
        "base",
        SFTConfig("trainer", max_steps=max_steps, **settings),
        train_dataset=Dataset.from_dict({"text": Path("prompts.txt").read_text().splitlines()}),
        peft_config=LoraConfig(r=2, target_modules=["q_proj", "v_proj"]),
    )
    add_watermark(trainer, key_file="test.key", kl_budget=0.4, check_texts=0, detector_settings={"num_fit_texts": 32})
    trainer.train(resume_from_checkpoint=True)
    trainer.save_model()
    trainer.save_merged("merged")
    assert trainer.state.global_step == max_steps


def test_an_interrupted_trainer_has_the_weights_and_detector_that_it_had(stored):
    resume_trainer(max_steps=2)
    assert_same("merged", "trainer", "trainer after 2 steps")


def test_an_interrupted_trainer_trains_on(stored):
    resume_trainer(max_steps=4)
    assert_alike("merged", "trainer", "trainer after 4 steps", loss_tolerance=0.05)
