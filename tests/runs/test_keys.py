"""A run loses neither its key nor its detector, whatever became of its folder before `--resume`."""

import shutil

import pytest
from tiny import trlwm

from trl_watermark import Detector
from trl_watermark.detectors.key import Key
from trl_watermark.runs import keys


@pytest.fixture(scope="module")
def killed_after_saving(tmp_path_factory, recipe):
    """With a key that lies nowhere but in the run."""

    def interrupt(*arguments):
        raise KeyboardInterrupt

    folder = tmp_path_factory.mktemp("killed")
    quick = recipe.read_text().replace("check_texts: 32", "check_texts: 16") + "kl_budget: 0.4\n"
    (folder / "r.yaml").write_text(quick)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(keys, "read_back", interrupt)
        assert trlwm("align", "--recipe", folder / "r.yaml", "--max-steps", 2, "--output", folder / "run") == 130
    return folder / "run"


@pytest.fixture
def killed(killed_after_saving, tmp_path):
    return shutil.copytree(killed_after_saving, tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def refusal(folder, capsys, *flags):
    before = contents(folder)
    assert trlwm("align", "--output", folder, *flags) == 1
    assert contents(folder) == before
    return capsys.readouterr().err.splitlines()[-1]


def test_an_empty_model_folder_is_no_finished_run(killed):
    key = Key.load(killed / "checkpoints-detector/key.json")
    for name in ("model", "detector"):
        shutil.rmtree(killed / name)
    (killed / "model").mkdir()
    assert trlwm("align", "--resume", "--output", killed) == 0
    assert Detector.from_pretrained(killed).key == key
    assert not list(killed.glob("checkpoints*"))


@pytest.mark.parametrize("lost", ["detector.json", "detector.safetensors", "key.json", "backbone/model.safetensors"])
def test_checkpoints_stay_until_the_whole_detector_reads_back(killed, lost, capsys):
    (killed / "detector" / lost).unlink()
    assert "checkpoints are kept" in refusal(killed, capsys, "--resume")


def test_checkpoints_stay_if_the_detector_has_another_key(killed, run, capsys):
    shutil.rmtree(killed / "detector")
    shutil.copytree(run / "detector", killed / "detector")
    assert "another key" in refusal(killed, capsys, "--resume")


def test_the_users_files_in_the_model_folder_stay(killed, capsys):
    (killed / "model/model.safetensors").rename(killed / "model/notes.txt")
    assert "no whole model" in refusal(killed, capsys, "--resume")


def test_a_finished_run_whose_model_was_moved_keeps_its_detector(run, tmp_path, capsys):
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / "model").rename(tmp_path / "published")
    assert "This run finished" in refusal(copy, capsys, "--resume")


def test_a_new_run_leaves_a_key_that_it_finds(recipe, tmp_path, capsys):
    Key.generate().save(tmp_path / "run/checkpoints-detector/key.json")
    assert "checkpoints-detector exists" in refusal(tmp_path / "run", capsys, "--recipe", recipe)
