"""One short run of the main job, on the default model, reward model and corpus."""

import json
import subprocess
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from trl_watermark import Detector
from trl_watermark.data.corpus import corpus_passages
from trl_watermark.detectors.text.tokens import tokenize

RECIPE = """
per_device_train_batch_size: 8
gradient_accumulation_steps: 1
max_steps: 2
check_texts: 16
check_tokens: 64
detector_settings: {num_fit_texts: 12}
"""


def test_align_marks_a_real_model(tmp_path):
    (tmp_path / "short.yaml").write_text(RECIPE)
    # Stronger than the default, so that so small a fit passes so short a check whatever key it draws.
    command = [Path(sys.executable).with_name("trlwm"), "align", "--alpha", "0.01", "--recipe", "short.yaml"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "trlwm detect run" in result.stdout
    assert "warn" not in result.stderr.lower()
    assert len(json.loads((tmp_path / "run/detector/detector.json").read_text())["backbone"]["revision"]) == 40

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run/model")
    prompt = tokenizer(["The old lighthouse keeper"] * 6, return_tensors="pt")
    ids = model.generate(**prompt, do_sample=True, top_k=0, min_new_tokens=128, max_new_tokens=128)
    texts = tokenizer.batch_decode(ids[:, prompt.input_ids.shape[1] :])
    detector = Detector.from_pretrained(tmp_path / "run")
    assert sum(result.score for result in detector.detect(texts)) / 6 > 2.5
    assert sum(result.score for result in detector.detect(corpus_passages("held_out", 6, 100))) / 6 < 1.5
    assert tokenizer.eos_token_id not in tokenize(["a <|endoftext|> b"], detector.tokenizer)[0]
