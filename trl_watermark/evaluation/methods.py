"""A watermark as an evaluation sees it: something that writes texts, and something that judges them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase, set_seed

from trl_watermark.data.prompts import Prompt
from trl_watermark.detectors.base import Evidence
from trl_watermark.detectors.key import Key
from trl_watermark.detectors.learned.classifier import ClassifierDetector
from trl_watermark.detectors.text.cleaning import normalize
from trl_watermark.evaluation.baselines import Baseline, RedGreen, SynthID
from trl_watermark.evaluation.cache import CHUNK_TEXTS, Cache
from trl_watermark.evaluation.distortion_free import ExponentialMinimum, InverseTransform
from trl_watermark.evaluation.negatives import TrainingNegatives
from trl_watermark.generation.sampler import Samples, sample_in_batches
from trl_watermark.models import mean_kl, token_logprobs

NAMES = {"kgw": "KGW", "exp": "EXP", "its": "ITS", "synthid": "SynthID-Text", "no-ft": "No-FT"}
TUNING_TEXTS = 32

type Writer = PreTrainedModel | Baseline
Judge = Callable[[Sequence[str]], list[Evidence]]


@dataclass(frozen=True)
class Written:
    """Texts. The first chunk's have their log-perplexity under the starting model, and their KL if it is known."""

    texts: list[str]
    kl: list[float]
    log_perplexity: list[float]


@dataclass(frozen=True)
class Method:
    name: str
    written: Written
    judge: Judge
    smallest_p_value: float = 0.0


@dataclass
class Bench:
    """Writes and judges through the cache."""

    cache: Cache
    starting_model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    num_tokens: int
    full_length: bool = False

    def write(self, name: str, prompts: Sequence[Prompt], writer: Callable[[], Writer]) -> Written:
        """`writer` is called only if something is missing from the cache."""
        made, ids = cache(writer), [prompt.ids for prompt in prompts]
        first, description = ids[:CHUNK_TEXTS], f"Writing: {name}"
        written = Written(**self.cache.get(description, [first, self.num_tokens], lambda: self._costed(made(), first)))
        rest = self.cache.for_each(
            f"Writing more: {name}", self.num_tokens, ids[CHUNK_TEXTS:], lambda chunk: self.texts(made(), chunk)
        )
        return replace(written, texts=written.texts + rest)

    def texts(self, writer: Writer, ids: Sequence[list[int]]) -> list[str]:
        return [text for samples in self._sample(writer, ids) for text in samples.texts(self.tokenizer)]

    def cached(self, name: str, judge: Judge, cleans: bool = True) -> Judge:
        """A judge that `cleans` its texts isn't asked again about one that an edit left the same after cleaning."""
        known: dict[str, Any] = {}

        def key(text: str) -> str:
            return normalize(text) if cleans else text

        def compute(texts: Sequence[str]) -> list[Any]:
            new = [text for text in texts if key(text) not in known]
            known.update(
                (key(t), [e.score, e.p_value, e.num_scored_tokens])
                for t, e in zip(new, judge(new) if new else [], strict=True)
            )
            return [known[key(text)] for text in texts]

        def evidence(texts: Sequence[str]) -> list[Evidence]:
            rows = self.cache.for_each(f"Judging: {name}", None, texts, compute)
            known.update(zip(map(key, texts), rows, strict=True))
            return [Evidence(*row) for row in rows]

        return evidence

    def baseline(self, kind: str, prompts: Sequence[Prompt], kl: float, seed: int) -> Method:
        """A rival on the starting model. KGW is tuned to cost `kl`, and the others cost none on average."""
        name = NAMES[kind]
        if kind == "no-ft":
            written = self.write(name, prompts, lambda: self.starting_model)
            classifier = _NoFineTuning(self, prompts)
            judge = self.cached(f"{name} on {len(prompts)} prompts", lambda texts: classifier.detector.evidence(texts))
            return Method(name, written, judge, smallest_p_value=1 / (1 + classifier.NUM_NEGATIVES))
        kinds = {"kgw": RedGreen, "exp": ExponentialMinimum, "its": InverseTransform, "synthid": SynthID}
        rival: Baseline = kinds[kind](self.starting_model, self.tokenizer, seed)  # type: ignore[abstract]

        ids = [prompt.ids for prompt in prompts[:TUNING_TEXTS]]

        def bias_of(lists: RedGreen) -> float:
            return lists.bias_for(next(self._sample(self.starting_model, ids)), kl)

        def tuned() -> Baseline:
            if isinstance(rival, RedGreen):
                rival.bias = self.cache.get(f"Tuning: {name}", [kl, ids, self.num_tokens], lambda: bias_of(rival))
            return rival

        label = f"{name} at KL {kl:.3f}" if kind == "kgw" else name
        return Method(name, self.write(label, prompts, tuned), self.cached(name, rival.evidence))

    def _sample(self, writer: Writer, ids: Sequence[list[int]]) -> Iterator[Samples]:
        model, processor = (writer.model, writer.new_processor) if isinstance(writer, Baseline) else (writer, None)
        return sample_in_batches(model, self.tokenizer, ids, self.num_tokens, processor, may_stop=not self.full_length)

    def _costed(self, writer: Writer, ids: Sequence[list[int]]) -> dict[str, Any]:
        start, written = self.starting_model, Written([], [], [])
        model = start if isinstance(writer, Baseline) else writer
        for samples in self._sample(writer, ids):
            written.texts.extend(samples.texts(self.tokenizer))
            if isinstance(writer, RedGreen):
                written.kl.extend(writer.kl_by_text(samples))
            states = samples.hidden if model is start else samples.states_in(start)
            for ours, theirs, tokens, mask in zip(
                samples.hidden, states, samples.response_ids, samples.response_mask, strict=True
            ):
                written.log_perplexity.append(-token_logprobs(start, theirs[mask], tokens[mask]).mean().item())
                if model is not start:
                    written.kl.append(mean_kl(model, ours[mask], start, theirs[mask]))
        return vars(written)


@dataclass
class _NoFineTuning:
    """The paper's ablation: a classifier trained against human text, for a model that is left as it is."""

    bench: Bench
    prompts: Sequence[Prompt]
    NUM_NEGATIVES = 256

    @cached_property
    def detector(self) -> ClassifierDetector:
        set_seed(0)  # A resumed evaluation must get the classifier whose scores it has kept.
        model, tokenizer, count = self.bench.starting_model, self.bench.tokenizer, self.NUM_NEGATIVES
        sizes = {"num_negatives": count, "num_calibration_texts": count}
        detector = ClassifierDetector(model, tokenizer, Key.generate(), negatives=["human"], **sizes)
        negatives = TrainingNegatives(model, tokenizer, self.prompts, [], ["none"])
        detector.prepare(negatives)
        detector.calibrate(negatives)
        return detector
