"""Align a model and watermark it in the same run."""

import argparse
import shlex
import sys
from pathlib import Path

from trl_watermark.cli.terminal import count, share
from trl_watermark.errors import WatermarkError

SETTINGS = (
    "alpha",
    "model",
    "dataset",
    "reward_model",
    "reward_label",
    "detector",
    "attacks",
    "key_file",
    "max_steps",
    "seed",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--alpha", type=share, help="weight of the alignment reward: 1 is plain RLHF, 0 the watermark alone (0.5)")
    add("--model", metavar="ID", help="Hub id or folder of the starting model (HuggingFaceTB/SmolLM2-135M)")
    add("--dataset", metavar="ID|FILE", help="prompts (openings of sentences from State of the Union addresses)")
    add("--reward-model", metavar="ID|NAME", help="Hub id, folder, YAML file or shipped name (sentiment)")
    add("--reward-label", metavar="LABEL", help="the label to reward, if the reward model has several")
    add("--detector", choices=("keyed", "classifier", "sequential"), help="the kind of detector (keyed)")
    add("--code", metavar="BITS", help="the sequential detector's code, with as many 0s as 1s (10)")
    add("--attack", dest="attacks", metavar="KIND:STRENGTH", action="append", help="train against it; may be repeated")
    add("--recipe", metavar="NAME|FILE", help="a YAML file of settings, or a shipped one such as 'thorough'")
    add("--output", metavar="RUN", type=Path, default=Path("run"), help="the run's folder (run)")
    add("--key-file", metavar="FILE", help="reuse this key, or create it there (a new key, kept in RUN/detector)")
    add("--max-steps", metavar="N", type=count, help="rollouts to train on")
    add("--seed", metavar="N", type=int, help="seeds sampling and data order, never the key")
    add("--resume", action="store_true", help="go on from RUN's last checkpoint")


def run(arguments: argparse.Namespace) -> int:
    from trl_watermark.cli.progress import ProgressBar
    from trl_watermark.evaluation.figures import table
    from trl_watermark.evaluation.measure import problems
    from trl_watermark.files import writing
    from trl_watermark.runs.align import align
    from trl_watermark.runs.folder import Run, training_fields
    from trl_watermark.runs.recipe import Recipe

    folder, quoted = Run(arguments.output), shlex.quote(str(arguments.output))
    flags = {name: getattr(arguments, name) for name in SETTINGS if getattr(arguments, name) is not None}
    if arguments.attacks:
        flags["attacks"] = ["none", *arguments.attacks]
    if arguments.code:
        flags.setdefault("detector", "sequential")
    recipe = Recipe.resolve(arguments.recipe, flags, training_fields())
    if arguments.code:
        flags["detector_settings"] = recipe.training.get("detector_settings", {}) | {"code": arguments.code}
        recipe = Recipe.resolve(arguments.recipe, flags, training_fields())
    with folder.claimed(arguments.resume):
        if arguments.resume:
            wanted, recipe = recipe, folder.recipe()
            changed = [name for name in wanted.differences(recipe) if arguments.recipe or name in flags]
            if changed:
                raise WatermarkError(f"--resume can't change the run's settings, and these differ: {changed}.")
        try:
            with writing(arguments.output):
                report = align(folder, recipe, [ProgressBar()])
        except (KeyboardInterrupt, OSError, WatermarkError):
            if folder.has_started:
                print(f"\nTo go on from the last checkpoint: trlwm align --resume --output {quoted}", file=sys.stderr)
            raise

    if report is None:
        return 0
    print(table(report.figures))
    print(f"\nModel:    {folder.model}\nDetector: {folder.detector} (holds the key: keep it private, and back it up)")
    if recipe.training["alpha"] == 1:
        print("Alpha is 1, so this model is aligned and carries no watermark.")
        return 0
    if found := problems(report.figures):
        raise WatermarkError(f"This run produced no usable watermark. {' '.join(found)}")
    print(f"Next:     trlwm detect {quoted} suspect.txt")
    return 0
