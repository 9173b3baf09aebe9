"""The command line itself: its flags, help, completion and exit statuses."""

import os
import shlex
import subprocess
import sys
from functools import wraps
from pathlib import Path

import pytest
from typer.main import get_command

from trl_watermark.cli.flags import given
from trl_watermark.cli.main import COMMANDS, build_app, main
from trl_watermark.errors import WatermarkError

RELEASED_FLAGS = {
    "align": "alpha model dataset reward-model reward-label detector code attack recipe output key-file max-steps seed "
    "resume",
    "detect": "text fpr also pool model samples json csv",
    "evaluate": "output recipe texts tokens full-length prompts domain negatives attack baseline finetune-texts",
    "release": "to repo private detector-repo publish-detector overwrite dry-run name contact license texts tokens "
    "other-model negatives report",
    "verify": "detector",
    "serve": "also host port fpr scores no-scores rate-limit",
    "reward": "dataset model output epochs learning-rate lora-rank batch-size max-length max-pairs",
}


def replace(monkeypatch, name, body):
    """Keep a command's flags, and run `body` in its place."""
    monkeypatch.setattr(COMMANDS[name], "run", wraps(COMMANDS[name].run)(body))


def python(code, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONWARNINGS"} | variables
    code = f"import sys\nfrom trl_watermark.cli.main import COMMANDS, main\n{code}"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment, check=True)


@pytest.mark.parametrize("name", RELEASED_FLAGS)
def test_released_flags_stay(name):
    params = get_command(build_app()).commands[name].params
    flags = {flag for param in params for flag in (*param.opts, *param.secondary_opts)}
    assert {f"--{flag}" for flag in RELEASED_FLAGS[name].split()} <= flags


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("detect run a --text x - --text=-y --also b c\udcff", [["a", "-", "c\udcff"], ["x", "-y"], ["b"]]),
        ("detect run --fp 1e-6 -- --odd.txt", [1e-6, ["--odd.txt"]]),
        ("align --out here --seed -3 --attack a:1 --attack b:2", [Path("here"), -3, ["a:1", "b:2"]]),
        ("evaluate run --baseline kgw --baseline no-ft", [["kgw", "no-ft"]]),
    ],
    ids=range(4),
)
def test_flags_repeat_shorten_and_mix_with_files(monkeypatch, line, values):
    seen = {}
    replace(monkeypatch, line.split()[0], lambda **flags: seen.update(flags))
    assert main(line.split()) == 0
    assert [value for value in values if value not in seen.values()] == []


def test_only_typed_flags_are_laid_over_a_recipe(monkeypatch):
    seen = {}
    replace(monkeypatch, "evaluate", lambda context, **flags: seen.update(given(context, "folder")))
    assert main(["evaluate", "run", "--tokens", "5"]) == 0
    assert seen == {"tokens": 5}


@pytest.mark.parametrize("name", COMMANDS)
def test_the_examples_in_the_help_parse(name, monkeypatch, capsys):
    assert main([name, "-h"]) == 0
    assert "Examples" in capsys.readouterr().out
    replace(monkeypatch, name, lambda **flags: None)
    for example in COMMANDS[name].EXAMPLES:
        assert main(shlex.split(example.split("trlwm ")[1])) == 0, example


def test_help_and_mistaken_flags_load_no_heavy_library():
    mistakes = ["", "algin", "align --alpha 2", "align --alpha nan", "align --re x", "align --max-steps 0"]
    mistakes += ["detect run --fpr 0", "detect run --fpr nan", "detect run --json --csv", "serve run --port 70000"]
    mistakes += ["release run", "release run --to a --repo b/c", "evaluate run --baseline other", "verify"]
    result = python(
        f"assert [main(line.split()) for line in {mistakes}] == [2] * {len(mistakes)}\n"
        "assert not any(main([name, '--help']) for name in COMMANDS)\nprint(*sys.modules)"
    )
    assert not {"torch", "numpy", "transformers", "fastapi", "uvicorn"} & set(result.stdout.splitlines()[-1].split())


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [(WatermarkError("No\x1b."), 1, "trlwm: error: No\\x1b.\n"), (KeyboardInterrupt(), 130, "trlwm: interrupted.\n")],
)
def test_a_failure_is_one_line_and_a_status(monkeypatch, capsys, error, status, message):
    def fail(**flags):
        raise error

    replace(monkeypatch, "verify", fail)
    assert main(["verify", "release"]) == status
    assert capsys.readouterr().err == message


def test_the_shell_completes_commands_and_flags():
    for words, expected in (("trlwm ali", "align"), ("trlwm align --reward-m", "--reward-model")):
        variables = {"COMP_WORDS": words, "COMP_CWORD": str(words.count(" ")), "_TRLWM_COMPLETE": "complete_bash"}
        assert python("main([])", **variables).stdout.split() == [expected]


def test_library_warnings_are_hidden_unless_asked_for():
    code = """
import logging, warnings
from trl_watermark.cli.terminal import own_messages_only
with own_messages_only():
    warnings.simplefilter("always")
    warnings.warn("deprecated")
    logging.getLogger("library").warning("slow")
    logging.getLogger("library").error("broken")
    logging.getLogger("trl_watermark.runs").warning("ours")
"""
    assert python(code).stderr.split() == ["broken", "ours"]
    assert {"deprecated", "slow"} <= set(python(code, PYTHONWARNINGS="default").stderr.split())
