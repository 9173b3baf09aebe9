"""What ends training: the mark goes into the weights, and the saved files are checked."""

import logging
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, TrainerCallback

from trl_watermark.errors import WatermarkError
from trl_watermark.evaluation import measure
from trl_watermark.evaluation.figures import Figure, table
from trl_watermark.files import workspace_beside
from trl_watermark.models import frozen_copy, load_causal_lm
from trl_watermark.training import lora, saving
from trl_watermark.training.history import History
from trl_watermark.training.origin import adapter_in, with_adapter
from trl_watermark.training.pair import Pair
from trl_watermark.training.processes import from_main, on_main

logger = logging.getLogger(__name__)


class Finishing(TrainerCallback):
    """`Trainer` has loaded its best checkpoint by now. This goes before other callbacks, which may save the model."""

    def __init__(self, pair: Pair) -> None:
        self.pair = pair

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        pair, trained = self.pair, self.pair.whole_policy()
        try:
            pair.finish()
        except Exception as error:  # Such as a lack of memory. The script would end with its training unsaved.
            folder = pair.vault.folder / "unfinished"
            with pair.as_trained():
                on_main(lambda: saving.write_model(trained, pair.trainer.processing_class, folder))
            error.add_note(f"Marking failed. The model as it was trained is in {folder}.")
            raise


def check(history: History) -> tuple[list[Figure], list[str]]:
    """The figures, and why the mark is unfit. That isn't raised, which would end the script before it saved."""
    settings = history.pair.mark.settings
    if not settings.check_texts or settings.alpha == 1:
        return [], []
    policy = history.pair.marked_policy()

    def checked() -> tuple[list[Figure], list[str]]:
        try:
            figures = _measure(history, policy)
        except (WatermarkError, OSError) as error:
            return [], [f"The saved model couldn't be checked. {error}"]
        print(table(figures))
        return figures, measure.problems(figures)

    figures, problems = from_main(checked)
    if problems:
        on_main(lambda: logger.error("This run produced no usable watermark. %s", " ".join(problems)))
    return figures, problems


def _measure(history: History, policy: Any) -> list[Figure]:
    """Of the model that a user would load from `save_model`'s files."""
    pair, mark = history.pair, history.pair.mark
    with workspace_beside(pair.vault.folder) as workspace:
        saving.write_final(policy, pair.trainer.processing_class, workspace)
        models = (_loaded(workspace, pair), history.unmarked_model(), mark.tokenizer)
        comparison = measure.compare(*models, history.held_out, mark.settings.check_texts, mark.settings.check_tokens)
    judged = (comparison, mark.detector, mark.tokenizer)
    return measure.basic_figures(*judged, history.rewards) + measure.detection_by_length(*judged)


def _loaded(folder: Path, pair: Pair) -> PreTrainedModel:
    adapter = adapter_in(folder)
    if adapter is None or pair.base is None:
        return load_causal_lm(folder, device=str(pair.mark.reference.device))[0]
    base = frozen_copy(pair.base, share_weights=True)
    for weight in base.parameters():
        if weight.ndim == 1:  # An adapter may bring biases, which are loaded in place.
            weight.data = weight.data.clone()
    return lora.unwrapped(with_adapter(base, adapter))
