"""What is left of a mark after attacks on its texts or its weights."""

import hashlib
import json
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from statistics import fmean
from typing import get_args

import torch
from transformers import PreTrainedModel

from trl_watermark.attacks.paraphrase import meaning_kept, wording_kept
from trl_watermark.attacks.parts import RestoreAttack
from trl_watermark.attacks.text import Editor, TextAttack
from trl_watermark.attacks.weights import WeightAttack
from trl_watermark.data.corpus import corpus_passages
from trl_watermark.data.prompts import Prompt
from trl_watermark.detectors.base import DEFAULT_FPR, Evidence
from trl_watermark.evaluation.detection import rates
from trl_watermark.evaluation.figures import Figure, Topic, change, mean, share, tagged
from trl_watermark.evaluation.methods import Author, Bench, Method, Written
from trl_watermark.evaluation.names import STARTING_MODEL
from trl_watermark.evaluation.quality import REWARD, Reward, reward_change
from trl_watermark.evaluation.separation import separation
from trl_watermark.evaluation.writer import Sampling, Writer

# A rewrite counts as a paraphrase if it is neither a ruin nor a copy.
LEAST_MEANING, MOST_WORDING = 0.7, 0.7


@dataclass
class Result:
    """One method's texts under the first sampling, how they scored, and all its figures."""

    method: Method
    written: Written
    marked: list[Evidence]
    unmarked: list[Evidence]
    figures: list[Figure] = field(default_factory=list)
    by_strength: dict[str, list[tuple[float, Figure]]] = field(default_factory=dict)


@dataclass
class Attacker:
    bench: Bench
    model: PreTrainedModel
    prompts: Sequence[Prompt]
    sampling: Sampling
    starting_texts: list[str]
    documents: list[str]  # To fine-tune on.
    reward: Reward | None

    def on_text(self, result: Result, attack: TextAttack, label: str) -> list[Figure]:
        scorer = result.method.scorer
        edited, fidelity = self._edited(attack, label, result.written.texts)
        ours, theirs = scorer.evidence(edited), scorer.evidence(self._edited(attack, label, self.starting_texts)[0])
        detected = rates("robustness", label, ours, scorer.smallest_p_value)
        if ours and scorer.smallest_p_value <= DEFAULT_FPR:
            result.by_strength.setdefault(attack.kind, []).append((attack.strength, detected[0]))
        figures = tagged(detected, topic="paraphrase" if attack.is_paraphrase else None) + fidelity
        figures += rates("false_positives", f"{STARTING_MODEL}, {label}", theirs, scorer.smallest_p_value)
        return (
            figures
            + ([] if attack.is_paraphrase else _score_kept(label, result, ours))
            + separation(label, ours, theirs)[:1]
        )

    def on_weights(self, result: Result, attack: WeightAttack | RestoreAttack, label: str) -> list[Figure]:
        bench, scorer = self.bench, result.method.scorer
        documents = self.documents if attack.kind == "finetune" else []

        @cache
        def attacked() -> Writer:
            tokens = [bench.tokenizer.encode(document, verbose=False) for document in documents]
            with torch.random.fork_rng():
                torch.manual_seed(0)  # A resumed evaluation must get the model whose texts it has kept.
                return Writer(attack.apply(self.model, bench.starting_model, tokens), bench.tokenizer)

        digest = hashlib.sha256(json.dumps([vars(attack), documents]).encode()).hexdigest()
        author = Author(f"{attack.label} ({digest[:8]})", attacked)
        texts = bench.texts(author, self.prompts, self.sampling)
        found = scorer.evidence(texts)
        topic = attack.kind if attack.kind in get_args(Topic) else None
        figures = tagged(rates("robustness", label, found, scorer.smallest_p_value), topic=topic)
        figures += _score_kept(label, result, found) + separation(label, found, result.unmarked)[:1]
        before, after = map(self._human_losses, (result.method.author, author))
        figures.append(change(f"log-perplexity on human text, {label}", before, after))
        if self.reward is not None:
            lost = reward_change(self.reward, self.prompts, result.written.texts, texts)
            figures.append(lost.but(name=f"{REWARD}, {label}"))
        return figures

    def _edited(self, attack: TextAttack, label: str, texts: list[str]) -> tuple[list[str], list[Figure]]:
        """The edited texts. Of a paraphraser's, only the true paraphrases, with figures on how many those are."""

        def compute(chunk: Sequence[str]) -> list[str]:
            self._editor.rng.seed(random.getrandbits(64))
            return self._editor(attack, chunk)

        stored = self.bench.cache
        edited = stored.for_each(f"Editing: {attack.label}", [attack.kind, attack.strength], texts, compute)
        if not attack.is_paraphrase:
            return edited, []
        meaning = stored.for_each("Comparing meanings", None, list(zip(texts, edited, strict=True)), meaning_kept)
        wording = list(map(wording_kept, texts, edited))
        counts = [m >= LEAST_MEANING and w <= MOST_WORDING for m, w in zip(meaning, wording, strict=True)]
        return [text for text, is_counted in zip(edited, counts, strict=True) if is_counted], [
            mean(f"meaning kept, {label}", meaning, (-1, 1)),
            mean(f"wording kept, {label}", wording, (0, 1)),
            share(f"share that is neither a copy nor a ruin, {label}", counts),
        ]

    def _human_losses(self, author: Author) -> list[float]:
        def compute() -> list[float]:
            encoded = self.bench.tokenizer(corpus_passages("held_out", 16, 80)).input_ids
            predictions = author.writer().continuations([ids[:1] for ids in encoded], [ids[1:] for ids in encoded])
            return [-logprobs.mean().item() for logprobs, _ in predictions]

        return self.bench.cache.get(f"Reading human text: {author.key}", [], compute)

    @cached_property
    def _editor(self) -> Editor:
        return Editor(corpus_passages("train", 2000, 64), random.Random())


def _score_kept(label: str, result: Result, found: Sequence[Evidence]) -> list[Figure]:
    """Counted from the starting model's mean score, so that 0 is no mark at all."""
    centre = fmean(unmarked.score for unmarked in result.unmarked)
    before = fmean(marked.score for marked in result.marked) - centre
    if before <= 0:
        return []
    return [mean(f"share of the score kept, {label}", [(after.score - centre) / before for after in found])]
