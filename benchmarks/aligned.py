"""A run of `trlwm align` beside its twin at α = 1: what the mark catches, what it costs, and what it outlasts.

Every model continues the same openings of news articles. Each study keeps its work in --cache.
"""

import argparse
import random
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean

from printing import kl_by_text, print_detection, print_mean, sentiment
from studies import held_out_items, run_studies
from texts import cached, generate, shuffled_texts

from trl_watermark.attacks.text import Editor
from trl_watermark.data.corpus import corpus_passages
from trl_watermark.data.prompts import Prompt
from trl_watermark.detectors.keyed.detector import KeyedDetector
from trl_watermark.detectors.keyed.trust import Trust
from trl_watermark.evaluation import quality
from trl_watermark.evaluation.cache import Cache
from trl_watermark.evaluation.detection import detection_of_openings
from trl_watermark.evaluation.figures import SHARE, change, table
from trl_watermark.evaluation.materials import cut
from trl_watermark.evaluation.methods import Author, Bench, Method, Written
from trl_watermark.evaluation.robustness import Attacker, Result
from trl_watermark.evaluation.study import FINETUNE_TEXTS
from trl_watermark.evaluation.suite import Suite
from trl_watermark.evaluation.tasks import load_tasks, task_changes, task_outcomes
from trl_watermark.evaluation.writer import PLAIN, Writer
from trl_watermark.models import load_causal_lm

TOKENS, SHORT_TOKENS = 200, 128
FEW_TEXTS = 32  # For KL, variety and the judge.


