"""Detection, KL, reward and text quality of one model, on news prompts, sampled with plain `transformers`."""

import argparse
import random
from pathlib import Path
from statistics import fmean, stdev

import torch
from texts import PROMPT_TOKENS, generate, shuffled_texts

from trl_watermark import Detector, RewardModel
from trl_watermark.attacks.text import Editor
from trl_watermark.data.prompts import Prompt
from trl_watermark.evaluation.figures import mean, rate, show
from trl_watermark.evaluation.quality import repetition
from trl_watermark.models import last_hidden_states, load_causal_lm, mean_kl
from trl_watermark.runs.recipe import RewardDefinition

KL_TEXTS = 64


def print_mean(name: str, values: list[float]) -> None:
    print(f"{name}: {show(mean(name, values))}, n = {len(values)}", flush=True)


def print_detection(name: str, texts: list[str], detector: Detector) -> list[float]:
    found = detector.evidence(texts)
    scores, p_values = [f.score for f in found], [f.p_value for f in found]
    rates = ", ".join(f"p ≤ {fpr}: {show(rate('detection', name, p_values, fpr))}" for fpr in (0.01, 0.001))
    print(f"{name}: {rates}, score {fmean(scores):.2f} ± {stdev(scores):.2f}, n = {len(texts)}", flush=True)
    return scores


@torch.no_grad()
def kl_by_text(model_name: str, starting_name: str, rows: list[dict]) -> list[float]:
    model, starting = load_causal_lm(model_name)[0], load_causal_lm(starting_name)[0]
    values = []
    for row in (row for row in rows if row["ids"]):
        ids = torch.tensor([row["prompt_ids"] + row["ids"][:-1]], device=model.device)
        ours, theirs = (
            last_hidden_states(m, ids, torch.ones_like(ids))[0, PROMPT_TOKENS - 1 :] for m in (model, starting)
        )
        values.append(mean_kl(model, ours, starting, theirs))
    return values


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="RUN/model, or the starting model")
    parser.add_argument("--detector", help="the run whose detector judges the texts")
    parser.add_argument("--starting-model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--prompts", type=Path, required=True, help="news articles, with a 'text' column")
    parser.add_argument("--cache", type=Path, required=True, help="a folder for this model's samples")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--nucleus-texts", type=int, default=0, help="texts at temperature 0.7, top-p 0.9")
    parser.add_argument("--substitute", action="store_true", help="also detect after 20%% word substitution")
    args = parser.parse_args()

    def samples(decoding: str, count: int) -> list[dict]:
        return generate(args.model, args.prompts, decoding, count, args.tokens, args.cache / f"{decoding}.jsonl")

    def whole(rows: list[dict]) -> list[str]:
        return [row["text"] for row in rows if len(row["ids"]) == args.tokens]

    rows = samples("sampled", args.texts)
    texts = [row["text"] for row in rows]
    reward = RewardModel.from_pretrained(**RewardDefinition.named("sentiment").model_dump(exclude={"train"}))
    log_odds = reward([Prompt([], "")] * len(texts), texts)
    print_mean("reward, log-odds", log_odds.tolist())
    print_mean("reward, probability", log_odds.sigmoid().tolist())
    print_mean("length", [len(row["ids"]) for row in rows])
    print_mean("repeated trigrams", [repetition(text) for text in texts])
    print_mean("repeated words", [1 - len(set(text.split())) / len(text.split()) for text in whole(rows)])
    if args.model != args.starting_model:
        print_mean("KL", kl_by_text(args.model, args.starting_model, rows[:KL_TEXTS]))
    if args.detector:
        detector = Detector.from_pretrained(args.detector, dtype=None)
        print_detection(f"{args.tokens} tokens", whole(rows), detector)
        if args.substitute:
            editor = Editor(shuffled_texts(args.prompts)[-200:], random.Random(0))
            print_detection("substituted", [editor.substitute(text, 0.2) for text in whole(rows)], detector)
        if args.nucleus_texts:
            print_detection("temperature 0.7, top-p 0.9", whole(samples("nucleus", args.nucleus_texts)), detector)


if __name__ == "__main__":
    main()
