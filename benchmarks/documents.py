"""Passages inside documents, pooled verdicts, the speed of detection and generation, and the service under load."""

import argparse
import asyncio
import random
import subprocess
import sys
import time
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean, median

import httpx2
import psutil
import torch
from printing import print_detection
from texts import shuffled_texts
from transformers import set_seed

from trl_watermark.attacks.weights import WeightAttack
from trl_watermark.detectors.key import Key
from trl_watermark.detectors.keyed.detector import KeyedDetector
from trl_watermark.detectors.keyed.tally import MIN_MARGIN, tail_probability
from trl_watermark.detectors.text.reading import read_windows
from trl_watermark.evaluation.figures import share, show
from trl_watermark.generation.sampler import sample_texts
from trl_watermark.models import load_causal_lm

OTHER_KEYS = [Key.generate() for _ in range(2000)]


def written(args: argparse.Namespace, detector: KeyedDetector, length: int) -> list[str]:
    """The texts in `--marked`, or else `--model`'s continuations of the first words of news articles."""
    if args.marked:
        return shuffled_texts(args.marked)
    model, tokenizer = load_causal_lm(args.model or f"{args.run}/model")
    if args.merge:
        model = WeightAttack("merge", args.merge).apply(model, detector.backbone, [])
    prompts = [tokenizer.encode(text[:200])[:8] for text in shuffled_texts(args.human)]
    set_seed(0)
    return sample_texts(model, tokenizer, list(islice(cycle(prompts), args.texts)), length)


def passages(args: argparse.Namespace) -> None:
    """Marked texts of 200 tokens, each set inside 2,000 human tokens."""
    detector, rng = KeyedDetector.from_pretrained(args.run, dtype=None), random.Random(0)
    tokenizer, articles = detector.tokenizer, iter(shuffled_texts(args.human)[::-1])
    marked = [text for text in written(args, detector, 200) if len(tokenizer.encode(text)) >= 195][: args.texts]
    found, overlaps, flagged = [], [], []
    for index, text in enumerate(marked):
        ids: list[int] = []
        while len(ids) < 2000:
            ids += tokenizer.encode(next(articles) + "\n\n", verbose=False)
        cut = rng.randrange(2000)
        before, after = tokenizer.decode(ids[:cut]), tokenizer.decode(ids[cut:2000])
        start, end = len(before), len(before) + len(text)
        result = detector.detect(before + text + after, fpr=0.01)[0]
        shares = [
            (min(p.end, end) - max(p.start, start)) / (max(p.end, end) - min(p.start, start)) for p in result.passages
        ]
        found.append(result.is_watermarked)
        overlaps.append(max([0, *shares]))
        if index < args.unmarked:
            flagged.append([p_value <= 0.01 for p_value in p_values_by_key(detector, before + after)])
    print(f"found {show(share('', found))}, mean overlap over union {fmean(overlaps):.2f}, n = {len(found)}")
    if flagged:
        ours, *others = zip(*flagged, strict=True)
        print(f"unmarked documents flagged: {sum(ours)} of {len(ours)}")
        print(f"by {len(others)} other keys: mean {fmean(map(fmean, others)):.2%}, most {max(map(sum, others))}")


@torch.no_grad()
def p_values_by_key(detector: KeyedDetector, document: str) -> list[float]:
    """Under the run's key, and then under 100 others, from one reading."""
    (reading,), own, p_values = detector.reader.read([document]), detector.state["matrix"], []
    parts = [part for _, part in detector.features([reading])]
    for matrix in (own, *(key.gaussian(*own.shape).to(own.device) for key in OTHER_KEYS[:100])):
        detector.state["matrix"] = matrix
        tally, search = detector.empty_tally(reading), detector.empty_search(reading)
        for part in parts:
            detector.count(part, tally, search)
        p_values.append(detector.conclude(document, reading, tally, search).p_value)
    detector.state["matrix"] = own
    return p_values


