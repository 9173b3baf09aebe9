"""Real processes: two under `accelerate launch`, and one that is killed."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from tiny import MARKED, trlwm

from trl_watermark import Detector

CASES = {"ddp-lora": "Distributed", "ddp-full": "Distributed", "ddp-sft-lora": "Distributed"}
CASES |= {"fsdp-lora": "FSDP", "fsdp-full": "FSDP", "fsdp-sft-lora": "FSDP"}


def launch(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # Without MPI, only the multi-GPU launcher starts several processes. They run on the CPU all the same.
    command = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", 2]
    command += ["--main_process_port", port, *arguments]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr[-6000:]
    return result.stdout


@pytest.fixture(scope="module")
def launched(tmp_path_factory, base_model):
    folder = tmp_path_factory.mktemp("processes")
    launch(Path(__file__).parents[1] / "two_processes.py", base_model, folder, *CASES)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_two_processes_share_one_detector_and_resume_exactly(launched, case):
    first, second = (json.loads((launched / f"{case}-{rank}.json").read_text()) for rank in range(2))
    assert first == second
    assert first["resumed"] == first["unbroken"]
    assert first["score"] > MARKED
    assert first["wrapper"].startswith(CASES[case])
    assert Detector.from_pretrained(launched / case).id == first["resumed"][0]


def test_align_runs_in_two_processes(strong_recipe, tmp_path):
    output = launch("-m", "trl_watermark", "align", "--recipe", strong_recipe, "--output", tmp_path / "run")
    assert output.count("Next:") == 1
    assert json.loads((tmp_path / "run/log.json").read_text())["log"][-2]["episode"] == 4 * 2 * 16


KILLER = """
import os, signal, sys
from trl_watermark.cli.main import main
def watch(event, arguments):
    if event in ("open", "os.rename") and any(sys.argv[1] in str(path) for path in arguments[:2]):
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(watch)
main(sys.argv[2:])
"""


def test_a_run_killed_while_saving_resumes_to_the_same_weights(run, recipe, tmp_path):
    flags = ["align", "--recipe", recipe, "--key-file", run.parent / "run.key", "--output", tmp_path / "run"]
    for moment, resume in (("checkpoint-4/tokenizer", []), ("detector/detector.json", ["--resume"])):
        killed = subprocess.run([sys.executable, "-c", KILLER, moment, *flags, *resume], capture_output=True, text=True)
        assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert trlwm(*flags, "--resume") == 0
    assert (tmp_path / "run/model/model.safetensors").read_bytes() == (run / "model/model.safetensors").read_bytes()
    assert Detector.from_pretrained(tmp_path / "run").id == Detector.from_pretrained(run).id
