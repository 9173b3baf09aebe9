"""Watermark a finished model in minutes, with no training."""

__lazy_modules__ = [
    "trl_watermark.cli.progress",
    "trl_watermark.cli.result",
    "trl_watermark.files",
    "trl_watermark.runs.folder",
    "trl_watermark.runs.mark",
    "trl_watermark.runs.recipe",
]

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Context

from trl_watermark.cli.flags import given, panel
from trl_watermark.cli.progress import steps_bar
from trl_watermark.cli.result import tell_result
from trl_watermark.cli.run_flags import KeyFile, Output, SameAs, Seed, saving, watermark
from trl_watermark.files import writing
from trl_watermark.runs.folder import Run
from trl_watermark.runs.mark import mark
from trl_watermark.runs.recipe import MarkRecipe

EXAMPLES = (
    "trlwm mark HuggingFaceTB/SmolLM2-135M-Instruct",
    "trlwm mark my-model --dataset prompts.jsonl --output my-run",
    "trlwm mark my-model-v2 --same-as my-run --output my-run-v2",
)

asking = panel("The prompts")


def run(
    context: Context,
    model: Annotated[str, Argument(metavar="MODEL", help="Hub id or folder of the model to mark.")],
    dataset: Annotated[
        str | None, asking(metavar="ID|FILE", help="Prompts like those that the model will get (built-in ones).")
    ] = None,
    chat: Annotated[
        bool | None, asking("--chat/--no-chat", help="Put plain prompts through the chat template (if it has one).")
    ] = None,
    alpha: Annotated[
        float | None, watermark(metavar="SHARE", min=0, max=1, help="Lower makes a stronger mark, at more cost (0.5).")
    ] = None,
    same_as: SameAs = None,
    key_file: KeyFile = None,
    output: Output = Path("run"),
    recipe_file: Annotated[str | None, saving("--recipe", metavar="FILE", help="A YAML file of settings.")] = None,
    check_texts: Annotated[int | None, saving(metavar="N", min=16, help="Texts in the closing check (48).")] = None,
    check_tokens: Annotated[int | None, saving(metavar="N", min=1, help="Most tokens in each of them (128).")] = None,
    device: Annotated[str | None, saving(metavar="NAME", help="Such as cpu, or auto for all GPUs (one GPU).")] = None,
    dtype: Annotated[
        Literal["float32", "bfloat16"] | None,
        saving(metavar="TYPE", help="float32 or bfloat16, to compute in. The model is saved in the type that it had."),
    ] = None,
    seed: Seed = None,
) -> None:
    folder, recipe = Run(output), MarkRecipe.resolve(recipe_file, given(context, "output", "recipe_file"))
    with folder.claimed(resume=False), writing(output), steps_bar("Fitting the mark") as on_step:
        report = mark(folder, recipe, on_step)
    tell_result(folder, report)
