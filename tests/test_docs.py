"""The manual's commands and snippets, with the tiny models and files in place of the named ones."""

import json
import re
import runpy
import shlex
import shutil
from functools import wraps
from pathlib import Path

import pytest
import yaml
from tiny import texts_of, trlwm

from trl_watermark.cli.main import COMMANDS
from trl_watermark.runs.recipe import RewardDefinition

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    return [block for page in PAGES for block in re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


def test_commands_run_or_where_they_need_a_download_or_a_port_parse(run, base_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("run", "run2"):
        shutil.copytree(run, name)
    shutil.copytree(run / "model", "suspect-model")
    texts = texts_of(run / "model", 2)
    for name in ("suspect.txt", "essay.txt", "sample.txt"):
        Path(name).write_text(texts[0])
    Path("posts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    ran = set()
    for line in re.findall(r"\btrlwm (\w.*)", "\n".join(blocks("bash"))):
        words = shlex.split(line, comments=True)
        with monkeypatch.context() as patch:
            if words[0] not in ("detect", "release", "verify") or "OWNER/" in line:
                patch.setattr(COMMANDS[words[0]], "run", wraps(COMMANDS[words[0]].run)(lambda **flags: None))
            else:
                ran.add(words[0])
                words += ["--overwrite", "--other-model", base_model] * (words[0] == "release")
            assert trlwm(*words) == 0, line
    assert ran == {"detect", "release", "verify"}


@pytest.mark.parametrize("index", range(len(blocks("python"))))
def test_python_snippets_run(index, run, base_model, reward_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("run", "run2"):
        shutil.copytree(run, name)
    code = blocks("python")[index].replace("HuggingFaceTB/SmolLM2-135M", str(base_model))
    code = code.replace("distilbert/distilbert-base-uncased-finetuned-sst-2-english", str(reward_model))
    exec(code.replace("max_steps=40", "max_steps=1, use_cpu=True, bf16=False"), {})


def test_the_reference_is_that_of_the_code():
    page = runpy.run_path(str(ROOT / "docs/build_reference.py"))["page"]()
    assert (ROOT / "docs/reference.md").read_text(encoding="utf-8") == page, "Run `python docs/build_reference.py`."


def test_reward_definitions_are_valid():
    assert [RewardDefinition(**yaml.safe_load(block)) for block in blocks("yaml")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}, anchor
