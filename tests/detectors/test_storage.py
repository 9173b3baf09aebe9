"""Where a key is put, and who can get at it there."""

import shutil
import subprocess
from pathlib import Path

import pytest
from full_disk import disk_with_room_for

from trl_watermark import Detector, WatermarkError
from trl_watermark.detectors import storage
from trl_watermark.detectors.key import Key, require_private_place

STORED = Path(__file__).parents[1] / "fixtures/keyed-1"


@pytest.fixture
def stored():
    return Detector.from_pretrained(STORED)


def added_by_git(folder):
    def git(*arguments):
        return subprocess.run(["git", "-C", folder, *arguments], capture_output=True, text=True, check=True).stdout

    git("init")
    git("add", "--all")
    return {name for name in git("ls-files", "-z").split("\0") if name and not name.endswith(".gitignore")}


def is_closed(path):
    return path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("left", [None, [], ["key.json"], ["key.json", "detector.safetensors", "detector.json"]])
def test_a_folder_of_our_own_is_closed_and_ignored_even_if_it_existed(stored, tmp_path, left):
    folder = tmp_path / "detector"
    if left is not None:
        folder.mkdir(0o755)
        for name in left:
            shutil.copy(STORED / name, folder)
    stored.save_pretrained(folder)
    assert is_closed(folder) and is_closed(folder / "detector.safetensors")
    assert added_by_git(tmp_path) == set()


def test_a_users_folder_stays_theirs_and_our_secrets_stay_out_of_git(stored, tmp_path):
    tmp_path.chmod(0o755)
    (tmp_path / "train.py").touch()
    (tmp_path / "notes.log").touch()
    (tmp_path / ".gitignore").write_text("*.log")
    for _ in range(2):
        stored.save_pretrained(tmp_path)
    assert {name for name in added_by_git(tmp_path) if not name.startswith("backbone/")} == {
        "train.py",
        "detector.json",
    }
    assert not is_closed(tmp_path) and is_closed(tmp_path / "key.json") and is_closed(tmp_path / "detector.safetensors")
    assert (tmp_path / ".gitignore").read_text().count("key.json") == 1


def test_a_users_own_backbone_folder_is_not_replaced(stored, tmp_path):
    (tmp_path / "backbone/mine").mkdir(parents=True)
    with pytest.raises(WatermarkError, match=r"would replace .*backbone"):
        stored.save_pretrained(tmp_path)
    assert (tmp_path / "backbone/mine").exists()


@pytest.mark.parametrize("name", ["my.key", "#[a]*.key ", "!line\nbreak\\"])
@pytest.mark.parametrize("exists", [False, True])
def test_a_key_file_in_a_work_tree_stays_out_of_git(tmp_path, name, exists):
    if exists:
        shutil.copy(STORED / "key.json", tmp_path / name)
    (tmp_path / "#a.key").touch()
    Key.load_or_create(tmp_path / name)
    assert added_by_git(tmp_path) == {"#a.key"}


def test_a_key_that_found_no_room_leaves_nothing_in_the_way(tmp_path):
    with pytest.raises(WatermarkError, match="disk full"), disk_with_room_for(100):
        Key.generate().save(tmp_path / "key.json")
    (key := Key.generate()).save(tmp_path / "key.json")
    assert Key.load(tmp_path / "key.json") == key


def test_a_full_disk_leaves_the_detector_that_was_saved_before(stored, tmp_path, monkeypatch):
    def no_room(*arguments, dumps=storage.Format.dumps):
        with disk_with_room_for(0):
            (tmp_path / "spare").write_bytes(dumps(*arguments))

    stored.save_pretrained(tmp_path / "detector")
    saved_id = stored.id
    stored.state["matrix"] = -stored.state["matrix"]
    with monkeypatch.context() as patch, pytest.raises(WatermarkError, match="disk full"):
        patch.setattr(storage.Format, "dumps", no_room)  # The last part to be written.
        stored.save_pretrained(tmp_path / "detector")
    assert Detector.from_pretrained(tmp_path / "detector").id == saved_id


def test_stray_weights_above_make_no_model_folder(tmp_path):
    for stray in ("model.safetensors", "adapter_model.safetensors", "checkpoint-1/model.safetensors"):
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).touch()
    out = tmp_path / "project/out"
    require_private_place(out)
    assert storage.private_folder(out, out) == tmp_path / "project/out-detector"
    (tmp_path / "checkpoint-1/config.json").touch()
    with pytest.raises(WatermarkError, match="leak the key"):
        require_private_place(out)


@pytest.mark.parametrize("is_stray_still_there", [True, False])
def test_a_key_that_stray_weights_sent_elsewhere_is_still_found(tmp_path, is_stray_still_there):
    out = tmp_path / "home/project/out"
    (out / "final").mkdir(parents=True)
    if is_stray_still_there:
        (tmp_path / "home/model.safetensors").touch()
    elsewhere = shutil.copytree(STORED, tmp_path / "home-detector/project/out")
    assert storage.locate(out) == storage.private_folder(out, out) == elsewhere
    assert storage.private_folder(out / "final", out) == elsewhere / "final"
