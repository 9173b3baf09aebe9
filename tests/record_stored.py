"""Records what version 0.1 stored, for `test_stored_formats.py`. It must run on that version, so it shares no helper.

git worktree add ../released 374e9b5 && pip install ../released && python -P tests/record_stored.py
"""

import json
import os
import re
import shutil
import tempfile
from collections import Counter
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BertConfig,
    BertForSequenceClassification,
    LlamaConfig,
    PreTrainedTokenizerFast,
    TrainerCallback,
    set_seed,
)
from trl import SFTConfig, SFTTrainer

from trl_watermark import Detector, add_watermark
from trl_watermark.cli.main import main
from trl_watermark.cli.progress import ProgressBar
from trl_watermark.data.corpus import corpus_passages
from trl_watermark.detectors.base import Negatives, detector_class_for
from trl_watermark.detectors.key import Key

TARGET = Path(__file__).resolve().parent / "fixtures/stored-0.1"
PLACEHOLDER = "<folder>"
KEY = Key(bytes(range(32)))
RECIPE = """\
model: base
reward_model: reward
dataset: prompts.txt
key_file: test.key
per_device_train_batch_size: 8
gradient_accumulation_steps: 1
max_steps: 4
save_steps: 2
kl_budget: 0.4
check_texts: 16
check_tokens: 96
detector_settings: {num_fit_texts: 32}
"""
SUITE = "{texts: 16, tokens: 96, lengths: [64], attacks: ['substitute:0.2'], baselines: [kgw], other_models: [base]}\n"
# Each is a place where splitters differ: abbreviations, numbers, quotes, lists, line breaks and other scripts.
SENTENCES = [
    "Mr. Smith of the U.S. Congress will be with us at 9 a.m. on Jan. 5. We have a new law for all of the people. "
    "It is not the first, e.g. in this year, and Dr. J. R. Jones has said so. They must make peace with the world.",
    'He said, "We will not do it. We can not." And then the people were with him! Is this our country? '
    "It is... and it will be. The program (which was new. It was great.) has been made law. No. We are at work.",
    "The needs of our Nation are these:\n1. We must have peace in the world.\n2. We must work for more of it.\n\n"
    "A new year\n\nThe Government has 3.5 million in it, or 4.2% more than\nlast year. See www.example.org for that.",
    "“We are one people,” she said. \u2018This is our time.\u2019 Les États-Unis sont un pays. 我们 是 一个 国家。 "
    "We will be there; they will not. THE WORLD IS AT PEACE. the people are not at war.And so we must work on.",
]


class Speeches(Negatives):
    def human(self, count, num_tokens, held_out=False):
        return corpus_passages("held_out" if held_out else "train", count, num_tokens)

    sampled = human

    def attacked(self, texts):
        return list(texts)


