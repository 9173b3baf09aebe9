"""What a release keeps of the starting model's files, and of the publisher's."""

from pathlib import Path

import pytest

from trl_watermark import WatermarkError
from trl_watermark.release.inheritance import inherit
from trl_watermark.release.readme import Readme

STORED = Path(__file__).parents[1] / "fixtures/stored-0.1"
THEIRS = """\
---
language: [fr]
tags: [chat]
model-index:
- name: Ours
  results:
  - metrics: [{type: accuracy, value: 0.5}]
---
# Notre modèle

Written by us.
"""


def ours(rate):
    results = [{"metrics": [{"type": "watermark_detection", "value": rate}]}]
    metadata = {"license": "mit", "tags": ["trl-watermark"], "model-index": [{"name": "m", "results": results}]}
    return Readme(metadata, f"# m\n\nDetected: {rate} \\1\n\n## Training\n\nPPO\n")


def folder_of(path, files):
    path.mkdir()
    for name, text in files.items():
        (path / name).write_text(text)
    return path


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_publishers_readme_gains_one_section_however_often_it_is_released(tmp_path, encoding, newline):
    path = tmp_path / "README.md"
    path.write_text(THEIRS, encoding, newline=newline)
    Readme.load(path).with_section(ours(0.1)).save(path)
    path.write_text(path.read_text() + "\n## Citation\n")
    Readme.load(path).with_section(ours(0.9)).save(path)
    readme = Readme.load(path)
    headings = [line for line in readme.text.splitlines() if line.startswith("#")]
    assert headings == ["# Notre modèle", "## Watermark", "### Training", "## Citation"]
    assert "Written by us." in readme.text and "0.9 \\1" in readme.text and "Detected: 0.1" not in readme.text
    assert (readme.metadata["language"], readme.tags) == (["fr"], ["chat", "trl-watermark"])
    assert [result["metrics"][0]["value"] for result in readme.metadata["model-index"][0]["results"]] == [0.5, 0.9]


def test_a_readme_of_version_0_1_loses_its_old_figures_and_keeps_what_was_added():
    old = Readme.load(STORED / "released/model/README.md")
    assert "Detected at" in old.text
    new = Readme(old.metadata, old.text + "\n## Citation\n\nCite us.\n").with_section(ours(0.9))
    assert "Detected at" not in new.text and "Cite us." in new.text
    assert new.metadata["model-index"] == ours(0.9).metadata["model-index"]


def test_licences_never_replace_each_other(tmp_path):
    starting = {"LICENSE": "base", "Notice": "n", "license.key": "?", "preprocessor_config.json": "{}"}
    starting = folder_of(tmp_path / "start", starting | {"README.md": "---\nlicense: gemma\n---\nTheir words"})
    model = folder_of(tmp_path / "model", {"LICENSE": "ours"})
    inherited = inherit(model, str(starting), folder_of(tmp_path / "to", {"NOTICE.md": "added later"}), None)
    assert {name: path.read_text() for name, path in inherited.files.items()} == {
        "LICENSE": "ours",
        "STARTING_MODEL_LICENSE": "base",
        "Notice": "n",
        "NOTICE.md": "added later",
        "preprocessor_config.json": "{}",
    }
    assert (inherited.licence, inherited.readme.text) == ({"license": "gemma"}, "")


@pytest.mark.parametrize("name", ["trainer", "adapter"])
def test_a_trainers_own_readme_is_kept_only_on_request(name):
    assert not inherit(STORED / name, "", None, None).readme.text
    assert inherit(STORED / name, "", None, STORED / name / "README.md").readme.text


def test_a_readme_that_peft_has_touched_does_not_call_the_release_an_adapter():
    release = Readme(ours(0.9).metadata | {"library_name": "transformers"}, ours(0.9).text)
    metadata = Readme.load(STORED / "adapter/README.md").with_section(release).metadata
    assert metadata["library_name"] == "transformers" and "base_model" not in metadata


@pytest.mark.parametrize("content", [b"---\nlicense: [\n---\n", "caf\xe9".encode("latin-1")])
def test_a_readme_that_cannot_be_read_is_named(tmp_path, content):
    (tmp_path / "README.md").write_bytes(content)
    with pytest.raises(WatermarkError, match=r"README\.md as a model card"):
        inherit(tmp_path, "", None, None)
