"""The measurements that several benchmarks print."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev

import torch
from matplotlib import rc_context
from matplotlib.figure import Figure as Plot
from texts import PROMPT_TOKENS

from trl_watermark import Detector, RewardModel
from trl_watermark.data.prompts import Prompt
from trl_watermark.evaluation.figures import Figure, mean, rate, show
from trl_watermark.models import last_hidden_states, load_causal_lm, mean_kl
from trl_watermark.runs.recipe import RewardDefinition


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


def plot_trade(points: Mapping[str, Sequence[Figure]], path: Path) -> None:
    """Each point is a change in accuracy and a rate of detection, with their intervals."""
    figure = Plot(figsize=(5.5, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, (harm, found) in points.items():
        bars = [[[100 * (each.value - each.low)], [100 * (each.high - each.value)]] for each in (found, harm)]
        axes.errorbar(100 * harm.value, 100 * found.value, *bars, fmt="o", capsize=3, label=name)
    axes.set(xlabel=f"Accuracy on {harm.name}, change in points", ylabel=f"Detected, {found.name}, %", ylim=(0, 100))
    axes.invert_xaxis()
    axes.legend(loc="lower right")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def sentiment() -> Callable[[list[str]], list[float]]:
    """The default recipe's reward: the log-odds that each text is positive."""
    reward = RewardModel.from_pretrained(**RewardDefinition.named("sentiment").model_dump(exclude={"train"}))
    return lambda texts: reward([Prompt([], "")] * len(texts), texts).tolist()
