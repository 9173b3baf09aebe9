"""The evaluation itself: each method under each condition, as figures and as the data behind the plots."""

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from trl_watermark.attacks.parts import RestoreAttack
from trl_watermark.data.corpus import corpus_passages
from trl_watermark.data.prompts import Prompt
from trl_watermark.detectors.base import Detector
from trl_watermark.evaluation import detection, materials, measure, quality, tuning
from trl_watermark.evaluation.cache import CHUNK_TEXTS, Cache
from trl_watermark.evaluation.figures import NOT_NEGATIVE, SHARE, Figure, Sample, accuracy_change, change, mean, tagged
from trl_watermark.evaluation.methods import Author, Bench, Method
from trl_watermark.evaluation.names import HUMAN, OTHER_MODEL, OURS, STARTING_MODEL, model_name, numbered, source_names
from trl_watermark.evaluation.rare_words import RARE_WORDS
from trl_watermark.evaluation.report import Report, weight_hashes
from trl_watermark.evaluation.rivals import TUNING_TEXTS, Rivals
from trl_watermark.evaluation.robustness import Attacker, Result
from trl_watermark.evaluation.separation import separation
from trl_watermark.evaluation.subject import Subject
from trl_watermark.evaluation.suite import Suite
from trl_watermark.evaluation.tasks import load_tasks, task_changes
from trl_watermark.evaluation.writer import PLAIN, SAMPLINGS, Sampling, Writer
from trl_watermark.models import context_length, load_causal_lm, load_config

ACCURACY = "evaluation, accuracy"
FINETUNE_TEXTS = 2000


