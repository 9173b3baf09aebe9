"""A marked model that other tools have since merged, converted or trained further."""

from pathlib import Path

from trl_watermark.data.prompts import Prompt, built_in_prompts, encode_prompts
from trl_watermark.detectors import storage
from trl_watermark.errors import WatermarkError
from trl_watermark.evaluation.subject import Subject
from trl_watermark.models import load_causal_lm, load_config, load_tokenizer
from trl_watermark.release.card import Training
from trl_watermark.release.export import model_files
from trl_watermark.runs.folder import Run
from trl_watermark.training.lineage import earlier_mark
from trl_watermark.training.origin import ORIGIN_FORMAT, ORIGIN_NAME, Origin, public_name

OTHER_TOOLS = "other tools"
BUILT_IN_PROMPTS = 256


def foreign_subject(model: Path, detector: str, report: Path | None) -> Subject:
    """Nothing here says that `model` still has the mark of `detector`. The release check measures that."""
    model_files(model)
    mark = earlier_mark("", storage.locate(detector))
    assert mark is not None
    tokenizer = load_tokenizer(model)
    if mark.is_backbone:
        pin = storage.read_manifest(mark.detector).backbone
        unmarked, its_tokenizer = storage.load_backbone(mark.detector, pin, None, {})
    else:
        unmarked, its_tokenizer = load_causal_lm(mark.unmarked_model)
    if not its_tokenizer.get_vocab().items() <= tokenizer.get_vocab().items():
        raise WatermarkError(f"{model} has another vocabulary than the model that {detector} was made for.")
    if (size := load_config(model).get_text_config().vocab_size) != unmarked.config.get_text_config().vocab_size:
        unmarked.resize_token_embeddings(size)  # So that the two can be compared.

    if held_out := _held_out(mark.detector):  # Encoded afresh, since the chat template may have changed.
        prompts = encode_prompts([{"prompt": prompt.content} for prompt in held_out], tokenizer, 2**31)
    else:
        prompts = built_in_prompts("held_out", tokenizer, BUILT_IN_PROMPTS, is_chat=bool(tokenizer.chat_template))
    stage = Training(
        method=OTHER_TOOLS, alpha=1, reward_model=None, dataset=None, base_model=public_name(mark.unmarked_model)
    )
    return Subject(
        model=model,
        detector=mark.detector,
        starting_model=unmarked,
        prompts=prompts,
        reward=None,
        starting_model_name=mark.unmarked_model,
        training=stage.after(mark.training) if mark.training else stage,
        report=report,
    )


def _held_out(detector: Path) -> list[Prompt]:
    if (run := Run(detector.parent)).has_started:
        return run.held_out_prompts()
    if (detector / ORIGIN_NAME).exists():
        return [Prompt(*prompt) for prompt in ORIGIN_FORMAT.read_as(Origin, detector / ORIGIN_NAME).prompts]
    return []