def pooling(args: argparse.Namespace) -> None:
    """One verdict on a model's texts, under the run's key and under 2,000 others."""
    detector = KeyedDetector.from_pretrained(args.run, dtype=None)
    texts = written(args, detector, args.tokens)[: args.texts]
    tally = detector.pooled_tally(texts)
    scores = tally.scores(
        torch.stack([detector.state["matrix"], *(k.gaussian(*tally.total.shape) for k in OTHER_KEYS)])
    )
    p_values, others = tail_probability(scores, MIN_MARGIN), scores[1:]
    print(f"{len(texts)} texts, {tally.num_tokens} tokens: score {scores[0]:.2f}, p = {p_values[0]:.2g}")
    print(f"other keys: mean {others.mean():.2f}, spread {others.std():.2f}, highest {others.max():.2f}", end="; ")
    print(f"{(p_values[1:] <= 0.01).float().mean():.2%} at p ≤ 0.01, {(p_values[1:] <= 1e-6).sum()} at p ≤ 1e-6")
    if args.merge:
        print_detection("singly", texts, detector)


@torch.no_grad()
def speed(args: argparse.Namespace) -> None:
    detector, rng = KeyedDetector.from_pretrained(args.run), random.Random(0)
    texts = [
        " ".join(text.split()[: rng.choice([20, 60, 150, 400])]) for text in shuffled_texts(args.human)[: args.texts]
    ]
    encoded, backbone = [reading.ids for reading in detector.reader.read(texts)], detector.backbone
    detector.detect(texts[0])
    started = time.process_time()
    detector.detect(texts)
    middle = time.process_time()
    for _, hidden in read_windows(backbone, encoded):  # The same batches, through to the logits.
        backbone.get_output_embeddings()(hidden)
    ours, bare = middle - started, time.process_time() - middle
    print(f"{sum(map(len, encoded))} tokens: detection {ours:.1f} s, bare pass {bare:.1f} s, ratio {ours / bare:.2f}")


def generation(args: argparse.Namespace) -> None:
    """Plain `generate` on the run's model and on the starting one, in turns."""
    models = [load_causal_lm(name)[0] for name in (f"{args.run}/model", args.model)]
    ids, seconds = torch.arange(100, 132, device=models[0].device).expand(4, -1), [[], []]
    for _ in range(5):
        for model, times in zip(models, seconds, strict=True):
            started = time.process_time()
            model.generate(ids, attention_mask=torch.ones_like(ids), min_new_tokens=32, max_new_tokens=32)
            times.append(time.process_time() - started)
    ours, theirs = map(median, seconds)
    print(f"4 texts of 32 tokens: {ours:.2f} s, and the starting model {theirs:.2f} s, ratio {ours / theirs:.2f}")


def load(args: argparse.Namespace) -> None:
    """32 clients for a minute. Each answer is checked against that text's score from Python."""
    texts = [" ".join(text.split()[:40]) for text in shuffled_texts(args.human)[:32]]
    scores = [result.score for result in KeyedDetector.from_pretrained(args.run).detect(texts)]
    command = [sys.executable, "-m", "trl_watermark", "serve", args.run, "--port", "0"]
    server = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    outcomes, memory = [], []

    async def client(http: httpx2.AsyncClient, index: int, deadline: float) -> None:
        while time.monotonic() < deadline:
            response = await http.post("/detect", json={"text": texts[index]})
            outcomes.append(response.is_success and abs(response.json()["score"] - scores[index]) < 1e-3)
            memory.append(psutil.Process(server.pid).memory_info().rss / 1e6)

    async def clients(address: str) -> None:
        async with httpx2.AsyncClient(base_url=address, timeout=120, trust_env=False) as http:
            await asyncio.gather(*(client(http, index, time.monotonic() + 60) for index in range(len(texts))))

    try:
        asyncio.run(clients(next(line for line in server.stderr if line.startswith("Serving on")).split()[-1]))
    finally:
        server.terminate()
    half = len(memory) // 2
    print(
        f"{sum(outcomes)} right of {len(outcomes)}; peak {max(memory[:half]):.0f} MB, then {max(memory[half:]):.0f} MB"
    )


def main() -> None:
    studies = {study.__name__: study for study in (passages, pooling, speed, generation, load)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("run")
    parser.add_argument("--model", help="the model under test (RUN/model)")
    parser.add_argument("--merge", type=float, help="first merge it with this share of the starting model")
    parser.add_argument("--marked", type=Path, help="texts that it has already written")
    parser.add_argument("--tokens", type=int, default=128, help="in each pooled text")
    parser.add_argument("--human", type=Path, help="news articles, with a 'text' column")
    parser.add_argument("--texts", type=int, default=100)
    parser.add_argument("--unmarked", type=int, default=100, help="documents also judged without their passage")
    args = parser.parse_args()
    studies[args.study](args)


if __name__ == "__main__":
    main()
