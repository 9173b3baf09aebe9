"""What co-training adds: the keyed detector against its untrained trust, and the classifier against No-FT."""

import argparse
import random
from pathlib import Path
from statistics import fmean

from detection import print_detection, print_mean
from scipy.stats import mannwhitneyu
from texts import generate, shuffled_texts

from trl_watermark import Detector
from trl_watermark.attacks.text import Editor
from trl_watermark.detectors.keyed.detector import KeyedDetector
from trl_watermark.detectors.keyed.trust import Trust


def frozen_trust(args: argparse.Namespace) -> None:
    """Both detectors judge the same edited texts, so the difference between their scores is paired."""
    detector = KeyedDetector.from_pretrained(args.run, dtype=None)
    editor = Editor(shuffled_texts(args.prompts)[-200:], random.Random(0))
    rows = generate(f"{args.run}/model", args.prompts, "sampled", args.texts, args.tokens, args.cache / "sampled.jsonl")
    texts = [editor.substitute(row["text"], 0.2) for row in rows if len(row["ids"]) == args.tokens]
    trained = print_detection("co-trained", texts, detector)
    detector.trust = Trust().to(detector.backbone.device)
    frozen = print_detection("frozen", texts, detector)
    print_mean("gain in score", [ours - theirs for ours, theirs in zip(trained, frozen, strict=True)])


def both_models(args: argparse.Namespace) -> list[list[str]]:
    """Both models continue the same prompts, whose topics a classifier would otherwise tell apart."""
    ours = generate(f"{args.run}/model", args.prompts, "sampled", args.texts, args.tokens, args.cache / "sampled.jsonl")
    cache = args.cache.parent / f"start-{args.tokens}.jsonl"
    theirs = generate(args.starting_model, args.prompts, "sampled", args.texts, args.tokens, cache, seed=1)
    return [[row["text"] for row in rows] for rows in (ours, theirs)]


def print_auc(marked: list[float], unmarked: list[float]) -> None:
    test = mannwhitneyu(marked, unmarked, alternative="greater")
    print(f"AUC {test.statistic / len(marked) / len(unmarked):.3f}, p = {test.pvalue:.2g} against 0.5")


def against_starting_model(args: argparse.Namespace) -> None:
    detector, (ours, theirs) = Detector.from_pretrained(args.run, dtype=None), both_models(args)
    print_auc(print_detection("this model", ours, detector), print_detection("starting model", theirs, detector))


def sequential_code(args: argparse.Namespace) -> None:
    """Scores and matched sentences, for the run's model, the starting model and news articles."""
    detector = Detector.from_pretrained(args.run, dtype=None)
    articles = (detector.tokenizer.encode(text[:4000]) for text in shuffled_texts(args.prompts)[::-1][: 4 * args.texts])
    sets = dict(zip(("this model", "starting model"), both_models(args), strict=True))
    sets["human"] = [detector.tokenizer.decode(ids[: args.tokens]) for ids in articles]
    evidence = {name: detector.evidence(texts) for name, texts in sets.items()}
    for name, found in evidence.items():
        matches = [reward > 0 for rewards in detector.rewards(sets[name]) for _, reward in rewards]
        flagged = {fpr: f"{fmean(e.p_value <= fpr for e in found):.1%}" for fpr in (0.1, 0.05, 0.01)}
        print(f"{name}, {len(found)} texts: {fmean(matches):.1%} of {len(matches)} sentences match; flagged {flagged}")
        if name != "this model":
            print_auc(*([e.score for e in evidence[source]] for source in ("this model", name)))


def main() -> None:
    studies = {"frozen-trust": frozen_trust, "auc": against_starting_model, "sequential": sequential_code}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("run")
    parser.add_argument("--starting-model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--prompts", type=Path, required=True, help="news articles, with a 'text' column")
    parser.add_argument("--cache", type=Path, required=True, help="a folder for this model's samples")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--texts", type=int, default=192)
    args = parser.parse_args()
    studies[args.study](args)


if __name__ == "__main__":
    main()
