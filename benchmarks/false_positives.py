"""False positives of a keyed detector on each set of unmarked texts, under its own key and under many others."""

import argparse
import random
from pathlib import Path

import torch

from trl_watermark.data.readers import read_rows
from trl_watermark.detectors.base import MIN_SCORED_TOKENS
from trl_watermark.detectors.key import Key
from trl_watermark.detectors.keyed.detector import KeyedDetector
from trl_watermark.detectors.keyed.tally import Tally, tail_probability

TEMPLATES = {
    "logs": "{a}-{b} INFO worker {c} finished job {d} in {a} ms",
    "invoices": "Dear customer {d}, your invoice {a} of ${b}.{c} is now due. Thank you for your business.",
    "weather": "{day} will be {sky} in {town}, with a high of {b} degrees and winds of {c} knots from the {side}.",
}
WORDS = {
    "day": ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"],
    "sky": ["sunny", "cloudy", "wet", "foggy", "stormy"],
    "town": ["Leeds", "Oslo", "Perth", "Lima", "Cork", "Split"],
    "side": ["north", "south", "east", "west"],
}


def templated_texts(template: str, count: int) -> list[str]:
    rng = random.Random(0)

    def line() -> str:
        numbers = {name: rng.randrange(most) for name, most in zip("abcd", (999, 40, 9, 9999), strict=True)}
        return template.format(**numbers, **{name: rng.choice(words) for name, words in WORDS.items()})

    return ["\n".join(line() for _ in range(8)) for _ in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("sets", nargs="*", type=Path, help="files of unmarked texts, with or without a 'prompt' column")
    parser.add_argument("--texts", type=int, default=400, help="from each file")
    parser.add_argument("--templated", type=int, default=40, help="texts from each template")
    parser.add_argument("--tokens", type=int, default=100, help="texts are cut here")
    parser.add_argument("--keys", type=int, default=1000, help="further keys")
    args = parser.parse_args()

    detector = KeyedDetector.from_pretrained(args.run, dtype=None)
    own, tokenizer = detector.state["matrix"], detector.tokenizer
    matrices = torch.stack([own, *(Key.generate().gaussian(*own.shape).to(own.device) for _ in range(args.keys))])
    sets: dict[str, tuple[list[str], list[str] | None]] = {}
    for path in args.sets:
        rows = list(read_rows(str(path)))
        rows = random.Random(0).sample(rows, min(args.texts, len(rows)))
        texts = [row.text(("text", "completion", "chosen")) for row in rows]
        sets[path.name] = (texts, None)
        if "prompt" in rows[0].fields:
            sets[f"{path.name}, with prompts"] = (texts, [row.fields["prompt"] for row in rows])
    sets |= {name: (templated_texts(text, args.templated), None) for name, text in TEMPLATES.items() if args.templated}

    print("set | texts | flagged at 0.01, 0.001 | further keys at 0.01: mean, worst | the worst with the least margin")
    everything = []
    for name, (texts, prompts) in sets.items():
        cut = [tokenizer.decode(tokenizer.encode(text[: 20 * args.tokens])[: args.tokens]) for text in texts]
        tallies = [tally for tally in detector.tallies(cut, prompts) if tally.num_tokens >= MIN_SCORED_TOKENS]
        scores = torch.stack([tally.scores(matrices) for tally in tallies])
        p_values = torch.stack([Tally.p_values(*pair) for pair in zip(tallies, scores, strict=True)])
        everything.append(p_values)
        rates, plain = ((p[:, 1:] <= 0.01).float().mean(0) for p in (p_values, tail_probability(scores, 1.06)))
        counts = ", ".join(str(int((p_values[:, 0] <= fpr).sum())) for fpr in (0.01, 0.001))
        print(
            f"{name} | {len(tallies)} | {counts} | {rates.mean():.2%}, {rates.max():.1%} | {plain.max():.1%}",
            flush=True,
        )
    flagged = (torch.cat(everything) <= 0.001).float()
    rates = flagged[:, 1:].mean(0)
    print(f"in all, at 0.001: {int(flagged[:, 0].sum())} of {len(flagged)}", end="; ")
    over = (rates > 0.002).float().mean()
    print(f"further keys: mean {rates.mean():.3%}, worst {rates.max():.2%}, above 0.2%: {over:.1%}")


if __name__ == "__main__":
    main()
