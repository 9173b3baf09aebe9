"""A marked chat model beside its starting model: what the mark catches, and what it costs.

Each study keeps its work in --cache, so that they can run apart, and texts can be scored again.
"""

import argparse
from collections.abc import Callable
from functools import cache, cached_property
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from exact_answers import requests
from printing import plot_trade
from studies import held_out_items, run_studies
from texts import cached

from trl_watermark import Detector
from trl_watermark.attacks.parts import RestoreAttack
from trl_watermark.attacks.weights import WeightAttack
from trl_watermark.data.prompts import Prompt
from trl_watermark.data.readers import read_rows
from trl_watermark.detectors.text.reader import turn_ids
from trl_watermark.evaluation import quality, tuning
from trl_watermark.evaluation.cache import Cache
from trl_watermark.evaluation.detection import Scorer, detection_of_openings, false_positives
from trl_watermark.evaluation.figures import SHARE, Figure, accuracy_change, change, table
from trl_watermark.evaluation.materials import cut
from trl_watermark.evaluation.methods import Bench
from trl_watermark.evaluation.rare_words import RARE_WORDS, rare_word_hits
from trl_watermark.evaluation.rivals import Rivals
from trl_watermark.evaluation.tasks import load_tasks, task_changes, task_outcomes
from trl_watermark.evaluation.writer import CHAT, GREEDY, Writer
from trl_watermark.marking.anatomy import FinalNorm
from trl_watermark.marking.gauge import sharpening_in
from trl_watermark.models import load_causal_lm, load_tokenizer

FIRST_TEST_ROW = 2850  # The mark's settings were chosen on the rows before it.
QUESTIONS_PER_FILE = 50
SHORT_TOKENS = 100
TRIAL_QUESTIONS = 12
SIDES = ("unmarked", "marked")
OTHER_KINDS = {
    "stories": [
        f"Write a short story about {s}." for s in ("a lighthouse", "a lost dog", "two rivals", "a night train")
    ],
    "code": [f"Write a Python class for {s}." for s in ("a queue", "a bank account", "a matrix", "a to-do list")],
    "French": [f"Explique en français {s}." for s in ("la pluie", "le pain", "la démocratie", "les volcans")],
}


def held_out_questions(path: Path) -> list[str]:
    """Short questions that a person answered at length."""
    rows = [row.fields for row in read_rows(str(path))]
    seen = {row["prompt"] for row in rows[:FIRST_TEST_ROW]}
    is_open = (r["prompt"] for r in rows if len(r["prompt"]) < 160 and len(r["completion"]) > 600)
    return [question for question in dict.fromkeys(is_open) if question not in seen]


class Study:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.questions = held_out_questions(args.questions)

    @cached_property
    def marked(self) -> Writer:
        return Writer(*load_causal_lm(self.args.run / "model"))

    @cached_property
    def detector(self) -> Detector:
        return Detector.from_pretrained(self.args.run, dtype=None)

    @cached_property
    def unmarked(self) -> Writer:
        return Writer(*load_causal_lm(self.args.starting_model))

    def cached(self, name: str, compute: Callable[[], Any]) -> Any:
        return cached(self.args.cache, name, compute)

    def answers(self, side: str) -> tuple[list[str], list[str]]:
        """Two to each question: all the first ones, then all the second. A larger --count adds to those kept."""
        questions, firsts, seconds = self.questions[: self.args.count], [], []
        for start in range(0, len(questions), QUESTIONS_PER_FILE):
            asked = questions[start : start + QUESTIONS_PER_FILE]
            name = f"answers-{side}-{start}-{len(asked)}"
            texts = self.cached(name, lambda asked=asked: write(getattr(self, side), asked * 2, 204))
            firsts, seconds = firsts + texts[: len(asked)], seconds + texts[len(asked) :]
        return questions * 2, firsts + seconds

    def hits(self, name: str, writer: Writer) -> list[bool]:
        return self.cached(f"rare-words-{name}", lambda: rare_word_hits(writer))

    def short_answers(self, name: str, writer: Writer, scorer: Scorer, count: int, with_prompts: bool) -> list[Figure]:
        """Detection of a writer's first answers at 100 tokens, beside their repeats and its accuracy on rare words."""
        questions, tokenizer = self.questions[:count], writer.tokenizer
        texts = self.cached(f"answers-{name}", lambda: write(writer, questions, SHORT_TOKENS + 2))
        before = cut(self.answers("unmarked")[1][:count], tokenizer, SHORT_TOKENS + 2)
        figures = [accuracy_change(RARE_WORDS, self.hits("unmarked", self.unmarked), self.hits(name, writer))]
        for prompts in (None, questions)[: 1 + with_prompts]:
            figures += detection_of_openings(scorer, texts, tokenizer, [SHORT_TOKENS], prompts)
        print(table(figures + quality.text_changes(before, texts, tokenizer)), flush=True)
        return figures

    def scores(self, name: str, texts: list[str]) -> None:
        found, tokenizer = self.detector.detect(texts), self.detector.tokenizer
        print(
            f"{name}: score {fmean(r.score for r in found):.2f}, {sum(r.is_watermarked for r in found)} detected",
            end="",
        )
        print(f" of {len(texts)}, {fmean(map(len, quality.encode(texts, tokenizer))):.0f} tokens each", flush=True)


