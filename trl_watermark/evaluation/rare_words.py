"""A quick measure of harm that needs no download: how often a model's first guess is right where a rare word comes.

A mark costs accuracy where one rare word is the right one. Common words and a word's later pieces hardly suffer.
"""

from collections import Counter
from itertools import chain

from transformers import PreTrainedTokenizerBase

from trl_watermark.data.corpus import corpus_passages
from trl_watermark.evaluation.figures import Figure, accuracy_change
from trl_watermark.evaluation.writer import Writer
from trl_watermark.models import context_length

RARE_WORDS = "rare next words"
NUM_PASSAGES = 128
PASSAGE_WORDS = 100
COMMON_TOKENS = 200
COUNTED_PASSAGES = 256


def rare_word_hits(writer: Writer, num_passages: int = NUM_PASSAGES) -> list[bool]:
    """For each rare word in held-out human passages, whether its first token was the writer's likeliest."""
    passages = corpus_passages("held_out", max(num_passages, COUNTED_PASSAGES), PASSAGE_WORDS)
    encoded = writer.tokenizer([passage.strip() for passage in passages], verbose=False).input_ids
    texts = [ids[: context_length(writer.model)] for ids in encoded[:num_passages]]
    counts = Counter(chain(*encoded[:COUNTED_PASSAGES]))
    common = {token for token, _ in counts.most_common(min(COMMON_TOKENS, len(counts) // 2))}
    rare = {token for token in set(chain(*texts)) - common if _starts_a_word(token, writer.tokenizer)}
    places = [[place for place in range(1, len(ids)) if ids[place] in rare] for ids in texts]
    return [hit for _, hits in writer.predictions(texts, places) for hit in hits.tolist()]


def rare_word_change(before: Writer, after: Writer, num_passages: int = NUM_PASSAGES) -> Figure:
    return accuracy_change(RARE_WORDS, rare_word_hits(before, num_passages), rare_word_hits(after, num_passages))


def _starts_a_word(token: int, tokenizer: PreTrainedTokenizerBase) -> bool:
    """Written twice, it makes two words. That holds however a tokenizer spells its spaces."""
    words = tokenizer.decode([token, token]).split()
    return len(words) == 2 and words[0].isalpha()
