"""`trlwm mark`, alone and as one stage among several."""

import json
import shutil
from contextlib import redirect_stdout

import pytest
import safetensors.torch
import torch
from tiny import TEST_KEY, mean_score, texts_of, trlwm
from transformers import AutoModelForCausalLM

from trl_watermark import Detector
from trl_watermark.detectors.key import Key
from trl_watermark.evaluation.quality import KL
from trl_watermark.evaluation.report import Report
from trl_watermark.evaluation.subject import MARK_ONLY
from trl_watermark.marking.strength import Strength
from trl_watermark.release.card import DetectorCard
from trl_watermark.runs import mark as job
from trl_watermark.runs.folder import Run
from trl_watermark.runs.opening import subject_of


@pytest.fixture(scope="module")
def mark(tmp_path_factory, recipe):
    folder = tmp_path_factory.mktemp("mark")
    settings = f"dataset: {recipe.parent / 'prompts.txt'}\ncheck_texts: 16\ndetector_settings: {{num_fit_texts: 32}}\n"
    (folder / "quick.yaml").write_text(settings)
    return lambda model, output, *flags: trlwm(
        "mark", model, "--output", output, "--recipe", folder / "quick.yaml", *flags
    )


@pytest.fixture(scope="module")
def checked():
    """What the first closing check was given."""
    return {}


@pytest.fixture(scope="module")
def marked(tmp_path_factory, mark, base_model, checked):
    def spy(run, saved, unmarked, tokenizer, detector, real=job.closing_check):
        checked.update(saved=saved, unmarked=unmarked, backbone=detector.backbone)
        return real(run, saved, unmarked, tokenizer, detector)

    folder = tmp_path_factory.mktemp("marked")
    TEST_KEY.save(folder / "test.key")
    with pytest.MonkeyPatch.context() as patch, (folder / "out.txt").open("w") as out, redirect_stdout(out):
        patch.setattr(job, "closing_check", spy)
        assert mark(base_model, folder / "run", "--key-file", folder / "test.key") == 0
    return folder / "run"


@pytest.fixture(scope="module")
def released(marked, base_model):
    assert trlwm("release", marked, "--to", marked.parent / "release", "--other-model", base_model) == 0
    return marked.parent / "release"


def kl(run):
    return next(figure.value for figure in Report.load(run / "report.json").figures if figure.name == KL)


def test_the_saved_model_is_marked_and_its_key_apart(marked, base_model):
    detector = Detector.from_pretrained(marked)
    assert mean_score(detector, texts_of(marked / "model", 16)) > 2.5
    assert abs(mean_score(detector, texts_of(base_model, 16))) < 1.5
    assert (marked / "detector").stat().st_mode & 0o077 == 0
    assert not any(TEST_KEY.secret.hex().encode() in path.read_bytes() for path in (marked / "model").iterdir())
    assert "p ≤ 0.001" in next(line for line in (marked.parent / "out.txt").read_text().splitlines() if "p ≤" in line)


def test_the_check_compares_the_files_with_the_start_in_one_copy_of_the_unchanged_weights(marked, base_model, checked):
    before, after = (safetensors.torch.load_file(f / "model.safetensors") for f in (base_model, marked / "model"))
    assert checked["backbone"] is checked["unmarked"]
    for name in before:
        saved, unmarked = (checked[which].get_parameter(name) for which in ("saved", "unmarked"))
        assert torch.equal(saved, after[name]) and torch.equal(unmarked, before[name])
        assert (saved.data_ptr() == unmarked.data_ptr()) == torch.equal(before[name], after[name])


def test_a_base_model_that_has_a_template_is_marked_and_read_as_a_base_model(mark, marked, base_model, tmp_path):
    assert mark(base_model, tmp_path / "run", "--no-chat", "--key-file", marked.parent / "test.key") == 0
    runs = (tmp_path / "run", marked)
    assert [bool(Detector.from_pretrained(run).reader.opening) for run in runs] == [False, True]
    sharpenings = [Strength.of(0.5, is_chat).sharpening for is_chat in (False, True)]
    assert [subject_of(Run(run)).training.sharpening for run in runs] == pytest.approx(sharpenings)
    assert (tmp_path / "run/model/chat_template.jinja").exists()


