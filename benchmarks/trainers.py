"""Runs one of the scripts in `examples/` on a small task, then measures its objective and its watermark."""

import argparse
import contextlib
import json
import runpy
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from printing import print_detection
from texts import generate, shuffled_texts

import trl_watermark
from trl_watermark import Detector
from trl_watermark.data.readers import read_rows

WATERMARK = {"check_texts": 0, "detector_settings": {"num_fit_texts": 64}}
ONLINE = "--max_completion_length 12 --per_device_train_batch_size 32 --num_generations 4 --max_steps 12"
FLAGS = {
    "ppo": "--response_length 12 --per_device_train_batch_size 32 --num_ppo_epochs 1 --max_steps 10 "
    "--num_sample_generations 0 --check_texts 0 --lora_task_type CAUSAL_LM",
    "grpo": ONLINE,
    "rloo": ONLINE,
    "dpo": "--per_device_train_batch_size 8 --max_steps 10",
    "sft": "--per_device_train_batch_size 8 --max_steps 16",
}
SHARED = (
    "--use_cpu --bf16 false --use_peft --lora_r 8 --lora_alpha 16 --lora_dropout 0 --lora_target_modules all-linear"
)
OBJECTIVES = {
    "ppo": "eval_reward",
    "grpo": "eval_reward",
    "rloo": "eval_reward",
    "dpo": "eval_loss",
    "sft": "eval_loss",
}


def task_rows(method: str, data: Path) -> tuple[list[dict], int]:
    """The rows, and how many of them are held out."""

    def openings(name: str, num_words: int) -> list[str]:
        return [" ".join(text.split()[:num_words]) for text in shuffled_texts(data / f"{name}.jsonl.gz")[:600]]

    if method == "sft":
        rows = (row.fields for row in read_rows(str(data / "qa.jsonl.gz")))
        short = (row for row in rows if len(row["prompt"]) < 100 and 40 < len(row["completion"]) < 200)
        return [{"prompt": row["prompt"], "completion": f"\nAnswer: {row['completion']}"} for row in short][:600], 48
    if method == "dpo":
        pairs = zip(openings("reviews", 20), openings("books", 20), strict=True)
        return [{"prompt": "Text:", "chosen": f" {review}", "rejected": f" {book}"} for review, book in pairs], 32
    return [{"prompt": text} for text in openings("books", 4)], 96 if method == "ppo" else 24


def review_reward(model: str, data: Path, folder: Path) -> Path:
    """A reward model that prefers the openings of film reviews to those of novels."""
    if not folder.exists():
        pairs = ({side: row[side] for side in ("chosen", "rejected")} for row in task_rows("dpo", data)[0][:120])
        folder.with_suffix(".jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
        flags = f"--model {model} --dataset {folder.with_suffix('.jsonl')} --learning-rate 1e-3 --output {folder}"
        subprocess.run([sys.executable, "-m", "trl_watermark", "reward", *flags.split()], check=True)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the script.")
    parser.add_argument("method", choices=FLAGS)
    parser.add_argument("--data", type=Path, required=True, help="a folder with news, books, reviews and qa")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--texts", type=int, default=48)
    args, passed_on = parser.parse_known_args()

    rows, num_held_out = task_rows(args.method, args.data)
    (args.output / "data").mkdir(parents=True)
    for split, part in (("test", rows[:num_held_out]), ("train", rows[num_held_out:])):
        (args.output / f"data/{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    flags = f"{SHARED} {FLAGS[args.method]} --activation_checkpointing false --save_strategy no --disable_tqdm true"
    flags += " --eval_on_start --eval_strategy steps --eval_steps 0.999 --per_device_eval_batch_size 32"
    flags += f" --model_name_or_path {args.model} --dataset_name {args.output}/data --output_dir {args.output}/out"
    sys.argv = [args.method, *flags.split(), *passed_on]
    if args.method == "ppo":
        sys.argv += ["--detector_settings", json.dumps(WATERMARK["detector_settings"])]
        sys.argv += ["--reward_model_path", str(review_reward(args.model, args.data, args.output.parent / "reward"))]
    trl_watermark.add_watermark = partial(trl_watermark.add_watermark, **WATERMARK)

    started = time.process_time()
    with contextlib.redirect_stdout(sys.stderr):
        trainer = runpy.run_path(str(Path(__file__).parents[1] / f"examples/{args.method}.py"))["trainer"]
    name = OBJECTIVES[args.method]
    values = [entry[name] for entry in trainer.state.log_history if name in entry]
    print(f"{args.method}, learning rate {trainer.args.learning_rate}: {time.process_time() - started:.0f} CPU seconds")
    print(f"{name}: {values[0]:.3f} before, {values[-1]:.3f} after")
    trainer.save_merged(args.output / "model")
    written = generate(
        str(args.output / "model"), args.data / "news.jsonl.gz", "sampled", args.texts, 200, args.output / "texts.jsonl"
    )
    texts = [row["text"] for row in written if len(row["ids"]) == 200]
    print_detection("200 tokens", texts, Detector.from_pretrained(args.output / "out", dtype=None))


if __name__ == "__main__":
    main()