class Interrupt(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 2:
            raise KeyboardInterrupt


def trlwm(command):
    assert main(command.split()) == 0


def write_inputs():
    counts = Counter(re.findall(r"[A-Za-z]+|[.,]", " ".join(corpus_passages("train", 1000, 64))))
    words = [word for word, _ in counts.most_common(126)]
    backend = Tokenizer(models.WordLevel({w: i for i, w in enumerate(["<end>", "unknown", *words])}, "unknown"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<end>")
    sizes = {"vocab_size": 128, "hidden_size": 24, "intermediate_size": 72, "num_attention_heads": 1}
    config = LlamaConfig(num_hidden_layers=2, max_position_embeddings=256, bos_token_id=None, eos_token_id=0, **sizes)
    model = AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            torch.nn.init.normal_(weight, std=1.0 if "embed" in name else 0.15)
    sizes |= {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "max_position_embeddings": 256}
    reward = BertForSequenceClassification(BertConfig(num_labels=1, initializer_range=0.5, **sizes))
    for folder, network in (("base", model), ("reward", reward)):
        network.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    Path("base/README.md").write_text("---\nlicense: mit\n---\n")
    Path("prompts.txt").write_text("".join(" ".join(words[i : i + 2 + i % 3]) + "\n" for i in range(120)))
    Path("recipe.yaml").write_text(RECIPE)
    Path("suite.yaml").write_text(SUITE)
    KEY.save(Path("test.key"))


def sft_trainer(output, max_steps=4):
    settings = {"learning_rate": 1e-3, "save_steps": 2, "use_cpu": True, "bf16": False, "disable_tqdm": True}
    trainer = SFTTrainer(
        "base",
        SFTConfig(output, max_steps=max_steps, **settings),
        train_dataset=Dataset.from_dict({"text": Path("prompts.txt").read_text().splitlines()}),
        peft_config=LoraConfig(r=2, target_modules=["q_proj", "v_proj"]),
    )
    small = {"kl_budget": 0.4, "check_texts": 0, "detector_settings": {"num_fit_texts": 32}}
    return add_watermark(trainer, key_file="test.key", **small)


def verdicts(detector, texts):
    fields = ("score", "p_value", "num_scored_tokens", "verdict")
    return [{name: getattr(result, name) for name in fields} for result in detector.detect(texts, fpr=0.1)]


@torch.no_grad()
def outcome(model_folder, detector_folder, texts):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(model_folder), AutoTokenizer.from_pretrained(model_folder)
    encoded = [tokenizer(text, return_tensors="pt").input_ids for text in texts]
    detector = Detector.from_pretrained(detector_folder)
    losses = [model(ids, labels=ids).loss.item() for ids in encoded]
    return {"detector_id": detector.id, "verdicts": verdicts(detector, texts), "losses": losses}


def record_sequential():
    backbone, tokenizer = AutoModelForCausalLM.from_pretrained("base"), AutoTokenizer.from_pretrained("base")
    settings = {"num_negatives": 16, "num_calibration_texts": 16, "learning_rate": 1e-3}
    detector = detector_class_for("sequential")(backbone, tokenizer, KEY, **settings)
    detector.prepare(Speeches())
    for _ in range(30):
        detector.update(SENTENCES[:2])
    detector.calibrate(Speeches())
    detector.save_pretrained("sequential")
    texts = [*SENTENCES, " ".join(SENTENCES[:2])]
    return {
        "texts": texts,
        "detector_id": detector.id,
        "verdicts": verdicts(Detector.from_pretrained("sequential"), texts),
    }


def record_run():
    trlwm("align --recipe recipe.yaml --output finished")
    trlwm("evaluate finished --recipe suite.yaml")
    trlwm("release finished --to released --other-model base")
    model, tokenizer = AutoModelForCausalLM.from_pretrained("finished/model"), AutoTokenizer.from_pretrained("base")
    written = model.generate(torch.arange(2, 8).view(3, 2), do_sample=True, top_k=0, min_length=96, max_length=96)
    texts = [*tokenizer.batch_decode(written), *SENTENCES[:2]]
    return texts, outcome("finished/model", "finished", texts)


def record_interrupted_run(texts):
    with patch.object(ProgressBar, "on_step_begin", Interrupt.on_step_begin):
        assert main(["align", "--recipe", "recipe.yaml", "--output", "interrupted"]) == 130
    # Resumed with no step left, a run gives the checkpoint's own weights and detector on any machine.
    stopped = Path(shutil.copytree("interrupted", "scratch/stopped"))
    settings = json.loads((stopped / "run.json").read_text())
    settings["training"]["max_steps"] = 2
    (stopped / "run.json").write_text(json.dumps(settings))
    trlwm(f"align --resume --output {stopped}")
    return outcome(stopped / "model", stopped, texts)


def record_trainer(texts):
    trainer = sft_trainer("trainer")
    trainer.add_callback(Interrupt())
    with suppress(KeyboardInterrupt):
        trainer.train()
    outcomes = {}
    for steps in (2, 4):
        output = f"scratch/trainer-{steps}"
        for suffix in ("", "-detector"):
            shutil.copytree(f"trainer{suffix}", output + suffix)
        trainer = sft_trainer(output, steps)
        trainer.train(resume_from_checkpoint=True)
        trainer.save_model()
        trainer.save_merged(f"{output}-merged")
        outcomes[f"trainer after {steps} steps"] = outcome(f"{output}-merged", output, texts)
    for suffix in ("", "-detector"):
        ignored = shutil.ignore_patterns("checkpoint*")
        shutil.copytree(output + suffix, f"adapter{suffix}", ignore=ignored)
    return outcomes


def keep(workspace):
    """Without this machine's paths, and without the files that would hide the detectors from git."""
    shutil.copytree(workspace, TARGET, ignore=shutil.ignore_patterns("scratch", ".gitignore", ".lock", "report.html"))
    for path in TARGET.rglob("*"):
        if path.suffix in (".json", ".md") and str(workspace) in path.read_text():
            path.write_text(path.read_text().replace(str(workspace), PLACEHOLDER))
        assert path.is_dir() or os.fsencode(workspace) not in path.read_bytes(), path


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as workspace, chdir(workspace):
        set_seed(0)
        write_inputs()
        expected = {"sequential": record_sequential()}
        expected["texts"], expected["run after 4 steps"] = record_run()
        expected["run after 2 steps"] = record_interrupted_run(expected["texts"])
        expected |= record_trainer(expected["texts"])
        Path("expected.json").write_text(json.dumps(expected, indent=1, ensure_ascii=False) + "\n")
        keep(Path.cwd())