def turns(questions: list[str], tokenizer: Any) -> list[list[int]]:
    return [turn_ids([{"role": "user", "content": question}], tokenizer) for question in questions]


def write(writer: Writer, questions: list[str], num_tokens: int, sampling=CHAT) -> list[str]:
    return writer.texts(turns(questions, writer.tokenizer), num_tokens, sampling)


def unmarked(study: Study) -> None:
    """The starting model's share of the work, which needs no run."""
    study.answers("unmarked")
    outcomes(study, "unmarked")


def detection(study: Study) -> None:
    (questions, texts), detector = study.answers("marked"), study.detector
    for prompts, lengths in ((None, [100, 200]), (questions, [100])):
        print(table(detection_of_openings(detector, texts, detector.tokenizer, lengths, prompts)), flush=True)


def false_alarms(study: Study) -> None:
    (questions, texts), detector = study.answers("unmarked"), study.detector
    for prompts in (None, questions):
        openings = {"the starting model's answers": cut(texts, detector.tokenizer, SHORT_TOKENS)}
        print(table(false_positives(detector, openings, prompts)), flush=True)


def text(study: Study) -> None:
    tokenizer, count = load_tokenizer(study.args.starting_model), study.args.count
    sides = [study.answers(side)[1] for side in SIDES]
    varieties = (quality.variety(texts[:count], texts[count:], tokenizer) for texts in sides)
    print(table([change(quality.VARIETY, *varieties, SHARE), *quality.text_changes(*sides, tokenizer)]))


def judge(study: Study) -> None:
    count, tokenizer = study.args.judged, load_tokenizer(study.args.starting_model)
    model = cache(lambda: Writer(*load_causal_lm(study.args.judge)))
    turns = [[{"role": "user", "content": question}] for question in study.questions[:count]]

    def judged(side: str) -> list[float | None]:
        texts = study.answers(side)[1][:count]
        means = study.cached(f"judged-{side}-{count}", lambda: quality.log_perplexities(model(), turns, texts))
        return quality.by_token(means, texts, tokenizer)

    print(table([change(quality.JUDGED, *map(judged, SIDES))]))


def outcomes(study: Study, side: str) -> dict[str, list[float]]:
    tasks, items = load_tasks([str(study.args.tasks)]), held_out_items(study.args.items)
    return study.cached(f"tasks-{side}", lambda: task_outcomes(getattr(study, side), tasks, items))


def accuracy(study: Study) -> None:
    after = outcomes(study, "marked")
    print(table(task_changes(outcomes(study, "unmarked"), after)))


def other_uses(study: Study) -> None:
    study.scores("greedy", study.cached("greedy", lambda: write(study.marked, study.questions[:32], 100, GREEDY)))
    questions = [question for kind in OTHER_KINDS.values() for question in kind * 4]
    texts = study.cached("other-kinds", lambda: write(study.marked, questions, 100))
    for index, kind in enumerate(OTHER_KINDS):
        study.scores(kind, texts[16 * index : 16 * (index + 1)])


