"""Align a model and watermark it in the same run."""

__lazy_modules__ = [
    "trl_watermark.cli.progress",
    "trl_watermark.cli.running",
    "trl_watermark.runs.align",
    "trl_watermark.runs.arguments",
    "trl_watermark.runs.folder",
    "trl_watermark.runs.recipe",
    "trl_watermark.runs.yaml_files",
]

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from typer import Context

from trl_watermark.cli.flags import given, panel
from trl_watermark.cli.progress import ProgressBar
from trl_watermark.cli.running import carry_out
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

training, watermark, saving = panel("What to train"), panel("The watermark"), panel("The run")


def run(
    context: Context,
    model: Annotated[
        str | None, training(metavar="ID", help="Hub id or folder of the starting model (HuggingFaceTB/SmolLM2-135M).")
    ] = None,
    dataset: Annotated[
        str | None,
        training(metavar="ID|FILE", help="Prompts (openings of sentences from State of the Union addresses)."),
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
    key_file: Annotated[
        str | None,
        watermark(metavar="FILE", help="Reuse this key, or create it there (a new key, kept in RUN/detector)."),
    ] = None,
    recipe_name: Annotated[
        str | None,
        saving("--recipe", metavar="NAME|FILE", help="A YAML file of settings, or a shipped one such as 'thorough'."),
    ] = None,
    output: Annotated[Path, saving(metavar="RUN", help="The run's folder.")] = Path("run"),
    max_steps: Annotated[int | None, saving(metavar="N", min=1, help="Rollouts to train on.")] = None,
    seed: Annotated[int | None, saving(metavar="N", help="Seeds sampling and data order, never the key.")] = None,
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
    chosen = [*flags, *(read_yaml(recipe_name, "recipes") if recipe_name else ())]
    carry_out(partial(align, callbacks=[ProgressBar()]), Run(output), recipe, chosen, resume)
