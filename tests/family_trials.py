"""Marking a small model of any family as a user would, and measuring the release with transformers alone."""

import hashlib
import json
from dataclasses import dataclass
from statistics import fmean

import torch
import transformers
from datasets import Dataset
from families import build, tokenizer_for
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from trl_watermark import Detector, add_watermark
from trl_watermark.cli.main import main
from trl_watermark.detectors.key import Key

TOKENS = 128


@dataclass(frozen=True)
class Outcome:
    score: float
    unmarked_score: float
    kl: float  # Nats a token, from the starting model.

    @property
    def score_for_cost(self):
        """A score grows with the root of its KL. What unmarked text scores under the same key doesn't count."""
        return (self.score - self.unmarked_score) / self.kl**0.5


def trlwm(*arguments):
    if status := main([str(argument) for argument in arguments]):
        raise KeyboardInterrupt if status == 130 else RuntimeError(f"trlwm {arguments[0]} failed.")


def through_mark(folder, prompts):
    (folder / "prompts.txt").write_text("\n".join(prompts))
    flags = ["--dataset", folder / "prompts.txt", "--key-file", folder / "key", "--output", folder / "out"]
    trlwm("mark", folder / "base", "--check-texts", 16, *flags)


def through_trainer(folder, prompts):
    args = SFTConfig(str(folder / "out"), max_steps=2, use_cpu=True, bf16=False, save_strategy="no", disable_tqdm=True)
    model = load(folder / "base", device_map="auto")
    trainer = SFTTrainer(
        model,
        args,
        train_dataset=Dataset.from_dict({"text": prompts}),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder / "base"),
        # PEFT refuses to adapt a state-space layer's output.
        peft_config=LoraConfig(r=4, target_modules="all-linear", exclude_modules=r".*\.mamba\.out_proj"),
    )
    add_watermark(trainer, key_file=str(folder / "key"), check_texts=0)
    trainer.train()
    trainer.save_model()


ROUTES = {"mark": through_mark, "trainer": through_trainer}


def trial(folder, family, route, tokenizer, seed=0, num_texts=64, **sizes):
    """`seed` decides the weights, the key and the samples."""
    words = tokenizer.convert_ids_to_tokens(range(2, len(tokenizer)))
    prompts = [" " + " ".join(words[start : start + 2 + start % 3]) for start in range(400)]
    for part in (build(family, seed=seed, **sizes), tokenizer_for(family, tokenizer)):
        part.save_pretrained(folder / "base")
    Key(hashlib.sha256(bytes([seed])).digest()).save(folder / "key")
    ROUTES[route](folder, prompts)
    trlwm("release", folder / "out", "--to", folder / "release", "--texts", 16, "--other-model", folder / "base")
    trlwm("verify", folder / "release")
    torch.manual_seed(seed)
    return measure(folder / "release", folder / "base", num_texts)


def load(folder, **options):
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, architecture).from_pretrained(folder, **options)


@torch.no_grad()
def measure(release, base, num_texts):
    marked, unmarked = load(release / "model"), load(base)
    assert type(marked) is type(unmarked)
    tokenizer, detector = (
        transformers.AutoTokenizer.from_pretrained(release / "model"),
        Detector.from_pretrained(release),
    )
    prompts = torch.randint(404, len(tokenizer), (num_texts, 2))  # Words that no fitted prompt has.
    sampling = {"do_sample": True, "top_k": 0, "min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    written = [
        model.generate(prompts, attention_mask=torch.ones_like(prompts), **sampling) for model in (marked, unmarked)
    ]
    scores = [fmean(found.score for found in detector.detect(tokenizer.batch_decode(ids[:, 2:]))) for ids in written]
    ours, theirs = (model(input_ids=written[0]).logits[:, 1:-1].log_softmax(-1) for model in (marked, unmarked))
    return Outcome(*scores, (ours.exp() * (ours - theirs)).sum(-1).mean().item())
