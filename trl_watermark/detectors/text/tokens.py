"""How a detector reads a text. Stored detectors' verdicts depend on every rule here."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from trl_watermark.detectors.text.cleaning import normalize, spans_in_original, with_case_restored

REPEAT_LENGTH = 4

Runs = set[tuple[int, ...]]


def tokenize(texts: Sequence[str], tokenizer: PreTrainedTokenizerBase) -> list[list[int]]:
    """A literal `<|endoftext|>` is read as ordinary characters."""
    if not texts:
        return []
    return tokenizer([_cleaned(text, tokenizer) for text in texts], split_special_tokens=True, verbose=False).input_ids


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


def character_spans(
    text: str, tokenizer: PreTrainedTokenizerBase, spans: Sequence[tuple[int, int]]
) -> list[tuple[int, int]]:
    """Where spans of scored tokens lie in `text` as it was given."""
    cleaned = _cleaned(text, tokenizer)
    encoding = tokenizer(cleaned, split_special_tokens=True, return_offsets_mapping=True, verbose=False)
    flags = fresh_tokens(encoding.input_ids)
    scored = [offsets for offsets, is_scored in zip(encoding.offset_mapping, flags, strict=True) if is_scored]
    starts = [scored[start][0] if start else 0 for start, _ in spans]
    ends = [scored[end - 1][1] if end < len(scored) else len(cleaned) for _, end in spans]
    return spans_in_original(text, cleaned, list(zip(starts, ends, strict=True)))


def _cleaned(text: str, tokenizer: PreTrainedTokenizerBase) -> str:
    return with_case_restored(normalize(text), tokenizer)
