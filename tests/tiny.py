"""Helpers around the tiny models of `conftest.py`."""

import torch
from peft import LoraConfig
from scipy.stats import norm
from transformers import AutoModelForCausalLM

from trl_watermark import Detector, WatermarkPPOConfig, WatermarkPPOTrainer
from trl_watermark.cli.main import main
from trl_watermark.detectors.key import Key
from trl_watermark.generation.sampler import sample_texts
from trl_watermark.models import load_causal_lm
from trl_watermark.training.origin import saved_subject

TEST_KEY = Key(bytes(range(32)))
# An unmarked text's score is standard normal over keys. So a mean of such scores passes this for at most one key in
# a thousand, however the texts lean together.
MARKED = norm.isf(0.001)
QUICK = {"detector_settings": {"num_fit_texts": 8}}  # For a test that doesn't judge the mark.
UNFITTED = QUICK | {"head_start": False}


def small_trainer(folder, base_model, tokenizer, words, model=None, lora=True, trainer_options=None, **settings):
    """A trainer, not yet trained, with a fixed key so that tests repeat."""
    TEST_KEY.save(folder / "test.key")
    defaults = {
        "output_dir": str(folder / "out"),
        "key_file": str(folder / "test.key"),
        "alpha": 0.0,
        "max_steps": 2,
        "response_length": 16,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
        "check_texts": 0,
        "detector_settings": {"num_fit_texts": 32},
    }
    options = {
        "train_dataset": [{"prompt": " ".join(words[i : i + 2 + i % 3])} for i in range(128)],
        "peft_config": LoraConfig(r=8, target_modules="all-linear") if lora else None,
        "human_texts": [" ".join(words[i : i + 80]) for i in range(256)],
    }
    return WatermarkPPOTrainer(
        args=WatermarkPPOConfig(**defaults | settings),
        processing_class=tokenizer,
        model=AutoModelForCausalLM.from_pretrained(base_model) if model is None else model,
        **options | (trainer_options or {}),
    )


def trlwm(*arguments):
    return main([str(argument) for argument in arguments])


def texts_of(folder, count=32, length=128):
    torch.manual_seed(5)
    model, tokenizer = load_causal_lm(folder)
    return sample_texts(model, tokenizer, [[300 + i, 400 - i] for i in range(count)], length)


def mean_score(detector, texts):
    return sum(result.score for result in detector.detect(texts)) / len(texts)


def saved_score(folder, detector_folder=None):
    """Of the model that a trainer saved, as `trlwm release` would load it."""
    with saved_subject(folder, None) as source:
        return mean_score(Detector.from_pretrained(detector_folder or folder), texts_of(source.model, 16))


def counting_reward(completions, **columns):
    """Rewards words that hold a "t"."""
    return [sum("t" in word for word in text.split()) for text in completions]


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]
