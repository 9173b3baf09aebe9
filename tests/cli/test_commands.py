import io
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from tiny import texts_of, trlwm

from trl_watermark import Detector
from trl_watermark.detectors.key import Key

TRLWM = Path(sys.executable).with_name("trlwm")


def test_detect_gives_pythons_results_in_order(run, detector, tmp_path, capsys):
    texts = [*texts_of(run / "model", 3), "we"]
    (tmp_path / "a.txt").write_text(texts[0])
    (tmp_path / "b.jsonl").write_text(json.dumps({"id": 7, "text": texts[1]}) + "\n" + json.dumps({"text": texts[2]}))
    assert trlwm("detect", run, tmp_path / "a.txt", tmp_path / "b.jsonl", "--text", "we", "--json") == 0
    results = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [result["id"] for result in results] == [f"{tmp_path}/a.txt", 7, f"{tmp_path}/b.jsonl:2", "text:1"]
    assert [result["p_value"] for result in results] == [result.p_value for result in detector.detect(texts)]


def test_detect_speaks_plainly_and_sends_no_control_codes(run, base_model, tmp_path, capsys, monkeypatch):
    (tmp_path / "t.jsonl").write_text(json.dumps({"id": "\x1b[2J", "text": "we the people"}))
    (tmp_path / "start.txt").write_text(max(texts_of(base_model, 4), key=len))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(" ".join(texts_of(run / "model", 8)).encode())))
    assert trlwm("detect", run, "--fpr", "1e-6", tmp_path / "t.jsonl", tmp_path / "start.txt", "-") == 0
    short, unmarked, marked = capsys.readouterr().out.splitlines()
    assert short.startswith("\\x1b[2J: too short to judge")
    assert "no watermark found" in unmarked
    assert marked.startswith("-: WATERMARKED")


def test_detection_imports_no_training_library(run):
    code = (
        f"import sys, trl_watermark as t; t.Detector.from_pretrained({str(run)!r}).detect(['we']); print(*sys.modules)"
    )
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "torch" in modules
    assert not {"trl", "peft"} & set(modules)


def test_a_finished_run_keeps_its_key_apart_and_its_model_fast(run):
    assert {path.name for path in run.glob("[!.]*") if path.is_dir()} == {"model", "detector"}
    assert run.joinpath("detector").stat().st_mode & 0o077 == 0
    assert json.loads((run / "model/config.json").read_text())["use_cache"]
    assert Detector.from_pretrained(run).settings["num_fit_texts"] == 32  # As the recipe says.


def test_an_unusable_watermark_is_an_error(recipe, tmp_path, capsys):
    (tmp_path / "r.yaml").write_text(recipe.read_text() + "head_start: false\n")
    assert trlwm("align", "--recipe", tmp_path / "r.yaml", "--output", tmp_path / "run", "--max-steps", 1) == 1
    assert "no usable watermark" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("kl_bugdet: 1", "Did you mean 'kl_budget'?"),
        ("alpha: 3", "Bad value 3 for alpha: input should be less than or equal to 1"),
        ("alpha: 0\nalpha: 1", "alpha is set twice"),
        ("alpha: " + "[" * 5000, "limit of 16 levels"),
        ("a: &a [1]\nb: [" + "*a, " * 9 + "]", "8 aliases"),
        ("sft: {step: 1}", "Did you mean 'steps'?"),
        ("attacks: [swap]", "Unknown attack"),
        ("alpha: high", "Bad value 'high' for alpha"),
        ("lr_scheduler_type: steep", "steep"),
        ("alpha: [", "not valid YAML"),
        ("alpha: !!python/name:os.system", "not valid YAML"),
        ("dataset: absent.jsonl", "Can't read absent.jsonl"),
        ("model: /absent/model", "Can't load"),
        ("reward_label: happy", "has no label 'happy'"),
        (
            "detector_settings: {num_fit_texts: }",
            "None for the detector's setting num_fit_texts: input should be a valid integer",
        ),
        ("detector_settings: {learning_rate: -1e3}", "learning_rate: input should be greater than or equal to 0"),
        ("detector_settings: words", "Bad value 'words' for detector_settings"),
        ("detector_settings: {size: 1}", "no setting 'size'"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_gets_one_line_and_leaves_the_folder_usable(recipe, tmp_path, capsys, line, message):
    kept = [old for old in recipe.read_text().splitlines() if old.split(":")[0] != line.split(":")[0]]
    (tmp_path / "r.yaml").write_text("\n".join([*kept, line]))
    assert trlwm("align", "--recipe", tmp_path / "r.yaml", "--output", tmp_path / "run") == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not list(tmp_path.glob("run/[!.]*"))


def test_a_runs_folder_is_protected(run, recipe, tmp_path, capsys):
    copy = shutil.copytree(run, tmp_path / "run")
    assert trlwm("align", "--recipe", recipe, "--output", copy) == 1
    assert "holds another run" in capsys.readouterr().err
    assert trlwm("align", "--resume", "--alpha", 0.1, "--output", copy) == 1
    assert "['alpha']" in capsys.readouterr().err
    with FileLock(copy / ".lock"):
        assert trlwm("align", "--resume", "--output", copy) == 1
    assert "Another process" in capsys.readouterr().err


def test_an_interrupted_run_resumes_to_the_same_weights(strong_recipe, tmp_path):
    flags = ["align", "--recipe", strong_recipe, "--max-steps", "12", "--key-file", tmp_path / "my.key", "--output"]
    process = subprocess.Popen([TRLWM, *flags, tmp_path / "broken"], stderr=subprocess.PIPE, text=True)
    while process.poll() is None and not list(tmp_path.glob("broken/checkpoints/*/trainer_state.json")):
        time.sleep(0.02)
    process.send_signal(signal.SIGTERM)
    assert "--resume" in process.communicate()[1]
    assert process.returncode == 130
    assert trlwm("align", "--resume", "--output", tmp_path / "broken") == 0
    assert trlwm(*flags, tmp_path / "whole") == 0
    broken, whole = ((tmp_path / name / "model/model.safetensors").read_bytes() for name in ("broken", "whole"))
    assert broken == whole
    assert Detector.from_pretrained(tmp_path / "broken").key == Key.load(tmp_path / "my.key")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_leaves_the_last_checkpoint_and_says_how_to_go_on(run, recipe, tmp_path, capsys, monkeypatch):
    def save(content, path, real_save=torch.save, **options):
        real_save(content, "/dev/full" if "checkpoint-4" in str(path) else path, **options)

    flags = ["align", "--recipe", recipe, "--key-file", run.parent / "run.key", "--output", tmp_path / "run"]
    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", save)
        assert trlwm(*flags) == 1
    messages = capsys.readouterr().err
    assert "disk full" in messages and "--resume" in messages
    assert trlwm(*flags, "--resume") == 0
    assert (tmp_path / "run/model/model.safetensors").read_bytes() == (run / "model/model.safetensors").read_bytes()


def test_piped_rows_and_conversations_are_read_as_rows(run, capsys, monkeypatch):
    turns = [{"role": "user", "content": "of " * 9}, {"role": "assistant", "content": "we the people"}]
    rows = json.dumps({"messages": turns}) + "\n\n" + json.dumps({"completion": "we the"})
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(rows.encode())))
    assert trlwm("detect", run, "-", "--json") == 0
    results = map(json.loads, capsys.readouterr().out.splitlines())
    assert [(result["id"], result["num_scored_tokens"]) for result in results] == [("-:1", 3), ("-:3", 2)]
