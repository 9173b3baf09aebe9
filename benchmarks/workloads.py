"""The models and trainers that `speed.py` and `gpu.py` time."""

import resource
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice, pairwise, product
from statistics import median
from string import ascii_lowercase

import torch
import transformers
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

PROMPT_TOKENS = 32
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TRAINERS = {
    "trl": "TRL 1.12's PPO, with its separate critic and no watermark",
    "ours": "Our PPO at α = 0.5, with a value head",
    "ours-critic": "Our PPO at α = 0.5, with TRL's separate critic",
    "ours-plain": "Our PPO at α = 1, with a value head",
    "recipe": "Our PPO as the default recipe runs it",
    "grpo-plain": "TRL's GRPO",
    "grpo": "TRL's GRPO with add_watermark",
}


def _sizes(width: int, inner: int, layers: int, heads: int, vocabulary: int) -> dict[str, int]:
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
    return dict(zip(names, (width, inner, layers, heads, vocabulary), strict=True))


SHAPES = {
    "tiny": ("llama", _sizes(64, 192, 2, 4, 512) | {"num_key_value_heads": 2, "initializer_range": 0.15}),
    "opt-1.3b": ("opt", _sizes(2048, 8192, 24, 32, 50272) | {"ffn_dim": 8192}),
    "llama-8b": ("llama", _sizes(4096, 14336, 32, 32, 128256) | {"num_key_value_heads": 8}),
}


@dataclass(frozen=True)
class Source:
    """A model by its name on the Hub, or one of `SHAPES` with random weights and a vocabulary of made-up words."""

    name: str
    device: str
    dtype: torch.dtype

    def tokenizer(self):
        if self.name not in SHAPES:
            tokenizer = AutoTokenizer.from_pretrained(self.name, padding_side="left")
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.convert_ids_to_tokens(1)
            return tokenizer
        words = islice(map("".join, product(ascii_lowercase, repeat=4)), SHAPES[self.name][1]["vocab_size"] - 2)
        vocabulary = {word: index for index, word in enumerate(["<end>", "<pad>", *words])}
        backend = Tokenizer(models.WordLevel(vocabulary, unk_token="aaaa"))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        special = {"eos_token": "<end>", "pad_token": "<pad>", "padding_side": "left"}
        return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)

    def language_model(self):
        return self._load(AutoModelForCausalLM)

    def classifier(self, tokenizer):
        return self._load(AutoModelForSequenceClassification, num_labels=1, pad_token_id=tokenizer.pad_token_id)

    def prompts(self, tokenizer, count: int, seed: int = 0) -> list[list[int]]:
        if self.name in SHAPES:
            generator = torch.Generator().manual_seed(seed)
            return torch.randint(2, len(tokenizer), (count, PROMPT_TOKENS), generator=generator).tolist()
        from trl_watermark.data.corpus import corpus_passages

        return [ids[:PROMPT_TOKENS] for ids in tokenizer(corpus_passages("train", count, 40)).input_ids]

    def _load(self, kind, **options):
        if self.name not in SHAPES:
            return kind.from_pretrained(self.name, dtype=self.dtype, **options).to(self.device)
        architecture, sizes = SHAPES[self.name]
        tokens = {"bos_token_id": None, "eos_token_id": 0, "pad_token_id": 1}
        torch.manual_seed(0)
        with torch.device(self.device):
            config = AutoConfig.for_model(architecture, **sizes | tokens | options)
            return kind.from_config(config, dtype=self.dtype).eval()