def test_its_release_verifies_and_claims_no_training(released):
    assert trlwm("verify", released) == 0
    training = DetectorCard.load(released / "model/detector_card.json").training
    assert (training.method, training.reward_model, training.stages) == (MARK_ONLY, None, [])


def test_a_model_with_our_detector_beside_it_is_topped_up_and_not_marked_twice(mark, marked, tmp_path):
    assert mark(marked / "model", tmp_path / "second") == 0
    assert Detector.from_pretrained(tmp_path / "second").id == Detector.from_pretrained(marked).id
    assert kl(tmp_path / "second") == pytest.approx(kl(marked), rel=0.35)  # Both are from the unmarked model.
    assert [stage.method for stage in subject_of(Run(tmp_path / "second")).training.all_stages] == [MARK_ONLY] * 2


def test_align_continues_the_mark_through_fine_tuning(marked, recipe, base_model, words, tmp_path):
    rows = [{"prompt": " ".join(words[i : i + 3]), "completion": " we the people"} for i in range(80)]
    (tmp_path / "d.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = recipe.read_text().replace("check_texts: 32", "check_texts: 16")
    (tmp_path / "r.yaml").write_text(settings + "sft: {steps: 2, learning_rate: 1e-4}\n")
    flags = ["--model", marked / "model", "--dataset", tmp_path / "d.jsonl", "--max-steps", 1]
    assert trlwm("align", "--recipe", tmp_path / "r.yaml", *flags, "--output", tmp_path / "second") == 0
    assert Detector.from_pretrained(tmp_path / "second").id == Detector.from_pretrained(marked).id
    assert 0.6 * kl(marked) < kl(tmp_path / "second") < 2 * kl(marked)  # The same mark twice would cost four times.
    subject = subject_of(Run(tmp_path / "second"))
    assert [stage.method for stage in subject.training.all_stages] == [MARK_ONLY, "PPO"]
    assert (subject.starting_model, subject.starting_model_name) == (None, str(base_model))


def test_the_first_detector_catches_a_second_version_of_another_descent(mark, marked, base_model, tokenizer, tmp_path):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(base_model, dtype=torch.bfloat16)
    for weight in model.model.layers.parameters():
        weight.data += 0.005 * torch.randn_like(weight)
    model.save_pretrained(tmp_path / "v2")
    tokenizer.save_pretrained(tmp_path / "v2")
    assert mark(tmp_path / "v2", tmp_path / "second", "--same-as", marked, "--dtype", "float32") == 0
    assert mean_score(Detector.from_pretrained(marked), texts_of(tmp_path / "second/model", 16)) > 2.5
    subject = subject_of(Run(tmp_path / "second"))
    assert (subject.starting_model, subject.training.stages) == (str(tmp_path / "v2"), [])
    stored = safetensors.torch.load_file(tmp_path / "second/model/model.safetensors")
    assert {tensor.dtype for tensor in stored.values()} == {torch.bfloat16}
    assert json.loads((tmp_path / "second/model/config.json").read_text())["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{base} --alpha 1", "leaves no watermark"),
        ("{base} --device abacus", "The device 'abacus' can't be used"),
        ("{base} --device cuda:99", "The device 'cuda:99' can't be used"),
        ("{base} --key-file out/model/key.json", "would leak the key"),
        ("{base} --dataset absent.jsonl", "absent.jsonl"),
        ("{base} --same-as {base}", "holds no detector"),
        ("{marked}", "is a run"),
        ("adapter", "holds an adapter"),
        ("{marked}/model --same-as {aligned}", "already carries a watermark, and not that of"),
        ("{marked}/model --key-file other.key", "holds another key"),
        ("downloaded", "already carries a watermark. Set same_as"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_named_and_nothing_is_written(
    mark, line, message, base_model, marked, released, run, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(released / "model", "downloaded")
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/adapter_config.json").write_text("{}")
    Key.generate().save(tmp_path / "other.key")
    model, *flags = line.format(base=base_model, marked=marked, aligned=run).split()
    assert mark(model, "out", *flags) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not list(tmp_path.glob("out/[!.]*"))


def test_a_marks_run_is_neither_replaced_nor_resumed(mark, marked, base_model, capsys):
    assert mark(base_model, marked) == 1
    assert "holds another run" in capsys.readouterr().err
    assert trlwm("align", "--resume", "--output", marked) == 1
    assert "nothing to resume" in capsys.readouterr().err
