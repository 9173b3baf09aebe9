"""`trlwm release --detector`, for a model that other tools have changed."""

import shutil
from pathlib import Path

import pytest
import torch
from tiny import trlwm
from transformers import AutoModelForCausalLM, AutoTokenizer

from trl_watermark.release.card import DetectorCard

STORED = Path(__file__).parents[1] / "fixtures/stored-0.1"


@pytest.fixture
def release(tmp_path):
    def run(model, detector):
        flags = ["--texts", 16, "--tokens", 96, "--other-model", STORED / "base"]
        return trlwm("release", model, "--detector", STORED / detector, "--to", tmp_path / "to", *flags)

    return run


@pytest.mark.parametrize("detector", ["finished", "released/detector"])
def test_a_converted_model_is_released_and_its_card_says_so(release, tmp_path, detector):
    source = STORED / "finished/model"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(source), AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens(["<tool>"])
    model.resize_token_embeddings(len(tokenizer))
    model.to(torch.float16).save_pretrained(tmp_path / "converted", max_shard_size="30KB")
    tokenizer.save_pretrained(tmp_path / "converted")
    assert release(tmp_path / "converted", detector) == 0
    assert trlwm("verify", tmp_path / "to/model", "--detector", STORED / "finished") == 0
    stages = DetectorCard.load(tmp_path / "to/model/detector_card.json").training.all_stages
    assert [(stage.alpha, stage.method == "other tools") for stage in stages] == [(0.5, False), (1, True)]


def test_a_model_that_lost_the_mark_an_adapter_and_another_vocabulary_are_refused(release, tmp_path, capsys):
    other = shutil.copytree(STORED / "finished/model", tmp_path / "other")
    (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text().replace('"the"', '"thee"'))
    causes = {STORED / "base": "doesn't show", STORED / "adapter": "no merged model", other: "another vocabulary"}
    for model, cause in causes.items():
        assert release(model, "finished") == 1
        assert cause in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["other"]
