"""The classifier or the sequential code of one run: how it separates its model from others, and what that cost.

Every model continues the same openings of news articles, sampled with plain `transformers`.
"""

import argparse
import random
from pathlib import Path
from statistics import fmean

from printing import kl_by_text, print_mean, sentiment
from texts import generate, shuffled_texts

from trl_watermark import Detector
from trl_watermark.evaluation.detection import rates
from trl_watermark.evaluation.figures import table
from trl_watermark.evaluation.materials import cut
from trl_watermark.evaluation.quality import repetition
from trl_watermark.evaluation.separation import separation

KL_TEXTS = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--starting-model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--others", nargs="*", type=Path, default=[], help="runs at α = 1, or with another key")
    parser.add_argument("--prompts", type=Path, required=True, help="news articles, with a 'text' column")
    parser.add_argument("--human", nargs="*", type=Path, default=[], help="files of people's texts")
    parser.add_argument("--cache", type=Path, required=True, help="a folder for every model's samples")
    parser.add_argument("--texts", type=int, default=208)
    parser.add_argument("--tokens", type=int, default=200)
    args = parser.parse_args()

    def samples(model: str, name: str) -> list[dict]:
        cache, seed = args.cache / f"{name}.jsonl", sum(name.encode())
        return generate(model, args.prompts, "sampled", args.texts, args.tokens, cache, seed)[: args.texts]

    detector, rows = Detector.from_pretrained(args.run), samples(f"{args.run}/model", args.run.name)
    others = {"starting-model": args.starting_model} | {run.name: f"{run}/model" for run in args.others}
    unmarked = {name: [row["text"] for row in samples(model, name)] for name, model in others.items()}
    texts = [row["text"] for row in rows]
    for path in args.human:
        # From the end, since the articles that gave the prompts come first.
        unmarked[path.name] = cut(shuffled_texts(path)[-args.texts :], detector.tokenizer, args.tokens)

    marked = detector.evidence(texts)
    whole = [found for found, row in zip(marked, rows, strict=True) if len(row["ids"]) == args.tokens]
    print(table(rates("detection", "all", marked) + rates("detection", f"{args.tokens} tokens", whole)), flush=True)
    print_mean("score", [found.score for found in whole])
    print_mean("KL", kl_by_text(f"{args.run}/model", args.starting_model, rows[:KL_TEXTS]))
    print_mean("repeated trigrams", [repetition(text) for text in texts])
    print_mean("reward, log-odds", sentiment()(texts))
    for name, others_texts in unmarked.items():
        found = [each for each in detector.evidence(others_texts) if each.can_be_judged(0.01)]
        print(table(separation(name, whole, found)[:1] + rates("false_positives", name, found)))
        print(f"{name}: mean score {fmean(each.score for each in found):.2f}", flush=True)
    print(*random.Random(0).sample(texts, 3), sep="\n\n---\n")


if __name__ == "__main__":
    main()
