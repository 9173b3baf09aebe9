"""False positives of keyed detectors on each set of unmarked texts, under their own keys and under many others."""

import argparse
import random
from pathlib import Path

import torch
from texts import shuffled_texts

from trl_watermark.data.readers import read_rows
from trl_watermark.detectors.base import MIN_SCORED_TOKENS
from trl_watermark.detectors.key import Key
from trl_watermark.detectors.keyed.detector import KeyedDetector
from trl_watermark.detectors.keyed.passages import Search
from trl_watermark.detectors.keyed.tally import Tally
from trl_watermark.detectors.text.reading import read_windows
from trl_watermark.detectors.text.tokens import tokenize

TEMPLATES = (
    "{a}-{b} INFO worker {c} finished job {d} in {a} ms",
    "Dear customer {d}, your invoice {a} of ${b}.{c} is now due. Thank you for your business.",
    "| item {d} | {a} units | shelf {b} | aisle {c} |",
    "Buy now! Only {c} left! Call {a}-{d} today!",
    "<li><a href='/page/{d}'>Page {a}</a></li>",
)


def templated_texts(count: int) -> list[str]:
    rng = random.Random(0)

    def line(template: str) -> str:
        return template.format(a=rng.randrange(999), b=rng.randrange(99), c=rng.randrange(9), d=rng.randrange(9999))

    return ["\n".join(line(TEMPLATES[index % len(TEMPLATES)]) for _ in range(20)) for index in range(count)]


def joined_documents(path: Path, count: int) -> list[str]:
    """Neighbouring rows, joined until they have 1,000 words. They share an author, which is the harder case."""
    documents = [""]
    for row in read_rows(str(path)):
        documents[-1] += row.written_text() + "\n\n"
        if len(documents[-1].split()) >= 1000:
            documents.append("")
    return random.Random(0).sample(documents[:-1], count)


def judged(
    detectors: list[KeyedDetector], texts: list[str], limit: int | None
) -> tuple[list[torch.Tensor], list[Tally]]:
    """Each run's p-values, and the first run's tallies. The runs must share a backbone, which reads the texts once."""
    encoded = [ids[:limit] for ids in tokenize(texts, detectors[0].tokenizer)]
    windows = list(read_windows(detectors[0].backbone, encoded))
    features, own, tallies = {}, [], []
    for detector in detectors:
        basis = detector.basis.output_axes.cpu().numpy().tobytes()
        if basis not in features:
            features[basis] = list(detector.features(encoded, windows))
        records = [(detector.empty_tally(), None if limit else Search(detector.state["matrix"])) for _ in texts]
        for index, part in features[basis]:
            detector.count(part, *records[index])
        found = [detector.conclude(text, *record) for text, record in zip(texts, records, strict=True)]
        own.append(torch.tensor([each.p_value for each in found if each.num_scored_tokens >= MIN_SCORED_TOKENS]))
        tallies = tallies or [tally for tally, _ in records if tally.num_tokens >= MIN_SCORED_TOKENS]
    return own, tallies


def p_values(tallies: list[Tally], matrices: torch.Tensor) -> torch.Tensor:
    return torch.stack([tally.p_values(tally.scores(matrices)) for tally in tallies])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", required=True)
    parser.add_argument("--sets", nargs="*", type=Path, default=[], help="files or folders of unmarked texts")
    parser.add_argument("--documents", type=Path, required=True, help="passages in order, to join into long documents")
    parser.add_argument("--texts", type=int, default=200, help="from each set")
    parser.add_argument("--num-documents", type=int, default=30)
    parser.add_argument("--tokens", type=int, default=128, help="texts other than documents are cut here")
    parser.add_argument("--keys", type=int, default=1000, help="further keys, tried with the first run's gate")
    args = parser.parse_args()

    detectors = [KeyedDetector.from_pretrained(run, dtype=None) for run in args.runs]
    shape = detectors[0].state["matrix"].shape
    matrices = torch.stack([Key.generate().gaussian(*shape) for _ in range(args.keys)])
    sets = {str(path): (shuffled_texts(path)[: args.texts], args.tokens) for path in args.sets}
    sets["templated"] = (templated_texts(100), args.tokens)
    sets["documents"] = (joined_documents(args.documents, args.num_documents), None)

    print("set | texts | flagged at 0.01, and at 0.001, by each run | other keys: mean, worst, share above 2%")
    pooled = []
    for name, (texts, limit) in sets.items():
        own, tallies = judged(detectors, texts, limit)
        pooled.append(p_values(tallies, matrices))
        rates = (pooled[-1] <= 0.01).float().mean(0)
        counts = [[int((values <= fpr).sum()) for values in own] for fpr in (0.01, 0.001)]
        others = f"{rates.mean():.2%}, {rates.max():.1%}, {(rates > 0.02).float().mean():.1%}"
        print(f"{name} | {len(tallies)} | {counts[0]} {counts[1]} | {others}", flush=True)
    rates = (torch.cat(pooled) <= 0.001).float().mean(0)
    print(f"other keys, pooled at 0.001: mean {rates.mean():.3%}, worst {rates.max():.2%}", end=", ")
    print(f"share above 0.2%: {(rates > 0.002).float().mean():.1%}")


if __name__ == "__main__":
    main()
