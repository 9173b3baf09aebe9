"""Time a step and peak memory, ours beside TRL's, each in a process of its own.

On a CPU, times are CPU seconds, so that other work on the machine counts for little.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from workloads import SHAPES, TRAINERS, Source, time_training, wall_clock

from trl_watermark.models import default_device, has_fast_bf16

OLD_TRL = "trl==1.12.0"  # The last release with PPO.


def in_own_process(trainer: str, model: str, batches: list[int], tokens: int, steps: int, old_trl: str) -> list[dict]:
    """The figures at each batch size. Only TRL's PPO sees `old_trl`, a wheel or a requirement."""
    with tempfile.TemporaryDirectory() as folder:
        environment, result = dict(os.environ), Path(folder) / "result.json"
        if trainer == "trl":
            install = ["pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", f"{folder}/trl", old_trl]
            subprocess.run([sys.executable, "-m", *install], check=True)
            environment["PYTHONPATH"] = os.pathsep.join([f"{folder}/trl", environment.get("PYTHONPATH", "")])
        flags = ["--model", model, "--batch", *batches, "--tokens", tokens, "--steps", steps, "--result", result]
        command = [sys.executable, __file__, "--trainers", trainer, *map(str, flags)]
        subprocess.run(command, env=environment, check=True, stdout=sys.stderr)
        return json.loads(result.read_text())


def describe(trainer: str, batch: int, figures: dict[str, float]) -> str:
    cost = "{seconds:.2f} s a step, {gigabytes:.1f} GB, {start_seconds:.0f} s to the first step's end".format(**figures)
    return f"{TRAINERS[trainer]}, batch {batch}: {cost}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help=f"or a shape: {', '.join(SHAPES)}")
    parser.add_argument("--batch", type=int, nargs="+", default=[16], help="in rising order, since memory is a peak")
    parser.add_argument("--tokens", type=int, default=64, help="in a response, after a prompt of 32")
    parser.add_argument("--steps", type=int, default=3, help="timed, after one that isn't")
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=["trl", "ours", "ours-critic"])
    parser.add_argument("--result", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()

    if args.result:
        source = Source(args.model, default_device().type, torch.bfloat16 if has_fast_bf16() else torch.float32)
        clock = time.process_time if source.device == "cpu" else wall_clock
        # The fit happens once, before the timed steps, and its size doesn't change what they cost.
        mark = {"detector_settings": {"num_fit_texts": 8}}
        figures = [
            time_training(args.trainers[0], source, b, args.tokens, args.steps, clock, **mark) for b in args.batch
        ]
        args.result.write_text(json.dumps(figures))
        return
    for trainer in args.trainers:
        figures = in_own_process(trainer, args.model, args.batch, args.tokens, args.steps, OLD_TRL)
        for batch, found in zip(args.batch, figures, strict=True):
            print(describe(trainer, batch, found), flush=True)


if __name__ == "__main__":
    main()
