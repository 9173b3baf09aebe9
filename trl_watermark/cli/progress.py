"""Training progress on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback, TrainerState

SHOWN = {"objective/scores": "reward", "objective/kl_per_token": "KL"}


class ProgressBar(TrainerCallback):
    """Steps done, time left and the two figures worth watching."""

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self.bar = tqdm(
            desc="Training",
            total=state.max_steps,
            initial=state.global_step,
            mininterval=_interval(),
            disable=not state.is_world_process_zero,
        )

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self.bar.update()

    def on_log(self, args: Any, state: TrainerState, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        self.bar.set_postfix({label: logs[name] for name, label in SHOWN.items() if logs.get(name)}, refresh=False)

    def on_train_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self.bar.close()


@contextmanager
def steps_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function of the steps done and their total. The bar shows from its first call to its last step."""
    with ExitStack() as stack:
        bar = cache(lambda total: stack.enter_context(tqdm(desc=description, total=total, mininterval=_interval())))

        def show(done: int, total: int) -> None:
            bar(total).update(done - bar(total).n)
            if done == total:
                bar(total).close()

        yield show


def _interval() -> float:
    return 0.1 if sys.stderr.isatty() else 30
