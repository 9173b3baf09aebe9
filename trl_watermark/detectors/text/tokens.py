"""How a detector reads a text. Stored detectors' verdicts depend on every rule here."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from trl_watermark.detectors.text.cleaning import Cleaner

REPEAT_LENGTH = 4

Runs = set[tuple[int, ...]]


def tokenize(texts: Sequence[str], tokenizer: PreTrainedTokenizerBase) -> list[list[int]]:
    """A literal `<|endoftext|>` is read as ordinary characters."""
    if not texts:
        return []
    cleaned = [Cleaner(1).clean(text, tokenizer) for text in texts]
    return tokenizer(cleaned, split_special_tokens=True, verbose=False).input_ids


def fresh_tokens(ids: Sequence[int], seen: Runs | None = None) -> list[bool]:
    """Which tokens count as evidence: not the first, nor one that ends a run of four already seen.

    Texts that share `seen` also count what they have in common once.
    """
    seen = set() if seen is None else seen
    fresh = []
    for position in range(len(ids)):
        run = tuple(ids[max(0, position + 1 - REPEAT_LENGTH) : position + 1])
        fresh.append(position > 0 and run not in seen)
        seen.add(run)
    return fresh
