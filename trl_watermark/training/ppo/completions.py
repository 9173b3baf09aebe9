"""Showing sample responses during training, as TRL's PPO did."""

from collections.abc import Sequence
from typing import Any

import pandas
from transformers import TrainerCallback, TrainerState

from trl_watermark.errors import printable
from trl_watermark.training.processes import is_main

ROWS_SHOWN = 5


class SampleGenerations(TrainerCallback):
    """Calls `generate_completions` `num_sample_generations` times in a run."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        count = args.num_sample_generations
        if count and (state.global_step - 1) % max(1, state.max_steps // count) == 0:
            self.trainer.generate_completions(sampling=True)


def report(queries: Sequence[str], responses: Sequence[str], scores: Sequence[float], trackers: Sequence[str]) -> None:
    if not is_main():
        return
    table = pandas.DataFrame({"query": queries, "model response": responses, "score": scores})
    for query, response, score in table.head(ROWS_SHOWN).itertuples(index=False):
        print(f"{score:+7.2f}  {printable(query)} → {printable(response)}")
    if "wandb" in trackers:
        import wandb

        if wandb.run is not None:
            wandb.log({"completions": wandb.Table(dataframe=table)})
    if "comet_ml" in trackers:
        import comet_ml

        if (experiment := comet_ml.get_running_experiment()) is not None:
            experiment.log_table("completions.csv", table)
