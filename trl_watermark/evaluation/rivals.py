"""The rivals of one evaluation, each made ready on the starting model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from transformers import set_seed

from trl_watermark.data.prompts import Prompt
from trl_watermark.detectors.key import Key
from trl_watermark.detectors.learned.published_classifier import PublishedClassifier
from trl_watermark.evaluation.baselines import RedGreen, SynthID, TunableBaseline
from trl_watermark.evaluation.distortion_free import ExponentialMinimum, InverseTransform
from trl_watermark.evaluation.gaussmark import GaussMark
from trl_watermark.evaluation.methods import Author, Bench, CachedScorer, Method
from trl_watermark.evaluation.negatives import TrainingNegatives
from trl_watermark.evaluation.tuning import Harm, best_gaussmark_layer, tune
from trl_watermark.evaluation.writer import Writer

TUNING_TEXTS = 32
NO_FT_NEGATIVES = 256


@dataclass(frozen=True)
class Rivals:
    bench: Bench
    prompts: Sequence[Prompt]
    seed: int
    sharpening: float  # Our mark's, which the tuned rivals get too.
    harm: Callable[[], Harm]

    def method(self, kind: str) -> Method:
        bench = self.bench
        made_of = (bench.starting_model, bench.tokenizer, self.seed)
        if kind == "no-ft":
            return self._no_fine_tuning()
        if kind == "kgw":
            return self._tuned("KGW", RedGreen(*made_of), "a bias of")
        if kind == "gaussmark":
            ids = [prompt.ids for prompt in self.prompts[:TUNING_TEXTS]]
            layer = bench.cache.get(
                "Choosing a layer: GaussMark",
                [ids, bench.num_tokens],
                lambda: best_gaussmark_layer(self._unmarked(), ids, bench.num_tokens, self.seed),
            )
            return self._tuned("GaussMark", GaussMark(*made_of, layer), f"noise in {layer} with a relative spread of")
        makers: dict[str, tuple[str, Callable[..., SynthID | ExponentialMinimum | InverseTransform]]] = {
            "synthid": ("SynthID-Text", SynthID),
            "exp": ("EXP", ExponentialMinimum),
            "its": ("ITS", InverseTransform),
        }
        name, make = makers[kind]
        rival = make(*made_of)
        return Method(name, Author(name, rival.writer), bench.scorer(name, rival), keeps_the_model=True)

    def _unmarked(self) -> Writer:
        return Writer(self.bench.starting_model, self.bench.tokenizer)

    def _tuned(self, name: str, rival: TunableBaseline, unit: str) -> Method:
        rival.sharpening, harm = self.sharpening, self.harm()
        inputs = [unit, harm.name, self.sharpening]
        rival.strength = self.bench.cache.get(f"Tuning: {name}", inputs, lambda: tune(rival, harm))
        chosen = f"{unit} {rival.strength:.3g}, logits scaled by {self.sharpening:.3g}"
        scorer = self.bench.scorer(f"{name}, {rival.layer}" if isinstance(rival, GaussMark) else name, rival)
        author = Author(f"{name}, {chosen}", cache(rival.writer))
        return Method(name, author, scorer, f"{chosen}, tuned to {harm.name}")

    def _no_fine_tuning(self) -> Method:
        """The paper's ablation: a classifier trained against human text, for a model that is left as it is."""
        bench = self.bench

        @cache
        def classifier() -> PublishedClassifier:
            set_seed(0)  # A resumed evaluation must get the classifier whose scores it has kept.
            sizes = {"num_negatives": NO_FT_NEGATIVES, "num_calibration_texts": NO_FT_NEGATIVES}
            key = Key(self.seed.to_bytes(32))
            detector = PublishedClassifier(bench.starting_model, bench.tokenizer, key, negatives=["human"], **sizes)
            negatives = TrainingNegatives(bench.starting_model, bench.tokenizer, self.prompts, [], ["none"])
            detector.prepare(negatives)
            detector.calibrate(negatives)
            return detector

        scorer = CachedScorer(
            bench.cache, f"No-FT on {len(self.prompts)} prompts", classifier, 1 / (1 + NO_FT_NEGATIVES)
        )
        return Method("No-FT", Author("No-FT", self._unmarked), scorer, keeps_the_model=True)
