"""Writes that are whole or absent."""

from pathlib import Path

import pytest
import safetensors.torch
import torch
from full_disk import disk_with_room_for

from trl_watermark import WatermarkError
from trl_watermark.files import replacing

WRITERS = {
    "python": lambda path, _: path.write_bytes(bytes(10_000)),
    "torch": lambda path, _: torch.save(torch.zeros(10_000), path),
    "safetensors": lambda path, _: safetensors.torch.save_file({"a": torch.zeros(10_000)}, path),
    "tokenizers": lambda path, tokenizer: tokenizer.save_pretrained(path),
}


@pytest.mark.parametrize("library", WRITERS)
def test_a_full_disk_is_named_and_the_old_file_stays(tmp_path, tokenizer, library):
    (tmp_path / "file").write_text("old")
    with (
        pytest.raises(WatermarkError, match="disk full"),
        disk_with_room_for(2000),
        replacing(tmp_path / "file") as draft,
    ):
        WRITERS[library](draft, tokenizer)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_another_error_is_not_blamed_on_the_disk(tmp_path):
    with pytest.raises(RuntimeError), replacing(tmp_path / "file"):
        torch.zeros(2) @ torch.zeros(3)


@pytest.mark.parametrize("failing", [{2}, {2, 3}])
def test_a_rename_that_fails_never_costs_the_old_folder(tmp_path, monkeypatch, failing):
    def replace(source, target, real=Path.replace, calls=iter(range(1, 9))):  # noqa: B008
        if next(calls) in failing:
            raise PermissionError
        return real(source, target)

    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/precious").write_text("old")
    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(PermissionError), replacing(tmp_path / "folder") as draft:
        draft.mkdir()
    (kept,) = tmp_path.glob("*/precious")
    assert (kept.parent.name == "folder") == (failing == {2})


def test_a_file_never_replaces_a_folder(tmp_path):
    (tmp_path / "folder/precious").mkdir(parents=True)
    with pytest.raises(IsADirectoryError), replacing(tmp_path / "folder") as draft:
        draft.write_text("new")
    assert (tmp_path / "folder/precious").exists()
