"""Writing a policy to disk, and its detector beside it."""

from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import PreTrainedTokenizerBase

from trl_watermark.detectors import storage
from trl_watermark.models import copy_processor_files
from trl_watermark.training import checkpoints, lora, placing
from trl_watermark.training.history import History
from trl_watermark.training.origin import ADAPTER_CONFIG_NAME
from trl_watermark.training.pair import Pair
from trl_watermark.training.processes import on_main


def save_model(history: History, folder: Path) -> None:
    pair = history.pair
    pair.vault.require_outside(folder)
    policy = pair.marked_policy()
    pair.mark.cotraining.calibrate()

    def save() -> None:
        if pair.has_begun:
            save_detector(history, pair.vault.beside(folder))
        write_final(policy, pair.trainer.processing_class, folder)

    on_main(save)


def save_merged(pair: Pair, folder: str | Path) -> None:
    pair.vault.require_outside(folder)
    policy = pair.marked_policy()
    on_main(lambda: write_final(lora.merged(policy), pair.trainer.processing_class, Path(folder)))


def save_checkpoint(pair: Pair, folder: Path, private: dict[str, Any]) -> None:
    """The policy as it trains, which may lack the mark. No detector lies beside it, so nothing will release it."""
    pair.vault.require_outside(folder)
    policy = pair.whole_policy()

    def save() -> None:
        checkpoints.save_private(folder, pair.vault.folder, private)
        write_model(policy, pair.trainer.processing_class, folder)

    on_main(save)


def save_detector(history: History, folder: Path) -> None:
    if history.earlier is None:
        history.pair.mark.detector.save_pretrained(folder)
    elif history.earlier.detector != folder.resolve():
        storage.copy(history.earlier.detector, folder)
    history.origin().save(folder)


def write_final(policy: Any, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Only what carries the mark: of several adapters, the one that was trained."""
    model = placing.as_saved(policy)
    options = {"selected_adapters": model.active_adapters} if isinstance(model, PeftModel) else {}
    write_model(model, tokenizer, folder, **options)
    if not lora.has_adapter(model) and (stale := folder / ADAPTER_CONFIG_NAME).exists():
        stale.replace(stale.with_suffix(".json.old"))  # `from_pretrained` would load an earlier save's adapter.


def write_model(model: Any, tokenizer: PreTrainedTokenizerBase, folder: str | Path, **options: Any) -> None:
    """Not `Trainer.save_model`, which also pickles the arguments, Hub token included."""
    was_used, model.config.use_cache = getattr(model.config, "use_cache", True), True  # Or it would generate slowly.
    model.save_pretrained(folder, **options)
    model.config.use_cache = was_used
    tokenizer.save_pretrained(folder)
    copy_processor_files(lora.unwrapped(model), Path(folder))
