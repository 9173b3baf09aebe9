"""What co-training adds to the keyed detector: its trust as it was trained, against the untrained one."""

import argparse
import random
from pathlib import Path

from detection import print_detection, print_mean
from texts import generate, shuffled_texts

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--prompts", type=Path, required=True, help="news articles, with a 'text' column")
    parser.add_argument("--cache", type=Path, required=True, help="a folder for this model's samples")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--texts", type=int, default=192)
    frozen_trust(parser.parse_args())


if __name__ == "__main__":
    main()
