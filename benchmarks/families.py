"""Marks, releases and reloads a small model of each family, and prints its score against Llama's at equal cost."""

import argparse
import contextlib
import sys
import tempfile
import traceback
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))  # The test suite runs a few of the same trials.

from families import FAMILIES, common_words, word_tokenizer
from family_trials import ROUTES, trial


def outcomes(family, route, tokenizer, args):
    for seed in range(args.seeds):
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
            yield trial(Path(folder), family, route, tokenizer, seed, args.texts, width=args.width, depth=args.depth)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", choices=FAMILIES, help="beside Llama (all)")
    parser.add_argument("--route", choices=ROUTES, action="append")
    parser.add_argument("--seeds", type=int, default=2, help="each has its own weights and key")
    parser.add_argument("--texts", type=int, default=64)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--depth", type=int, default=4)
    args = parser.parse_args()
    tokenizer, llama, failed = word_tokenizer(common_words()), {}, False
    print("| Family | Route | Score | Unmarked | KL | Against Llama |\n| --- | --- | --- | --- | --- | --- |")
    for route in args.route or ROUTES:
        for family in dict.fromkeys(["Llama", *(args.families or FAMILIES)]):
            try:
                found = list(outcomes(family, route, tokenizer, args))
            except Exception:
                traceback.print_exc()
                print(f"| {family} | {route} | failed | | | |", flush=True)
                failed = True
                continue
            score, unmarked, kl, worth = (
                fmean(getattr(outcome, name) for outcome in found)
                for name in ("score", "unmarked_score", "kl", "score_for_cost")
            )
            if family == "Llama":
                llama[route] = worth
            share = worth / llama.get(route, float("nan"))
            print(f"| {family} | {route} | {score:.2f} | {unmarked:.2f} | {kl:.3f} | {share:.0%} |", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
