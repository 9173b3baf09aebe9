"""Train a reward model from preference pairs, and report its accuracy on held-out prompts."""

import argparse
import shlex
from pathlib import Path

from trl_watermark.cli.terminal import count
from trl_watermark.errors import WatermarkError

SETTINGS = ("model", "dataset", "epochs", "learning_rate", "lora_rank", "max_length", "max_pairs", "batch_size")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", metavar="NAME|FILE", nargs="?", default="helpfulness", help="a reward definition (helpfulness)")
    add("--dataset", metavar="ID|FILE", help="rows with 'chosen' and 'rejected', and perhaps 'prompt'")
    add("--model", metavar="ID", help="the model to start from")
    add("--output", metavar="DIR", type=Path, default=Path("reward"), help="the reward model's folder (reward)")
    add("--epochs", type=float, help="passes over the pairs")
    add("--learning-rate", type=float)
    add("--lora-rank", type=int, help="0 trains the whole model")
    add("--batch-size", type=count, help="pairs in a step")
    add("--max-length", type=count, help="pairs with more tokens are left out of training")
    add("--max-pairs", type=count, help="read only the first ones")


def run(arguments: argparse.Namespace) -> int:
    from trl_watermark.runs.recipe import RewardDefinition, RewardTraining, validated

    defined = RewardDefinition.named(arguments.name).train
    if defined is None:
        raise WatermarkError(f"{arguments.name} names a trained model. Give a definition that has a `train` section.")
    flags = {name: getattr(arguments, name) for name in SETTINGS if getattr(arguments, name) is not None}
    settings = validated(RewardTraining, defined.model_dump() | flags, "settings")

    from trl_watermark.cli.progress import ProgressBar
    from trl_watermark.evaluation.figures import table
    from trl_watermark.runs.stages import train_reward_model

    accuracy = train_reward_model(settings, arguments.output, [ProgressBar()])
    print(table([accuracy]))
    if accuracy.low is not None and accuracy.low <= 0.5:
        print("That is no better than chance could give. Try more pairs, more epochs or a larger model.")
    print(f"Next: trlwm align --reward-model {shlex.quote(str(arguments.output))}")
    return 0
