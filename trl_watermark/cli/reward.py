"""Train a reward model from preference pairs, and report its accuracy on held-out prompts."""

__lazy_modules__ = [
    "trl_watermark.cli.progress",
    "trl_watermark.evaluation.figures",
    "trl_watermark.runs.recipe",
    "trl_watermark.runs.reward_training",
    "trl_watermark.settings",
]

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Context

from trl_watermark.cli.flags import given, panel
from trl_watermark.cli.progress import ProgressBar
from trl_watermark.errors import WatermarkError
from trl_watermark.evaluation.figures import table
from trl_watermark.runs.recipe import RewardDefinition, RewardTraining
from trl_watermark.runs.reward_training import train_reward_model
from trl_watermark.settings import validated

EXAMPLES = ("trlwm reward --dataset preferences.jsonl --output reward",)

source, training = panel("What to train"), panel("Training")


def run(
    context: Context,
    name: Annotated[str, Argument(metavar="NAME|FILE", help="A reward definition.")] = "helpfulness",
    dataset: Annotated[
        str | None, source(metavar="ID|FILE", help="Rows with 'chosen' and 'rejected', and perhaps 'prompt'.")
    ] = None,
    model: Annotated[str | None, source(metavar="ID", help="The model to start from.")] = None,
    output: Annotated[Path, source(metavar="DIR", help="The reward model's folder.")] = Path("reward"),
    epochs: Annotated[float | None, training(metavar="N", help="Passes over the pairs.")] = None,
    learning_rate: Annotated[float | None, training(metavar="RATE", help="The optimiser's step size.")] = None,
    lora_rank: Annotated[int | None, training(metavar="N", help="0 trains the whole model.")] = None,
    batch_size: Annotated[int | None, training(metavar="N", min=1, help="Pairs in a step.")] = None,
    max_length: Annotated[
        int | None, training(metavar="N", min=1, help="Pairs with more tokens are left out of training.")
    ] = None,
    max_pairs: Annotated[int | None, training(metavar="N", min=1, help="Read only the first ones.")] = None,
) -> None:
    defined = RewardDefinition.named(name).train
    if defined is None:
        raise WatermarkError(f"{name} names a trained model. Give a definition that has a `train` section.")
    flags = given(context, "name", "output")
    settings = validated(RewardTraining, defined.model_dump() | flags)

    accuracy = train_reward_model(settings, output, [ProgressBar()])
    print(table([accuracy]))
    if accuracy.low is not None and accuracy.low <= 0.5:
        print("That is no better than chance could give. Try more pairs, more epochs or a larger model.")
    print(f"Next: trlwm align --reward-model {shlex.quote(str(output))}")
