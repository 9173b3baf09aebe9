"""One mark through SFT, DPO, a release and a second version, each judged by the first stage's detector."""

import argparse
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from printing import print_detection, print_mean
from transformers import set_seed
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from trl_watermark import Detector, add_watermark
from trl_watermark.cli.main import main as trlwm
from trl_watermark.data.prompts import built_in_prompts
from trl_watermark.data.readers import read_rows
from trl_watermark.evaluation.quality import kl_by_text
from trl_watermark.evaluation.writer import CHAT, Writer
from trl_watermark.generation.sampler import Samples
from trl_watermark.models import load_causal_lm

SHORT_RUN = {"max_steps": 8, "per_device_train_batch_size": 4, "learning_rate": 2e-4, "max_length": 192}
SHORT_RUN |= {"bf16": False, "save_strategy": "no", "activation_checkpointing": False}
TOKENS = 100


def conversations(path: Path, start: int, answers: list[str]) -> Dataset:
    rows = (row.fields for row in read_rows(str(path)))
    short = [row for row in rows if len(row["prompt"]) < 160 and all(300 < len(row[name]) < 700 for name in answers)]
    roles = {"prompt": "user"} | dict.fromkeys(answers, "assistant")
    turns = [{name: [{"role": role, "content": row[name]}] for name, role in roles.items()} for row in short]
    return Dataset.from_list(turns[start : start + 96])


def train(trainer_class, config_class, model: str, data: Dataset, folder: Path, **mark) -> str:
    """Returns the folder of the merged model."""
    adapter = LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = trainer_class(model, args=config_class(str(folder), **SHORT_RUN), train_dataset=data, peft_config=adapter)
    add_watermark(trainer, check_texts=0, **mark)
    trainer.train()
    trainer.save_model()
    trainer.save_merged(f"{folder}-merged")
    return f"{folder}-merged"


def measure(name: str, model: str, detector: Detector, count: int) -> None:
    """The cost is all that lies between this model and the unmarked one, its training included."""
    set_seed(0)
    writer = Writer(*load_causal_lm(model))
    prompts = [prompt.ids for prompt in built_in_prompts("held_out", writer.tokenizer, count, is_chat=True)]
    samples = Samples.concatenate(list(writer.samples(prompts, TOKENS, CHAT)))
    whole = [text for text, ended in zip(samples.texts(writer.tokenizer), samples.stopped, strict=True) if not ended]
    print_detection(name, whole, detector)
    print_mean(f"{name}, KL", kl_by_text(writer, samples, detector.backbone, samples.states_in(detector.backbone)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--answers", type=Path, required=True, help="rows with 'prompt' and 'completion'")
    parser.add_argument("--preferences", type=Path, required=True, help="rows with 'prompt', 'chosen' and 'rejected'")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--texts", type=int, default=48)
    parser.add_argument("--fit-texts", type=int, default=48)
    args = parser.parse_args()
    first = args.output / "sft"

    data, size = conversations(args.answers, 0, ["completion"]), {"num_fit_texts": args.fit_texts}
    tuned = train(SFTTrainer, SFTConfig, args.model, data, first, detector_settings=size)
    detector = Detector.from_pretrained(first, dtype=None)
    measure("SFT", tuned, detector, args.texts)

    data = conversations(args.preferences, 0, ["chosen", "rejected"])
    train(DPOTrainer, DPOConfig, tuned, data, args.output / "dpo", same_as=str(first))
    if trlwm(["release", f"{args.output}/dpo", f"--to={args.output}/release", "--texts=16"]):
        raise SystemExit("The release was refused.")
    measure("then DPO, as released", f"{args.output}/release/model", detector, args.texts)

    data = conversations(args.answers, 96, ["completion"])
    second = train(SFTTrainer, SFTConfig, f"{args.output}/release/model", data, args.output / "v2", same_as=str(first))
    measure("then a second version", second, detector, args.texts)


if __name__ == "__main__":
    main()
