"""Checks the GPU's paths and times them, on real shapes with random weights. It needs no network.

With `--small` it runs the same checks on a tiny shape, on any device. It exits with 1 if any fails.
"""

import argparse
import gc
import json
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from speed import OLD_TRL, describe, in_own_process
from transformers import AutoConfig, AutoModelForCausalLM
from workloads import SHAPES, Source, peak_gigabytes, time_training, wall_clock

from trl_watermark import Detector
from trl_watermark.cli.main import main as trlwm
from trl_watermark.detectors.key import Key
from trl_watermark.generation.decoders import MOST_DRIFT, Decoder, StaticDecoder, fastest_decoder
from trl_watermark.generation.sampler import Samples, sample
from trl_watermark.models import default_device, has_fast_bf16, load_causal_lm, mean_kl

ANSWERS, ANSWER_TOKENS = 32, 100
# Besides the timed shape, at a tiny size.
ARCHITECTURES = ("llama", "qwen3", "gpt2", "gpt_neox", "phi3", "gemma2", "mixtral")

Lines = Iterator[tuple[str, bool | None]]  # What was found, and whether it passes. None for a mere measurement.


@dataclass(frozen=True)
class Plan:
    trained: Source
    marked: Source
    batches: list[int]
    tokens: int
    steps: int
    old_trl: str | None
    mark: dict  # Settings of the trainers' watermark.
    mark_recipe: dict


def rollouts(plan: Plan) -> Lines:
    """Replayed steps against the model's own pass over the same tokens, and their time against the plain loop's."""
    source = plan.trained
    model, tokenizer = source.language_model(), source.tokenizer()
    for batch in plan.batches:
        prompts = [ids[index % 9 :] for index, ids in enumerate(source.prompts(tokenizer, batch))]
        seconds = {}
        for kind in (Decoder, StaticDecoder, StaticDecoder):  # The first replayed batch also loads kernels.
            started = wall_clock()
            samples = sample(kind(model), prompts, plan.tokens, [])
            seconds[kind] = wall_clock() - started
        times = f"{seconds[StaticDecoder]:.2f} s replayed, {seconds[Decoder]:.2f} s plain"
        drift = _drift(model, samples)
        yield f"{source.name}, {batch} × {plan.tokens} tokens: {times}, {drift:.5f} nats off", drift <= MOST_DRIFT

    for architecture in ARCHITECTURES:
        sizes = SHAPES["tiny"][1] | {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 0}
        config = AutoConfig.for_model(architecture, **sizes | {"initializer_range": 0.05})
        model = AutoModelForCausalLM.from_config(config, dtype=source.dtype).to(source.device).eval()
        decoder = fastest_decoder(model)
        drift = _drift(model, sample(decoder, [[5, 6, 7], [8]] * 4, 24, range(20)))
        yield f"{architecture}, by {type(decoder).__name__}: {drift:.5f} nats off", drift <= MOST_DRIFT


def ppo(plan: Plan) -> Lines:
    """An update's time and memory, against TRL 1.12's."""
    theirs = []
    if plan.old_trl:
        theirs = in_own_process("trl", plan.trained.name, plan.batches, plan.tokens, plan.steps, plan.old_trl)
    for index, batch in enumerate(plan.batches):
        if theirs:
            yield describe("trl", batch, theirs[index]), None
        for name in ("ours", "ours-critic"):
            ours = _timed(name, plan, batch)
            ratio = f"; {theirs[index]['seconds'] / ours['seconds']:.1f} times TRL's speed" if theirs else ""
            yield describe(name, batch, ours) + ratio, None


def grpo(plan: Plan) -> Lines:
    """`add_watermark` against the bare trainer."""
    batch = plan.batches[-1]
    bare, marked = _timed("grpo-plain", plan, batch), _timed("grpo", plan, batch)
    time, memory = (marked[name] / bare[name] - 1 for name in ("seconds", "gigabytes"))
    yield describe("grpo-plain", batch, bare), None
    yield f"{describe('grpo', batch, marked)}; {time:+.1%} time, {memory:+.1%} memory", None


def marking(plan: Plan) -> Lines:
    """`trlwm mark` from files to files, and its detector on fresh answers as people sample them."""
    for source in dict.fromkeys([plan.trained, plan.marked]):
        with _marked(source, plan) as (run, cost):
            yield f"{source.name}: {cost}", None
            marked = _answers(*load_causal_lm(run / "model", source.dtype), source)
            yield _detection(run, marked, source)
            if source == plan.trained:  # A CPU would take minutes over the larger shape.
                yield from _agreement(run, marked[:16], source)


