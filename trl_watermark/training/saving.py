"""Writing a policy to disk, and its detector beside it."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from trl_watermark.training import checkpoints, lora
from trl_watermark.training.pair import Pair
from trl_watermark.training.processes import on_main


def save_model(pair: Pair, folder: Path) -> None:
    pair.vault.require_outside(folder)
    pair.mark.cotraining.calibrate()
    policy = pair.whole_policy()

    def save() -> None:
        if pair.mark.cotraining.is_prepared:
            save_detector(pair, pair.vault.beside(folder))
        write_model(policy, pair.trainer.processing_class, folder)

    on_main(save)


def save_checkpoint(pair: Pair, folder: Path, trainer_state: dict[str, Any]) -> None:
    """`trainer_state` joins the mark's in the private half."""
    pair.vault.require_outside(folder)
    policy = pair.whole_policy()

    def save() -> None:
        mark = pair.mark.state_dict() | {"commitment": pair.mark.detector.key.commitment()}
        checkpoints.save_private(folder, pair.vault.folder, trainer_state | {"watermark": mark})
        write_model(policy, pair.trainer.processing_class, folder)

    on_main(save)


def save_merged(pair: Pair, folder: str | Path) -> None:
    pair.vault.require_outside(folder)
    policy = pair.whole_policy()
    on_main(lambda: write_model(lora.merged(policy), pair.trainer.processing_class, folder))


def save_detector(pair: Pair, folder: Path) -> None:
    pair.mark.detector.save_pretrained(folder)
    pair.origin().save(folder)


def write_model(model: Any, tokenizer: PreTrainedTokenizerBase, folder: str | Path) -> None:
    """Not `Trainer.save_model`, which also pickles the arguments, Hub token included."""
    model.config.use_cache = True  # `Trainer` turns it off, and the released model would generate slowly.
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
