import json

import pytest
import torch
import trl
from datasets import load_dataset
from peft import LoraConfig
from tiny import TEST_KEY, counting_reward
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

from trl_watermark import add_watermark

PAIRS = ("prompt", "chosen", "rejected")
COLUMNS = {"DPO": PAIRS, "KTO": PAIRS, "SFT": ("prompt", "completion"), "plain": ("text",)}


@pytest.fixture
def data_for(tmp_path, words):
    def write(method):
        folder, columns = tmp_path / f"data-{method}", list(enumerate(COLUMNS.get(method, ["prompt"])))
        folder.mkdir(exist_ok=True)
        for split, starts in (("train", range(64)), ("test", range(64, 80))):
            rows = [{name: " " + " ".join(words[i + 100 * n :][: 2 + 8 * n]) for n, name in columns} for i in starts]
            (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return folder

    return write


@pytest.fixture
def trl_trainer(tmp_path, base_model, data_for):
    """`adapter` is True for plain LoRA. `mark` holds `add_watermark`'s settings, or is None for the bare trainer."""

    def build(method, adapter=True, mark=(), model=base_model, output="out", options=(), **settings):
        settings = {"max_steps": 2, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True} | settings
        settings |= {"output_dir": str(tmp_path / output), "use_cpu": True, "bf16": False}
        data = load_dataset(str(data_for(method)), cache_dir=tmp_path / "cache")
        model = model if isinstance(model, torch.nn.Module) else str(model)
        torch.manual_seed(0)
        if method == "plain":
            tokenizer = AutoTokenizer.from_pretrained(model)
            rows = [
                tokenizer(text, return_tensors="pt", padding="max_length", max_length=40)
                for text in data["train"]["text"]
            ]
            trainer = Trainer(
                AutoModelForCausalLM.from_pretrained(model),
                TrainingArguments(**settings),
                DataCollatorForLanguageModeling(tokenizer, mlm=False),
                [{name: row[name][0] for name in ("input_ids", "attention_mask")} for row in rows],
            )
        else:
            adapter = LoraConfig(r=8, target_modules="all-linear") if adapter is True else adapter or None
            options = {
                "peft_config": adapter,
                "train_dataset": data["train"],
                "eval_dataset": data["test"],
                **dict(options),
            }
            if method in ("GRPO", "RLOO", "Distillation"):
                settings["max_completion_length"] = 12
                options |= {"teacher_model": model} if method == "Distillation" else {"reward_funcs": counting_reward}
            args = getattr(trl, f"{method}Config")(**settings)
            trainer = getattr(trl, f"{method}Trainer")(model, args=args, **options)
        TEST_KEY.save(tmp_path / "test.key")
        small = {"key_file": tmp_path / "test.key", "check_texts": 0, "detector_settings": {"num_fit_texts": 32}}
        return trainer if mark is None else add_watermark(trainer, **small | dict(mark))

    return build