def wall_clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_gigabytes(device: str) -> float:
    """On a CPU it is the whole process's, and can't be reset."""
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def time_training(
    name: str, source: Source, batch: int, tokens: int, steps: int, clock: Callable[[], float] = wall_clock, **mark
) -> dict[str, float]:
    """One of `TRAINERS`, with rank-8 LoRA on every linear layer and a reward model of the policy's size.

    Returns the median seconds of `steps` steps, the seconds up to the end of an untimed one before them, and the peak
    memory up to the end of the last. `mark` holds settings of the watermark.
    """
    ends, peaks = [], []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            ends.append(clock())
            peaks.append(peak_gigabytes(source.device))
            if len(ends) > steps:
                raise _Timed  # What a trainer does once at its end is no part of a step.

    with tempfile.TemporaryDirectory() as folder:
        settings = {"output_dir": f"{folder}/out", "per_device_train_batch_size": batch, "temperature": 1.0}
        settings |= {"use_cpu": source.device == "cpu", "bf16": source.dtype == torch.bfloat16}
        settings |= {
            "save_strategy": "no",
            "activation_checkpointing": False,
            "disable_tqdm": True,
            "logging_steps": 99,
        }
        tokenizer = source.tokenizer()
        parts = {
            "model": source.language_model(),
            "processing_class": tokenizer,
            "peft_config": LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
            "callbacks": [Clock()],
        }
        started = clock()
        build = {"grpo": _grpo, "grpo-plain": _grpo, "recipe": _recipe}.get(name, _ppo)
        trainer = build(name, source, tokens, steps + 2, settings, parts, mark | {"check_texts": 0})
        try:
            trainer.train()
        except _Timed:
            seconds = median(later - earlier for earlier, later in pairwise(ends))
            return {"seconds": seconds, "start_seconds": ends[0] - started, "gigabytes": peaks[-1]}
    raise RuntimeError(f"{name} stopped after {len(ends)} steps.")


class _Timed(Exception):
    pass


def _ppo(name, source, tokens, steps, settings, parts, mark):
    if name == "trl":
        from trl.experimental.ppo import PPOConfig, PPOTrainer
    else:
        from trl_watermark import PPOConfig, PPOTrainer

        settings |= mark | {"alpha": 1 if name == "ours-plain" else 0.5}
    tokenizer, episodes = parts["processing_class"], steps * settings["per_device_train_batch_size"]
    sizes = {"total_episodes": episodes, "response_length": tokens, "num_ppo_epochs": 1, "num_sample_generations": 0}
    return PPOTrainer(
        PPOConfig(**sizes, **settings),
        ref_model=None,
        reward_model=source.classifier(tokenizer),
        value_model=source.classifier(tokenizer) if name in ("trl", "ours-critic") else None,
        train_dataset=Dataset.from_dict({"input_ids": source.prompts(tokenizer, 1024)}),
        **parts,
    )


def _recipe(name, source, tokens, steps, settings, parts, mark):
    """LoRA on the upper half, short prompts, two micro-batches a step, exact KL and a small reward model."""
    from trl_watermark import RewardModel, WatermarkPPOConfig, WatermarkPPOTrainer
    from trl_watermark.data.corpus import corpus_prompts

    depth = parts["model"].config.num_hidden_layers
    layers = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    upper = LoraConfig(r=8, target_modules=layers, layers_to_transform=list(range(depth // 2, depth)))
    return WatermarkPPOTrainer(
        WatermarkPPOConfig(max_steps=steps, response_length=tokens, gradient_accumulation_steps=2, **settings, **mark),
        reward_model=RewardModel.from_pretrained(SENTIMENT, label="POSITIVE"),
        train_dataset=corpus_prompts("train")[:1024],
        **parts | {"peft_config": upper},
    )


def _grpo(name, source, tokens, steps, settings, parts, mark):
    from trl import GRPOConfig, GRPOTrainer

    from trl_watermark import add_watermark

    tokenizer = parts["processing_class"]
    trainer = GRPOTrainer(
        args=GRPOConfig(max_steps=steps, max_completion_length=tokens, num_generations=4, **settings),
        reward_funcs=source.classifier(tokenizer),
        reward_processing_classes=tokenizer,
        train_dataset=Dataset.from_dict({"prompt": tokenizer.batch_decode(source.prompts(tokenizer, 1024))}),
        **parts,
    )
    return add_watermark(trainer, **mark) if name == "grpo" else trainer
