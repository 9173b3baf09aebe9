"""The evaluation itself: each method under each condition, as figures and as the data behind the plots."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean, pstdev

import torch
from transformers import PreTrainedModel

from trl_watermark.attacks.paraphrase import meaning_kept, wording_kept
from trl_watermark.attacks.text import Editor, TextAttack
from trl_watermark.attacks.weights import WeightAttack
from trl_watermark.data.corpus import corpus_passages
from trl_watermark.data.prompts import Prompt, encode_prompts
from trl_watermark.data.readers import read_source, read_texts
from trl_watermark.detectors.base import BUILT_IN_KINDS, Detector, Evidence
from trl_watermark.errors import WatermarkError
from trl_watermark.evaluation import measure
from trl_watermark.evaluation.cache import Cache
from trl_watermark.evaluation.figures import Figure, mean, share
from trl_watermark.evaluation.methods import Bench, Method, Written
from trl_watermark.evaluation.report import Report, weight_hashes
from trl_watermark.evaluation.separation import separation
from trl_watermark.evaluation.subject import Subject
from trl_watermark.evaluation.suite import Suite
from trl_watermark.generation.sampler import Samples
from trl_watermark.models import context_length, load_causal_lm

OURS = "this model"
# A rewrite counts as a paraphrase if it is neither a ruin nor a copy.
LEAST_MEANING, MOST_WORDING = 0.7, 0.7
ROWS_READ = 20_000


@dataclass
class Result:
    """One method's figures, with what the page plots."""

    method: Method
    figures: list[Figure] = field(default_factory=list)
    marked: list[Evidence] = field(default_factory=list)
    unmarked: list[Evidence] = field(default_factory=list)
    by_strength: dict[str, list[tuple[float, Figure]]] = field(default_factory=dict)