def _detection(run: Path, marked: list[str], source: Source) -> tuple[str, bool]:
    detector = Detector.from_pretrained(run, dtype=source.dtype)
    unmarked = _answers(detector.backbone, detector.tokenizer, source)
    hits = [sum(found.p_value <= 0.001 for found in detector.detect(texts)) for texts in (marked, unmarked)]
    counts = f"{hits[0]} of {ANSWERS} marked and {hits[1]} unmarked answers of {ANSWER_TOKENS} tokens"
    return f"{source.name}, detected at p ≤ 0.001: {counts}", hits[0] >= ANSWERS / 2 and hits[1] <= 2


def _agreement(run: Path, texts: list[str], source: Source) -> Lines:
    """One detector's scores on a CPU in fp32, and on this device in fp32 and in its fast type."""

    def scores(device: str, dtype: torch.dtype) -> torch.Tensor:
        detector = Detector.from_pretrained(run, dtype=dtype, device=device)
        return torch.tensor([found.score for found in detector.detect(texts)])

    expected = scores("cpu", torch.float32)
    for dtype, tolerance in ((torch.float32, 0.002), (source.dtype, 0.2)):
        gap = (scores(source.device, dtype) - expected).abs().max().item()
        yield f"scores in {dtype}: at most {gap:.5f} from a CPU's, of mean {expected.mean():.1f}", gap <= tolerance


@contextmanager
def _marked(source: Source, plan: Plan) -> Iterator[tuple[Path, str]]:
    """A run of `trlwm mark`, and what it cost."""
    with TemporaryDirectory() as name:
        folder, tokenizer = Path(name), source.tokenizer()
        source.language_model().save_pretrained(folder / "model")
        tokenizer.save_pretrained(folder / "model")
        (folder / "prompts.txt").write_text("\n".join(tokenizer.batch_decode(source.prompts(tokenizer, 512))))
        (folder / "recipe.yaml").write_text(json.dumps(plan.mark_recipe))
        Key(bytes(32)).save(folder / "key.json")
        paths = {"dataset": "prompts.txt", "recipe": "recipe.yaml", "key-file": "key.json", "output": "run"}
        _free_memory()
        started = wall_clock()
        if trlwm(["mark", f"{folder}/model", *(f"--{flag}={folder / path}" for flag, path in paths.items())]):
            raise RuntimeError("trlwm mark failed.")
        yield folder / "run", f"{wall_clock() - started:.0f} s, {peak_gigabytes(source.device):.1f} GB"


def _answers(model, tokenizer, source: Source) -> list[str]:
    prompts = source.prompts(tokenizer, ANSWERS, seed=1)
    return sample(model, prompts, ANSWER_TOKENS, [0], 0.7, may_stop=False, top_p=0.9).texts(tokenizer)


def _timed(name: str, plan: Plan, batch: int) -> dict[str, float]:
    _free_memory()
    return time_training(name, plan.trained, batch, plan.tokens, plan.steps, **plan.mark)


def _drift(model, samples: Samples) -> float:
    mask = samples.response_mask
    return mean_kl(model, samples.hidden[mask], model, samples.states_in(model)[mask])


def _free_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


PARTS = {part.__name__: part for part in (rollouts, ppo, marking, grpo)}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--old-trl", metavar="WHEEL", help=f"{OLD_TRL}, to time its PPO beside ours")
    args = parser.parse_args(arguments)
    device, dtype = default_device().type, torch.bfloat16 if has_fast_bf16() else torch.float32
    if device == "cpu" and not args.small:
        parser.error("There is no GPU here. On a CPU, add --small.")
    if args.small:
        tiny = Source("tiny", device, dtype)
        mark_recipe = {"detector_settings": {"num_fit_texts": 32}, "check_texts": 16, "alpha": 0}
        plan = Plan(tiny, tiny, [4], 8, 1, args.old_trl, {"detector_settings": {"num_fit_texts": 8}}, mark_recipe)
    else:
        shapes = (Source(name, device, dtype) for name in ("opt-1.3b", "llama-8b"))
        plan = Plan(*shapes, [4, 64], 128, 3, args.old_trl, {}, {})

    hardware = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    report = [f"{hardware}, {dtype}, torch {torch.__version__}, transformers {transformers.__version__}"]
    failures = 0
    for name in args.parts:
        for line, passes in _run(name, plan):
            failures += passes is False
            report.append(f"{ {True: 'ok', False: 'FAILED', None: ''}[passes]:>6}  {name}: {line}")
            print(report[-1], file=sys.stderr, flush=True)
    print("\n".join(report))
    return int(failures > 0)


def _run(name: str, plan: Plan) -> Lines:
    """A part that breaks doesn't stop the others: time on a GPU is often rented."""
    _free_memory()
    try:
        yield from PARTS[name](plan)
    except Exception as error:
        traceback.print_exc()
        yield repr(error), False


if __name__ == "__main__":
    sys.exit(main())