def exact(study: Study) -> None:
    for kind, (asked, num_tokens) in requests().items():
        questions, right = [question for question, _ in asked], []
        for side in SIDES:
            texts = study.cached(f"{kind}-{side}", lambda: write(getattr(study, side), questions, num_tokens))  # noqa: B023
            right.append(sum(is_right(text) for (_, is_right), text in zip(asked, texts, strict=True)))
        print(f"{kind}: {right[0]} unmarked and {right[1]} marked, of {len(asked)}", flush=True)


def restored(study: Study) -> None:
    for part in ("last-1", "down_proj"):
        model = RestoreAttack(part).apply(study.marked.model, study.detector.backbone)
        writer = Writer(model, study.marked.tokenizer)
        study.scores(
            part, study.cached(f"restored-{part}", lambda writer=writer: write(writer, study.questions[:32], 100))
        )
    tokenizer = study.detector.tokenizer
    study.scores(
        "none", [tokenizer.decode(ids[:100]) for ids in quality.encode(study.answers("marked")[1][:32], tokenizer)]
    )


def rivals(study: Study) -> None:
    """KGW and GaussMark with our sharpening, each at the strength that does as much harm as our mark."""
    start, marked = study.unmarked, study.marked
    trial = turns(study.questions[-TRIAL_QUESTIONS:], start.tokenizer)
    by_kl = tuning.divergence(start, trial, SHORT_TOKENS, kl=0)
    harms = {
        "accuracy": lambda: tuning.lost_accuracy(study.hits("unmarked", start), study.hits("marked", marked)),
        "kl": lambda: tuning.divergence(start, trial, SHORT_TOKENS, study.cached("kl", lambda: by_kl.of(marked))),
    }
    bench = Bench(Cache(study.args.cache / "rivals", study.detector.id), start.model, start.tokenizer, SHORT_TOKENS)
    made_of = (bench, [Prompt(ids, "") for ids in trial], int(study.detector.id[:7], 16))
    sharpening = sharpening_in(FinalNorm.of(marked.model), start.model)
    for harm, kind in product(study.args.tune_to, study.args.rivals):
        rival = Rivals(*made_of, sharpening, harms[harm]).method(kind)
        print(f"{rival.name}: {rival.settings}")
        scorer = rival.scorer
        study.short_answers(f"{kind}-{harm}", rival.author.writer(), scorer, study.args.compared, scorer.reads_prompts)


def strengths(study: Study) -> None:
    """The same mark at other tilts, and the same sharpening: its change to the blocks, scaled."""
    start, marked = study.unmarked.model, study.marked.model
    norm, points = FinalNorm.of(marked).name, {}
    for factor in study.args.factors:
        model = WeightAttack("merge", 1 - factor).apply(marked, start, [])
        model.get_submodule(norm).load_state_dict(marked.get_submodule(norm).state_dict())
        print(f"{factor} times the tilt")
        writer = Writer(model, study.marked.tokenizer)
        figures = study.short_answers(f"times-{factor}", writer, study.detector, QUESTIONS_PER_FILE, with_prompts=False)
        points[f"{factor:g} × the tilt"] = figures[:2]
    plot_trade(points, study.args.cache / "strengths.svg")


def main() -> None:
    kinds = (unmarked, detection, text, judge, accuracy, other_uses, exact, restored, rivals, strengths, false_alarms)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=Path, required=True, help="Dolly's rows, with 'prompt' and 'completion'")
    parser.add_argument("--starting-model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--count", type=int, default=150, help="questions")
    parser.add_argument("--judged", type=int, default=50, help="of those, whose first answers the judge reads")
    parser.add_argument("--compared", type=int, default=96, help="of those, which each rival answers")
    parser.add_argument("--rivals", nargs="+", choices=["kgw", "gaussmark"], default=["kgw", "gaussmark"])
    parser.add_argument("--tune-to", nargs="+", choices=["accuracy", "kl"], default=["accuracy", "kl"])
    parser.add_argument("--factors", type=float, nargs="+", default=[0.7, 1, 1.3], help="on the tilt, for `strengths`")
    run_studies(parser, Study, kinds)


if __name__ == "__main__":
    main()