class Study:
    """Every file is read, and every name checked, on construction. `run` does the long work."""

    def __init__(self, subject: Subject, suite: Suite, cache_folder: Path) -> None:
        self.subject, self.suite = subject, suite
        self.text_attacks, self.weight_attacks = suite.text_attacks(), suite.weight_attacks()
        self.model, self.tokenizer = load_causal_lm(subject.model)
        self.prompts = self._prompts(suite.prompts)
        self.domains = {Path(source).name: self._prompts(source) for source in suite.domains}
        self.negatives = {
            "human speeches": corpus_passages("held_out", suite.num_unmarked, max(1, suite.tokens * 5 // 6))
        }
        self.negatives |= {
            Path(source).name: self._openings(_some(source, suite.num_unmarked), suite.tokens)
            for source in suite.negatives
        }
        self.documents = (
            _some(suite.finetune_texts, 2000) if suite.finetune_texts else corpus_passages("train", 2000, 128)
        )

        self.detector = Detector.from_pretrained(subject.detector, dtype=None)
        self.weights = weight_hashes(subject.model)
        scope = [self.weights, self.detector.id]
        self.cache = Cache(cache_folder, [*scope, "full length"] if suite.full_length else scope)
        starting_model = subject.load_starting_model(self.detector)
        self.bench = Bench(self.cache, starting_model, self.tokenizer, suite.tokens, suite.full_length)
        self.editor = Editor(corpus_passages("train", 2000, 64), random.Random())

    def run(self) -> tuple[Report, list[Result]]:
        bench = self.bench
        written = bench.write(OURS, self.prompts, lambda: self.model)
        judge = bench.cached(OURS, self.detector.evidence, cleans=self.detector.kind in BUILT_IN_KINDS)
        ours = Method(OURS, written, judge, self.detector.smallest_p_value)
        unmarked_prompts = self.prompts[: self.suite.num_unmarked]
        self.starting = self._unmarked(self.prompts)
        self.negatives = {"starting model": self.starting.texts} | self.negatives
        for name in self.suite.other_models:
            inputs = [name, [prompt.text for prompt in unmarked_prompts], self.suite.tokens]
            self.negatives |= self.cache.get(
                "Writing: another model",
                inputs,
                lambda: measure.other_model_texts(name, unmarked_prompts, self.suite.tokens),  # noqa: B023
            )
        seed = int(self.detector.id[:7], 16)  # So that nobody chooses the rivals' keys.
        rivals = [bench.baseline(kind, self.prompts, fmean(written.kl), seed) for kind in self.suite.baselines]
        starting_quality = self._quality("starting model", self.starting)
        results = [self._measure(method) for method in (ours, *rivals)]
        for result in results:
            result.figures += starting_quality
        results[0].figures += self._only_ours(results[0])
        baselines = {result.method.name: result.figures for result in results[1:]}
        return Report(
            weights=self.weights, detector_id=self.detector.id, figures=results[0].figures, baselines=baselines
        ), results

    def _unmarked(self, prompts: Sequence[Prompt]) -> Written:
        return self.bench.write("starting model", prompts[: self.suite.num_unmarked], lambda: self.bench.starting_model)

    def _measure(self, method: Method) -> Result:
        texts = method.written.texts
        result = Result(method, marked=method.judge(texts), unmarked=method.judge(self.starting.texts))
        figures = result.figures
        figures += measure.rates("detection", measure.WHOLE_RESPONSES, result.marked, method.smallest_p_value)
        for source, negatives in self.negatives.items():
            found = method.judge(negatives)
            figures += measure.rates("false_positives", source, found, method.smallest_p_value)
            figures += separation(f"against {source}", result.marked, found)
        for length in self.suite.lengths:
            openings = measure.openings(texts, self.tokenizer, length)
            if len(openings) >= measure.MIN_TEXTS:
                found = method.judge(openings)
                figures += measure.rates("detection", f"first {length} tokens", found, method.smallest_p_value, length)
        for attack in self.text_attacks:
            figures += self._under_attack(result, attack)
        if method.written.kl:
            figures.append(mean(measure.KL_NAME, method.written.kl))
        figures += self._quality(OURS, method.written)
        return result

    def _quality(self, name: str, written: Written) -> list[Figure]:
        prompts = self.prompts[: len(written.texts)]
        return [
            mean(f"log-perplexity under the starting model, {name}", written.log_perplexity),
            *measure.quality(name, prompts, written.texts, self.tokenizer, self.subject.reward),
        ]

    def _under_attack(self, result: Result, attack: TextAttack) -> list[Figure]:
        method, label = result.method, attack.label
        marked, figures = self._attacked(attack, method.written.texts)
        ours, theirs = method.judge(marked), method.judge(self._attacked(attack, self.starting.texts)[0])
        detected = measure.rates("robustness", label, ours, method.smallest_p_value)
        if detected:
            result.by_strength.setdefault(attack.kind, []).append((attack.strength, detected[0]))
        figures += detected + measure.rates(
            "false_positives", f"starting model, {label}", theirs, method.smallest_p_value
        )
        if ours and not attack.is_paraphrase and (before := fmean(found.score for found in result.marked)) > 0:
            figures.append(mean(f"share of the score kept, {label}", [found.score / before for found in ours]))
        return figures + separation(label, ours, theirs)[:1]

    def _attacked(self, attack: TextAttack, texts: list[str]) -> tuple[list[str], list[Figure]]:
        """The edited texts. Of a paraphraser's, only the true paraphrases, with figures on how many those are."""

        def compute(chunk: Sequence[str]) -> list[str]:
            self.editor.rng.seed(random.getrandbits(64))
            return self.editor(attack, chunk)

        edited = self.cache.for_each(f"Editing: {attack.label}", [attack.kind, attack.strength], texts, compute)
        if not attack.is_paraphrase:
            return edited, []
        pairs = list(zip(texts, edited, strict=True))
        meaning = self.cache.for_each("Comparing meanings", None, pairs, meaning_kept)
        wording = list(map(wording_kept, texts, edited))
        counts = [m >= LEAST_MEANING and w <= MOST_WORDING for m, w in zip(meaning, wording, strict=True)]
        return [text for text, is_counted in zip(edited, counts, strict=True) if is_counted], [
            mean(f"meaning kept, {attack.label}", meaning),
            mean(f"wording kept, {attack.label}", wording),
            share(f"share that is neither a copy nor a ruin, {attack.label}", counts),
        ]

    def _only_ours(self, result: Result) -> list[Figure]:
        method, figures = result.method, []
        if self.detector.kind == "keyed":
            null = [found.score for found in result.unmarked]
            centre, spread, kl = fmean(null), pstdev(null), fmean(method.written.kl)
            limit = fmean((2 * found.num_scored_tokens * kl) ** 0.5 for found in result.marked)
            shares = [(found.score - centre) / (spread * limit or 1) for found in result.marked]
            figures.append(mean("signal, as a share of the limit at this KL", shares))
        if self.suite.with_prompt:
            contexts = [
                prompt.text if isinstance(prompt.content, str) else f"{prompt.text}\n\n" for prompt in self.prompts
            ]
            ours, theirs = (
                self.detector.evidence_after(contexts[: len(w.texts)], w.texts) for w in (method.written, self.starting)
            )
            figures += measure.rates("detection", "with the prompt", ours, method.smallest_p_value)
            figures += separation("with the prompt", ours, theirs)
        for name, prompts in self.domains.items():
            ours = method.judge(self.bench.write(OURS, prompts, lambda: self.model).texts)
            theirs = method.judge(self._unmarked(prompts).texts)
            figures += measure.rates("detection", f"prompts from {name}", ours, method.smallest_p_value)
            figures += separation(f"prompts from {name}", ours, theirs)
        if self.weight_attacks:
            figures.append(
                mean(
                    "log-perplexity on human text",
                    self.cache.get("Reading human text", [], lambda: self._loss(self.model)),
                )
            )
        return figures + [figure for attack in self.weight_attacks for figure in self._edited_weights(result, attack)]

    def _edited_weights(self, result: Result, attack: WeightAttack) -> list[Figure]:
        documents = self.documents if attack.kind == "finetune" else []

        @cache
        def edited() -> PreTrainedModel:
            tokens = [self.tokenizer.encode(document, verbose=False) for document in documents]
            with torch.random.fork_rng():
                torch.manual_seed(0)  # A resumed evaluation must get the model whose texts it has kept.
                return attack.apply(self.model, self.bench.starting_model, tokens)

        inputs, ids = [attack.strength, self.suite.tokens, documents], [prompt.ids for prompt in self.prompts]
        texts = self.cache.for_each(
            f"Writing: {attack.label}", inputs, ids, lambda part: self.bench.texts(edited(), part)
        )
        losses = self.cache.get(f"Reading human text: {attack.label}", inputs, lambda: self._loss(edited()))
        found = result.method.judge(texts)
        detected = measure.rates("robustness", attack.label, found, result.method.smallest_p_value)
        damage = mean(f"log-perplexity on human text, {attack.label}", losses)
        return [*detected, *separation(attack.label, found, result.unmarked)[:1], damage]

    @torch.no_grad()
    def _loss(self, model: PreTrainedModel) -> list[float]:
        encoded = self.tokenizer(corpus_passages("held_out", 16, 80)).input_ids
        samples = Samples.replay(
            model, [ids[:1] for ids in encoded], [ids[1 : context_length(model)] for ids in encoded]
        )
        return (-samples.logprobs.sum(1) / samples.response_mask.sum(1)).tolist()

    def _prompts(self, source: str | None) -> list[Prompt]:
        room, prompts = context_length(self.model) - self.suite.tokens, list(self.subject.prompts)
        if source is not None:
            rows = list(islice(read_source(source, text_per_line=True), ROWS_READ))
            random.Random(0).shuffle(rows)
            is_chat = not isinstance(prompts[0].content, str)
            prompts = encode_prompts(rows[: self.suite.texts], self.tokenizer, 2**31, is_chat)
        fitting = [prompt for prompt in prompts if len(prompt.ids) <= room]
        if not fitting:
            raise WatermarkError(f"No prompt leaves room for {self.suite.tokens} tokens in the model's context.")
        return list(islice(cycle(fitting), self.suite.texts))

    def _openings(self, texts: Sequence[str], length: int) -> list[str]:
        return [
            self.tokenizer.decode(
                self.tokenizer.encode(text[: 32 * length], add_special_tokens=False, verbose=False)[:length]
            )
            for text in texts
        ]


def _some(source: str, count: int) -> list[str]:
    texts = [text for text in islice(read_texts(source), ROWS_READ) if text.strip()]
    if not texts:
        raise WatermarkError(f"{source} holds no text.")
    return random.Random(0).sample(texts, min(count, len(texts)))
