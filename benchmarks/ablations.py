"""What co-training adds: the keyed detector against its untrained gate, and the classifier against No-FT."""

import argparse
import random
from pathlib import Path

from detection import print_detection, print_mean
from scipy.stats import mannwhitneyu
from texts import generate, shuffled_texts

from trl_watermark import Detector
from trl_watermark.attacks.text import Editor
from trl_watermark.detectors.gate import Gate
from trl_watermark.detectors.keyed import KeyedDetector


def frozen_gate(args: argparse.Namespace) -> None:
    """Both gates judge the same edited texts, so the difference between their scores is paired."""
    detector = KeyedDetector.from_pretrained(args.run, dtype=None)
    editor = Editor(shuffled_texts(args.prompts)[-200:], random.Random(0))
    rows = generate(f"{args.run}/model", args.prompts, "sampled", args.texts, args.tokens, args.cache / "sampled.jsonl")
    texts = [editor.substitute(row["text"], 0.2) for row in rows if len(row["ids"]) == args.tokens]
    trained = print_detection("co-trained", texts, detector)
    detector.gate = Gate().to(detector.backbone.device)
    frozen = print_detection("frozen", texts, detector)
    print_mean("gain in score", [ours - theirs for ours, theirs in zip(trained, frozen, strict=True)])


def against_starting_model(args: argparse.Namespace) -> None:
    """Both models continue the same prompts, whose topics a classifier would otherwise tell apart."""
    detector = Detector.from_pretrained(args.run, dtype=None)
    ours = generate(f"{args.run}/model", args.prompts, "sampled", args.texts, args.tokens, args.cache / "sampled.jsonl")
    cache = args.cache.parent / f"start-{args.tokens}.jsonl"
    theirs = generate(args.starting_model, args.prompts, "sampled", args.texts, args.tokens, cache, seed=1)
    marked = print_detection("this model", [row["text"] for row in ours], detector)
    unmarked = print_detection("starting model", [row["text"] for row in theirs], detector)
    test = mannwhitneyu(marked, unmarked, alternative="greater")
    print(f"AUC {test.statistic / len(marked) / len(unmarked):.3f}, p = {test.pvalue:.2g} against 0.5")


def main() -> None:
    studies = {"frozen-gate": frozen_gate, "auc": against_starting_model}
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