class Study:
    """Every file is read, and every name checked, on construction. `run` does the long work."""

    def __init__(self, subject: Subject, suite: Suite, cache_folder: Path) -> None:
        self.subject, self.suite = subject, suite
        self.samplings = [SAMPLINGS[name] for name in dict.fromkeys(suite.samplings)]
        self.text_attacks, weight_attacks = suite.text_attacks(), suite.weight_attacks()
        self.tasks = load_tasks(suite.tasks)
        if suite.judge:
            load_config(suite.judge)
        self.model, self.tokenizer = load_causal_lm(subject.model)
        self.prompts = self._prompts(suite.prompts)
        self.domains = {name: self._prompts(source) for name, source in source_names(suite.domains).items()}
        self.negatives = {HUMAN: measure.human_texts(suite.num_unmarked, suite.tokens)} | {
            name: materials.cut(materials.some_texts(source, suite.num_unmarked), self.tokenizer, suite.tokens)
            for name, source in source_names(suite.negatives).items()
        }
        self.documents = (
            materials.some_texts(suite.finetune_texts, FINETUNE_TEXTS)
            if suite.finetune_texts
            else corpus_passages("train", FINETUNE_TEXTS, 128)
        )

        self.detector = Detector.from_pretrained(subject.detector, dtype=None)
        self.weights = weight_hashes(subject.model)
        scope = [self.weights, self.detector.id]
        self.cache = Cache(cache_folder, [*scope, "full length"] if suite.full_length else scope)
        starting_model = subject.load_starting_model(self.detector)
        self.bench = Bench(self.cache, starting_model, self.tokenizer, suite.tokens, suite.full_length)
        self.starting_author = Author(STARTING_MODEL, partial(Writer, starting_model, self.tokenizer))
        self.weight_attacks = [
            each
            for attack in weight_attacks
            for each in (attack.expanded(self.model, starting_model) if isinstance(attack, RestoreAttack) else [attack])
        ]

    def run(self) -> tuple[Report, list[Result]]:
        bench, first = self.bench, self.samplings[0]
        prompts = self._distinct_if_greedy(self.prompts, first)
        self.starting = bench.write(self.starting_author, prompts[: self.suite.num_unmarked], first)
        self.other_models = self._other_models()
        attacker = Attacker(bench, self.model, prompts, first, self.starting.texts, self.documents, self.subject.reward)

        author = Author(OURS, partial(Writer, self.model, self.tokenizer))
        ours = self._measure(Method(OURS, author, bench.scorer(OURS, self.detector)), attacker)
        ours.figures += tagged(self._only_ours(ours, attacker), sample=_sample_name(first))
        seed = int(self.detector.id[:7], 16)  # So that nobody chooses the rivals' keys.
        rivals = Rivals(bench, self.prompts, seed, self.subject.training.total_sharpening, partial(self._harm, ours))
        others = [self._measure(rivals.method(kind), attacker) for kind in dict.fromkeys(self.suite.baselines)]
        report = Report(
            weights=self.weights,
            detector_id=self.detector.id,
            samples=self._samples(),
            figures=ours.figures,
            baselines={result.method.name: result.figures for result in others},
            baseline_settings={other.method.name: other.method.settings for other in others if other.method.settings},
        )
        return report, [ours, *others]

    def _harm(self, ours: Result) -> tuning.Harm:
        if self.suite.tune_to == "accuracy":
            return tuning.lost_accuracy(*map(self.bench.rare_word_hits, (self.starting_author, ours.method.author)))
        ids = [prompt.ids for prompt in self.prompts[:TUNING_TEXTS]]
        return tuning.divergence(self.starting_author.writer(), ids, self.suite.tokens, fmean(ours.written.kl))

    def _measure(self, method: Method, attacker: Attacker) -> Result:
        """All that our mark and its rivals are compared on."""
        scorer, (first, *further) = method.scorer, self.samplings
        written = self.bench.write(method.author, attacker.prompts, first)
        result = Result(method, written, scorer.evidence(written.texts), scorer.evidence(self.starting.texts))
        figures = self._answers(method, first, attacker.prompts, self.starting.texts, written.texts)
        figures += separation(f"against {STARTING_MODEL}", result.marked, result.unmarked)
        for source, texts in (self.negatives | self.other_models).items():
            found = detection.false_positives(scorer, {source: texts})
            figures += tagged(found, topic="other_models" if source in self.other_models else None)
            figures += separation(f"against {source}", result.marked, scorer.evidence(texts))
        if written.kl:
            figures.append(mean(quality.KL, written.kl, NOT_NEGATIVE))
        count = len(self.starting.log_perplexity)
        before, after = (
            quality.by_token(side.log_perplexity[:count], side.texts[:count], self.tokenizer)
            for side in (self.starting, written)
        )
        figures.append(change("log-perplexity under the starting model", before, after))
        for attack, label in _labelled(self.text_attacks):
            figures += attacker.on_text(result, attack, label)
        result.figures = tagged(figures, sample=_sample_name(first))

        for sampling in further:
            prompts = self._distinct_if_greedy(self.prompts, sampling)
            theirs = self.bench.texts(self.starting_author, prompts[: self.suite.num_unmarked], sampling)
            figures = self._answers(
                method, sampling, prompts, theirs, self.bench.texts(method.author, prompts, sampling)
            )
            result.figures += tagged(figures, sample=_sample_name(sampling))
        result.figures += tagged(self._accuracy(method), sample=ACCURACY)
        return result

    def _answers(
        self, method: Method, sampling: Sampling, prompts: Sequence[Prompt], before: list[str], after: list[str]
    ) -> list[Figure]:
        """Detection of the answers `after`, and their quality against the starting model's, which may be fewer."""
        scorer, figures = method.scorer, []
        for asked in detection.prompt_settings(scorer, prompts):
            figures += detection.detection(scorer, after, asked)
            figures += detection.detection_of_openings(scorer, after, self.tokenizer, self.suite.lengths, asked)
            figures += detection.false_positives(scorer, {STARTING_MODEL: before}, asked and asked[: len(before)])

        prompts, after = prompts[: len(before)], after[: len(before)]
        if self.subject.reward is not None:
            figures.append(quality.reward_change(self.subject.reward, prompts, before, after))
        if judge := self.suite.judge:
            judged = change(
                model_name(quality.JUDGED, judge), self._judged(prompts, before), self._judged(prompts, after)
            )
            figures.append(judged.but(topic="judge"))
        if not sampling.is_greedy:
            varieties = []
            for author, texts in ((self.starting_author, before), (method.author, after)):
                again = self.bench.texts(author, prompts[:CHUNK_TEXTS], sampling, "Writing second answers")
                varieties.append(quality.variety(texts[:CHUNK_TEXTS], again, self.tokenizer))
            figures.append(change(quality.VARIETY, varieties[0], varieties[1], SHARE))
        return figures + quality.text_changes(before, after, self.tokenizer)

    def _accuracy(self, method: Method) -> list[Figure]:
        if method.keeps_the_model:
            return []
        authors, bench = (self.starting_author, method.author), self.bench
        figures = task_changes(*(bench.task_outcomes(author, self.tasks, self.suite.task_items) for author in authors))
        return [*figures, accuracy_change(RARE_WORDS, *map(bench.rare_word_hits, authors))]

    def _judged(self, prompts: Sequence[Prompt], texts: Sequence[str]) -> list[float | None]:
        def compute(pairs: Sequence[Any]) -> list[float | None]:
            return quality.log_perplexities(self._judge, *zip(*pairs, strict=True))

        pairs = [(prompt.content, text) for prompt, text in zip(prompts, texts, strict=True)]
        means = self.cache.for_each("Asking the judge", self.suite.judge, pairs, compute)
        return quality.by_token(means, texts, self.tokenizer)

    @cached_property
    def _judge(self) -> Writer:
        return Writer(*load_causal_lm(str(self.suite.judge)))

    def _only_ours(self, result: Result, attacker: Attacker) -> list[Figure]:
        scorer, sampling, figures = result.method.scorer, attacker.sampling, []
        if self.detector.kind == "keyed" and sampling == PLAIN:
            null = [found.score for found in result.unmarked]
            centre, spread, kl = fmean(null), pstdev(null), max(fmean(result.written.kl), 0)
            limit = fmean((2 * found.num_scored_tokens * kl) ** 0.5 for found in result.marked)
            shares = [(found.score - centre) / (spread * limit or 1) for found in result.marked]
            figures.append(mean("signal, as a share of the limit at this KL", shares))
        pairs = {}
        if self.suite.with_prompt and not scorer.reads_prompts:
            contexts = [quality.as_opening(prompt.content) for prompt in attacker.prompts]
            pairs[detection.WITH_PROMPT] = [
                self.detector.evidence_after(contexts[: len(side.texts)], side.texts)
                for side in (result.written, self.starting)
            ]
        for name, prompts in self.domains.items():
            prompts = self._distinct_if_greedy(prompts, sampling)
            sides = ((result.method.author, prompts), (self.starting_author, prompts[: self.suite.num_unmarked]))
            pairs[f"prompts from {name}"] = [scorer.evidence(self.bench.texts(*side, sampling)) for side in sides]
        for name, (ours, theirs) in pairs.items():
            figures += detection.rates("detection", name, ours, scorer.smallest_p_value) + separation(
                name, ours, theirs
            )
        for attack, label in _labelled(self.weight_attacks):
            figures += attacker.on_weights(result, attack, label)
        return figures

    def _other_models(self) -> dict[str, list[str]]:
        prompts, models = self.prompts[: self.suite.num_unmarked], list(dict.fromkeys(self.suite.other_models))
        names = numbered((model_name(OTHER_MODEL, model) for model in models), taken=self.negatives)
        return {
            name: self.cache.get(
                "Writing as another model",
                [model, [prompt.text for prompt in prompts], self.suite.tokens],
                partial(measure.other_model_texts, model, prompts, self.suite.tokens),
            )
            for name, model in zip(names, models, strict=True)
        }

    def _samples(self) -> dict[str, Sample]:
        suite = self.suite
        prompts = "prompts held out from training" if suite.prompts is None else "prompts that the owner chose"
        samples = {
            _sample_name(sampling): sampling.described(prompts, suite.tokens, suite.full_length)
            for sampling in self.samplings
        }
        return samples | {
            ACCURACY: Sample(description="The same items were put to the starting model and to this one.")
        }

    def _prompts(self, source: str | None) -> list[Prompt]:
        prompts = self.subject.prompts
        if source is not None:
            prompts = materials.read_prompts(source, self.suite.texts, self.tokenizer, self.subject)
        return materials.fitting_prompts(prompts, self.suite.texts, self.suite.tokens, context_length(self.model))

    @staticmethod
    def _distinct_if_greedy(prompts: list[Prompt], sampling: Sampling) -> list[Prompt]:
        """A prompt that is reused would give the same text again, which is no further evidence."""
        return list({tuple(prompt.ids): prompt for prompt in prompts}.values()) if sampling.is_greedy else prompts


def _sample_name(sampling: Sampling) -> str:
    return f"evaluation, {sampling}"


def _labelled(attacks: Sequence[Any]) -> list[tuple[Any, str]]:
    distinct = list(dict.fromkeys(attacks))
    return list(zip(distinct, numbered(attack.label for attack in distinct), strict=True))
