"""The prompts of a run."""

from transformers import PreTrainedTokenizerBase

from trl_watermark.data.corpus import CORPUS_NAME
from trl_watermark.data.prompts import Prompt, built_in_prompts, built_in_training_prompts, encode_prompts, hold_out
from trl_watermark.data.questions import QUESTIONS_NAME
from trl_watermark.data.readers import hub_id, read_source
from trl_watermark.errors import WatermarkError
from trl_watermark.runs.folder import Run
from trl_watermark.runs.recipe import RunSettings
from trl_watermark.training.origin import public_dataset

HELD_OUT_PROMPTS = 512


def load_prompts(
    run: Run, settings: RunSettings, tokenizer: PreTrainedTokenizerBase, is_chat: bool, max_tokens: int
) -> tuple[list[Prompt], list[Prompt]]:
    """Those to train on, and those held out. A run resumes on the built-in prompts that it began with."""
    options = settings.chat_template_kwargs
    if settings.dataset is not None:
        rows = read_source(settings.dataset, settings.dataset_config, text_per_line=True)
        prompts, held_out = hold_out(encode_prompts(rows, tokenizer, max_tokens, is_chat, options), HELD_OUT_PROMPTS)
    else:
        if run.held_out.exists():
            held_out = run.held_out_prompts()
        else:
            held_out = built_in_prompts("held_out", tokenizer, HELD_OUT_PROMPTS, is_chat, options)
        prompts = built_in_training_prompts(held_out, tokenizer, options)
    if options and all(isinstance(prompt.content, str) for prompt in prompts):
        raise WatermarkError("chat_template_kwargs is set, and no prompt goes through the template. Set `chat: true`.")
    return prompts, held_out


def dataset_name(settings: RunSettings, held_out: list[Prompt]) -> str | None:
    """For a card."""
    if settings.dataset is not None:
        return public_dataset(hub_id(settings.dataset))
    is_corpus = isinstance(held_out[0].content, str) or held_out[0].text.startswith("Write a speech that begins")
    return CORPUS_NAME if is_corpus else QUESTIONS_NAME