class Study:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.detector = KeyedDetector.from_pretrained(args.run, dtype=None)
        self.tokenizer = self.detector.tokenizer
        self.sides = (args.twin, args.run)

    def rows(self, run: Path | None, kind: str = "", decoding: str = "sampled", **sizes: int) -> list[dict]:
        """The samples of a run's model, or with None of the starting model. Another `kind` gives other samples."""
        name = (run.name if run else "start") + kind
        model = f"{run}/model" if run else self.args.starting_model
        sizes = {"count": self.args.texts if run else self.args.texts // 2, "length": TOKENS} | sizes
        path = self.args.cache / f"{name}.jsonl"
        return generate(model, self.args.prompts, decoding, **sizes, cache=path, seed=sum(name.encode()))

    def texts(self, run: Path | None, *how: str, **sizes: int) -> list[str]:
        return [row["text"] for row in self.rows(run, *how, **sizes)]

    def whole_texts(self, run: Path | None, count: int) -> list[str]:
        return [row["text"] for row in self.rows(run) if len(row["ids"]) == TOKENS][:count]

    @cached_property
    def prompts(self) -> list[Prompt]:
        return [Prompt(row["prompt_ids"], self.tokenizer.decode(row["prompt_ids"])) for row in self.rows(self.args.run)]


def detection(study: Study) -> None:
    run = study.args.run
    cold = study.texts(run, "-nucleus", "nucleus", count=study.args.attacked, length=SHORT_TOKENS + 2)
    for texts, lengths in ((study.texts(run), [SHORT_TOKENS, TOKENS]), (cold, [SHORT_TOKENS])):
        print(table(detection_of_openings(study.detector, texts, study.tokenizer, lengths)), flush=True)


def text(study: Study) -> None:
    twins, ours = map(study.texts, study.sides)
    reward = sentiment()
    starting, *rewards = (reward(texts) for texts in (study.texts(None), twins, ours))
    print_mean("reward of the starting model", starting)
    varieties = (
        quality.variety(study.texts(run)[:FEW_TEXTS], study.texts(run, "-again", count=FEW_TEXTS), study.tokenizer)
        for run in study.sides
    )
    changes = [change(quality.REWARD, *rewards), change(quality.VARIETY, *varieties, SHARE)]
    print(table(changes + quality.text_changes(twins, ours, study.tokenizer)))
    articles = cut(shuffled_texts(study.args.prompts)[: len(ours)], study.tokenizer, TOKENS)
    print_mean("repeated trigrams in the articles", list(map(quality.repetition, articles)))
    gains = [fmean(side) - fmean(starting) for side in rewards]
    print(f"gain kept: {gains[1] / gains[0]:.0%}")
    rows = study.rows(study.args.run)[:FEW_TEXTS]
    print_mean("KL", kl_by_text(f"{study.args.run}/model", study.args.starting_model, rows))


def judge(study: Study) -> None:
    writer, prompts = Writer(*load_causal_lm(study.args.judge)), [prompt.text for prompt in study.prompts[:FEW_TEXTS]]

    def judged(run: Path) -> list[float | None]:
        texts = [study.tokenizer.decode(row["ids"][:SHORT_TOKENS]) for row in study.rows(run)[:FEW_TEXTS]]
        means = cached(study.args.cache, f"judged-{run.name}", lambda: quality.log_perplexities(writer, prompts, texts))
        return quality.by_token(means, texts, study.tokenizer)

    print(table([change(quality.JUDGED, *map(judged, study.sides))]))


def accuracy(study: Study) -> None:
    tasks, items = load_tasks([str(study.args.tasks)]), held_out_items(study.args.items)

    def outcomes(run: Path) -> dict[str, list[float]]:
        writer = Writer(*load_causal_lm(run / "model"))
        return cached(study.args.cache, f"tasks-{run.name}", lambda: task_outcomes(writer, tasks, items))

    print(table(task_changes(*map(outcomes, study.sides))))


def attacks(study: Study) -> None:
    """By the code of `trlwm evaluate`, on the samples that the other studies have."""
    args, detector = study.args, study.detector
    suite = Suite(texts=args.attacked, tokens=TOKENS, attacks=args.attack)
    model, tokenizer = load_causal_lm(args.run / "model")
    bench = Bench(Cache(args.cache / "attacks", detector.id), detector.backbone, tokenizer, TOKENS, full_length=True)
    ours, theirs = (study.whole_texts(run, args.attacked) for run in (args.run, None))
    scorer = bench.scorer("ours", detector)
    method = Method("ours", Author("ours", partial(Writer, model, tokenizer)), scorer)
    result = Result(method, Written(ours, [], []), scorer.evidence(ours), scorer.evidence(theirs))
    documents = corpus_passages("train", FINETUNE_TEXTS, 128)
    attacker = Attacker(bench, model, study.prompts[: args.attacked], PLAIN, theirs, documents, None)
    for attack in suite.text_attacks():
        print(table(attacker.on_text(result, attack, attack.label)), flush=True)
    for attack in suite.weight_attacks():
        print(table(attacker.on_weights(result, attack, attack.label)), flush=True)


def trust(study: Study) -> None:
    """What co-training adds. Both detectors judge the same edited texts, so the difference is paired."""
    detector, editor = study.detector, Editor(shuffled_texts(study.args.prompts)[-200:], random.Random(0))
    texts = [editor.substitute(text, 0.2) for text in study.whole_texts(study.args.run, study.args.attacked)]
    trained, learned = print_detection("co-trained", texts, detector), detector.trust
    detector.trust = Trust().to(detector.backbone.device)
    frozen = print_detection("frozen", texts, detector)
    detector.trust = learned
    print_mean("gain in score", [ours - theirs for ours, theirs in zip(trained, frozen, strict=True)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--twin", type=Path, required=True)
    parser.add_argument("--prompts", type=Path, required=True, help="news articles, with a 'text' column")
    parser.add_argument("--attack", nargs="+", default=[], help="as `trlwm evaluate` takes them")
    parser.add_argument("--starting-model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--texts", type=int, default=208)
    parser.add_argument("--attacked", type=int, default=64, help="texts for each attack, and at chat sampling")
    run_studies(parser, Study, (detection, text, judge, accuracy, attacks, trust))


if __name__ == "__main__":
    main()
