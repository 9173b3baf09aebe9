"""The prompts and texts that an evaluation reads from the user's files."""

import random
from collections.abc import Sequence
from itertools import cycle, islice

from transformers import PreTrainedTokenizerBase

from trl_watermark.data.prompts import Prompt, encode_prompts
from trl_watermark.data.readers import read_source, read_texts
from trl_watermark.errors import WatermarkError
from trl_watermark.evaluation.subject import Subject

ROWS_READ = 20_000


def read_prompts(source: str, count: int, tokenizer: PreTrainedTokenizerBase, subject: Subject) -> list[Prompt]:
    """Up to `count`, drawn at random. They go through the chat template as the subject's own do."""
    rows = list(islice(read_source(source, text_per_line=True), ROWS_READ))
    random.Random(0).shuffle(rows)
    is_chat = not isinstance(subject.prompts[0].content, str)
    return encode_prompts(rows[:count], tokenizer, 2**31, is_chat, subject.template_options)


def fitting_prompts(prompts: Sequence[Prompt], count: int, num_tokens: int, context: int) -> list[Prompt]:
    """`count` of those that leave room for a response, reused if there are too few."""
    fitting = [prompt for prompt in prompts if len(prompt.ids) + num_tokens <= context]
    if not fitting:
        raise WatermarkError(f"No prompt leaves room for {num_tokens} tokens in the model's context.")
    return list(islice(cycle(fitting), count))


def some_texts(source: str, count: int) -> list[str]:
    texts = [text for text in islice(read_texts(source), ROWS_READ) if text.strip()]
    if not texts:
        raise WatermarkError(f"{source} holds no text.")
    return random.Random(0).sample(texts, min(count, len(texts)))


def cut(texts: Sequence[str], tokenizer: PreTrainedTokenizerBase, length: int) -> list[str]:
    """To at most `length` tokens."""
    encoded = (tokenizer.encode(text[: 32 * length], add_special_tokens=False, verbose=False) for text in texts)
    return [tokenizer.decode(ids[:length]) for ids in encoded]
