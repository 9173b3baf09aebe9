"""Align a model and watermark it in the same run."""

__lazy_modules__ = [
    "trl_watermark.cli.progress",
    "trl_watermark.cli.result",
    "trl_watermark.files",
    "trl_watermark.runs.align",
    "trl_watermark.runs.arguments",
    "trl_watermark.runs.folder",
    "trl_watermark.runs.recipe",
    "trl_watermark.runs.yaml_files",
]

import shlex
import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Context

from trl_watermark.cli.flags import given, panel
from trl_watermark.cli.progress import ProgressBar
from trl_watermark.cli.result import tell_result
from trl_watermark.cli.run_flags import KeyFile, Output, SameAs, Seed, saving, watermark
from trl_watermark.errors import WatermarkError
from trl_watermark.files import writing
from trl_watermark.runs.align import align
from trl_watermark.runs.arguments import training_fields
from trl_watermark.runs.folder import Run
from trl_watermark.runs.recipe import Recipe
from trl_watermark.runs.yaml_files import read_yaml

EXAMPLES = (
    "trlwm align --alpha 0.5",
    "trlwm align --model OWNER/NAME --dataset prompts.jsonl --output my-run",
    "trlwm align --resume --output my-run",
)

training = panel("What to train")


def run(
    context: Context,
    model: Annotated[
        str | None, training(metavar="ID", help="Hub id or folder of the starting model (HuggingFaceTB/SmolLM2-135M).")
    ] = None,
    dataset: Annotated[
        str | None,
        training(metavar="ID|FILE", help="Prompts (built-in ones)."),
    ] = None,
    reward_model: Annotated[
        str | None, training(metavar="ID|NAME", help="Hub id, folder, YAML file or shipped name (sentiment).")
    ] = None,
    reward_label: Annotated[
        str | None, training(metavar="LABEL", help="The label to reward, if the reward model has several.")
    ] = None,
    alpha: Annotated[
        float | None,
        watermark(
            metavar="SHARE",
            min=0,
            max=1,
            help="Weight of the alignment reward: 1 is plain RLHF, 0 the watermark alone (0.5).",
        ),
    ] = None,
    detector: Annotated[
        Literal["keyed", "classifier", "sequential"] | None,
        watermark(metavar="KIND", help="keyed, classifier or sequential (keyed)."),
    ] = None,
    code: Annotated[
        str | None, watermark(metavar="BITS", help="The sequential detector's code, with as many 0s as 1s (10).")
    ] = None,
    attacks: Annotated[
        list[str] | None, watermark("--attack", metavar="KIND:STRENGTH", help="Train against it. May be repeated.")
    ] = None,
    same_as: SameAs = None,
    key_file: KeyFile = None,
    recipe_name: Annotated[
        str | None,
        saving("--recipe", metavar="NAME|FILE", help="A YAML file of settings, or a shipped one such as 'thorough'."),
    ] = None,
    output: Output = Path("run"),
    max_steps: Annotated[int | None, saving(metavar="N", min=1, help="Rollouts to train on.")] = None,
    seed: Seed = None,
    resume: Annotated[bool, saving("--resume", help="Go on from RUN's last checkpoint.")] = False,
) -> None:
    flags = given(context, "code", "recipe_name", "output", "resume")
    if attacks:
        flags["attacks"] = ["none", *attacks]
    if code:
        flags.setdefault("detector", "sequential")
    recipe = Recipe.resolve(recipe_name, flags, training_fields())
    if code:
        flags["detector_settings"] = recipe.training.get("detector_settings", {}) | {"code": code}
        recipe = Recipe.resolve(recipe_name, flags, training_fields())
    folder = Run(output)
    with folder.claimed(resume):
        if resume:
            recipe = folder.recipe_to_resume(
                recipe, [*flags, *read_yaml(recipe_name, "recipes")] if recipe_name else flags
            )
        try:
            with writing(output):
                report = align(folder, recipe, [ProgressBar()])
        except (KeyboardInterrupt, OSError, WatermarkError):
            if folder.has_started:
                command = shlex.join(["trlwm", "align", "--resume", "--output", str(output)])
                print(f"\nTo go on from the last checkpoint: {command}", file=sys.stderr)
            raise
    if report is not None:
        tell_result(folder, report)
