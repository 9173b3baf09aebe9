"""Settings of the watermark, and of `WatermarkPPOTrainer`."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

import torch
from pydantic import Json
from transformers import TrainingArguments

from trl_watermark.attacks.text import TextAttack
from trl_watermark.errors import WatermarkError
from trl_watermark.evaluation.measure import MIN_TEXTS
from trl_watermark.models import has_fast_bf16
from trl_watermark.settings import Count, CountOrZero, NonNegative, Number, Positive, Share, validate_fields, validated

ADAPTER_LEARNING_RATE = 6e-4
FULL_LEARNING_RATE = 1e-5
# Fields of `TrainingArguments` that have no meaning for PPO, or that its update can't run under.
REFUSED_FIELDS = (
    "auto_find_batch_size",
    "label_smoothing_factor",
    "neftune_noise_alpha",
    "parallelism_config",
    "torch_compile",
    "train_sampling_strategy",
    "use_liger_kernel",
)
DERIVED = "Derived from the other settings. Any other value is refused."

Settings = dict[str, Any] | str | None  # Only a union with None makes `HfArgumentParser` take a flag's JSON as text.


def _option(default: Any, description: str) -> Any:
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata={"help": description})
    return field(default=default, metadata={"help": description})


def _parsed(name: str, settings: Settings) -> dict[str, Any]:
    return validated(Json[dict[str, Any]] if isinstance(settings, str) else dict[str, Any], settings or {}, name)


@dataclass
class WatermarkConfig:
    """The watermark's settings, for any trainer."""

    alpha: Share = _option(0.5, "Weight of the alignment. 1 leaves no watermark, and 0 the watermark alone.")
    kl_budget: Positive | None = _option(
        None, "Most nats a token of KL from the starting model: for the mark, and where β adapts the alignment too."
    )
    same_as: str | None = _option(
        None,
        "An earlier run or detector whose mark to continue. By default, one that lies beside the starting model. "
        "'none' adds a new mark even so.",
    )
    detector: str = _option("keyed", "'keyed', 'classifier', 'sequential', or the kind of your own subclass.")
    detector_settings: Settings = _option({}, "Settings for that kind of detector.")
    detector_backbone: str | None = _option(None, "The model that reads texts. By default, the starting model.")
    key_file: str | None = _option(None, "A key to reuse, created if it is missing. By default, a new key.")
    head_start: bool = _option(True, "Write the keyed mark into the weights, rather than leave it to gradient steps.")
    attacks: list[str] = _option(
        ["none", "substitute:0.2", "substitute:0.3", "substitute:0.4"],
        "Edits to the detector's training texts. Each text draws one.",
    )
    check_texts: CountOrZero = _option(64, "Texts in the check that ends training. 0 skips it.")
    check_tokens: Count = _option(128, "Most tokens in each of them.")

    def __post_init__(self) -> None:
        self.key_file, self.same_as = (path and str(path) for path in (self.key_file, self.same_as))
        validate_fields(self, WatermarkConfig)
        if 0 < self.check_texts < MIN_TEXTS:
            raise WatermarkError(f"check_texts must be 0, or {MIN_TEXTS} or more, not {self.check_texts}.")
        self.detector_settings = _parsed("detector_settings", self.detector_settings)
        if not [TextAttack.parse(name) for name in self.attacks]:
            raise WatermarkError("attacks can't be empty. For none, give ['none'].")


@dataclass
class WatermarkPPOConfig(WatermarkConfig, TrainingArguments):
    """`transformers.TrainingArguments` with the settings of PPO and of the watermark.

    A step is one rollout of `per_device_train_batch_size × gradient_accumulation_steps` prompts in each process, and
    all the optimiser steps taken on it.
    """

    alignment_kl: Positive = _option(0.12, "Nats a token that β leaves the alignment, with or without the mark.")
    kl_coef: NonNegative | None = _option(None, "A fixed β, the weight of KL(policy ‖ start). By default β adapts.")
    kl_estimator: Literal["exact", "k1", "k3"] | None = _option(
        None,
        "'exact' sums KL over the vocabulary, in the loss. 'k1' and 'k3' take it from the sampled token, in the "
        "reward, and whiten advantages, as TRL did. By default 'k1' if `kl_coef` is set, and otherwise 'exact'.",
    )
    forward_kl_coef: NonNegative = _option(0.0, "The paper's γ, the weight of KL(start ‖ policy).")
    reward_weights: list[float] | None = _option(None, "One weight for each of several rewards. By default, 1.")
    whiten_rewards: bool = _option(False, "Scale each rollout's rewards to unit variance.")

    max_steps: int = _option(-1, "Rollouts to train on.")
    total_episodes: Count | None = _option(None, "Responses to train on. `max_steps` overrides it.")
    response_length: Count = _option(53, "Most tokens in a response.")
    temperature: Positive = _option(1.0, "Sampling temperature of the rollouts.")
    stop_token: Literal["eos"] | None = _option(None, "A response always ends at the model's end tokens.")
    stop_token_id: int | None = _option(None, "A further token that ends a response.")
    missing_eos_penalty: Number | None = _option(None, "Subtracted from the reward of a response that doesn't end.")
    local_rollout_forward_batch_size: Count = _option(64, "Responses that a process writes at once.")
    compile_rollouts: bool | None = _option(
        None, "Write with a static cache, replayed as a CUDA graph. By default, on a GPU."
    )
    use_vllm: bool = _option(False, "Write responses with TRL's vLLM integration.")
    vllm_settings: Settings = _option({}, "Arguments of TRL's `VLLMGeneration`, such as `mode`.")
    num_sample_generations: CountOrZero = _option(0, "Times to call `generate_completions` during training.")

    num_ppo_epochs: Count = _option(1, "Passes over each rollout.")
    num_mini_batches: Count = _option(2, "Optimiser steps in each pass.")
    cliprange: Positive = _option(0.2, "Clip range of the probability ratio.")
    cliprange_value: Positive = _option(0.2, "Clip range of the value.")
    vf_coef: NonNegative = _option(1.0, "Weight of the value loss.")
    gamma: Share = _option(1.0, "Discount factor.")
    lam: Share = _option(0.9, "GAE's λ.")
    value_learning_rate: NonNegative | None = _option(None, "By default 3e-3, or the policy's for a `value_model`.")

    model_adapter_name: str | None = _option(None, "The adapter to train, of a model that has several.")
    ref_adapter_name: str | None = _option(None, "The adapter that makes the starting model.")
    ds3_gather_for_generation: bool = _option(True, "Under ZeRO-3, responses are always written by whole weights.")
    sft_model_path: str = _option("EleutherAI/pythia-160m", "For your script to read.")
    reward_model_path: str = _option("EleutherAI/pythia-160m", "For your script to read.")
    dataset_num_proc: int | None = _option(None, "For your script to read.")
    batch_size: int | None = _option(None, DERIVED)
    local_batch_size: int | None = _option(None, DERIVED)
    micro_batch_size: int | None = _option(None, DERIVED)
    mini_batch_size: int | None = _option(None, DERIVED)
    local_mini_batch_size: int | None = _option(None, DERIVED)
    num_total_batches: int | None = _option(None, DERIVED)

    learning_rate: NonNegative | None = _option(
        None, f"By default {ADAPTER_LEARNING_RATE} for an adapter, and {FULL_LEARNING_RATE} for full fine-tuning."
    )
    per_device_train_batch_size: Count = _option(16, "Responses in one forward and backward pass.")
    data_seed: int | None = _option(None, "Seeds the order of the prompts. By default, `seed`.")
    adam_beta2: float = _option(0.99, "Adam's β₂.")
    logging_steps: float = _option(10, "Steps between logs.")
    use_cache: bool = _option(True, "`Trainer` copies this into the saved config, where False slows generation.")
    dataloader_pin_memory: bool = _option(False, "Has no use here: batches are lists of prompts.")

    def __post_init__(self) -> None:
        WatermarkConfig.__post_init__(self)
        validate_fields(self, WatermarkPPOConfig)
        validated(Count, self.gradient_accumulation_steps, "gradient_accumulation_steps")
        self.vllm_settings = _parsed("vllm_settings", self.vllm_settings)
        if not self.ds3_gather_for_generation:
            raise WatermarkError("PPO can't honour ds3_gather_for_generation=False. Leave it out.")
        if "lomo" in str(self.optim).lower():
            raise WatermarkError(f"optim must be one that steps after the backward pass, not {self.optim}.")
        for setting in fields(TrainingArguments):
            if setting.name in REFUSED_FIELDS and getattr(self, setting.name) != setting.default:
                raise WatermarkError(f"PPO can't honour {setting.name}. Leave it out.")
        self.kl_estimator = self.kl_estimator or ("exact" if self.kl_coef is None else "k1")
        if self.kl_estimator == "exact" and self.whiten_rewards:
            raise WatermarkError("whiten_rewards needs a kl_estimator of 'k1' or 'k3'.")
        if self.kl_estimator != "exact" and self.kl_coef is None:
            raise WatermarkError(f"kl_estimator={self.kl_estimator!r} needs a kl_coef.")
        if self.kl_estimator == "exact" and self.kl_coef == 0 and self.alpha < 1:
            raise WatermarkError("kl_coef must be more than 0 with kl_estimator='exact', or nothing holds the mark.")
        self.remove_unused_columns = False
        # Each process samples with a seed of its own, and all must shuffle the prompts alike.
        self.data_seed = self.seed if self.data_seed is None else self.data_seed
        TrainingArguments.__post_init__(self)
        self._derive_sizes()

    def _derive_sizes(self) -> None:
        local = self.per_device_train_batch_size * self.gradient_accumulation_steps
        if self.num_mini_batches > local:
            raise WatermarkError(f"A rollout of {local} can't make {self.num_mini_batches} mini-batches.")
        if self.total_episodes is not None and self.max_steps < 0:
            self.max_steps = -(-self.total_episodes // (local * self.world_size))
        sizes = {
            "local_batch_size": local,
            "batch_size": local * self.world_size,
            "micro_batch_size": self.per_device_train_batch_size * self.world_size,
            "local_mini_batch_size": local // self.num_mini_batches,
            "mini_batch_size": local // self.num_mini_batches * self.world_size,
            "num_total_batches": self.max_steps if self.max_steps > 0 else None,
        }
        for name, size in sizes.items():
            if getattr(self, name) not in (None, size):
                raise WatermarkError(f"{name} follows from the other settings, which make it {size}. Leave it out.")
            setattr(self, name, size)


@dataclass
class PPOConfig(WatermarkPPOConfig):
    """`WatermarkPPOConfig` with the defaults of TRL 1.12, so that its scripts train as they did."""

    learning_rate: float | None = 3e-6
    kl_coef: float | None = 0.05
    temperature: float = 0.7
    num_ppo_epochs: int = 4
    num_mini_batches: int = 1
    vf_coef: float = 0.1
    lam: float = 0.95
    num_sample_generations: int = 10
    per_device_train_batch_size: int = 8
    adam_beta2: float = 0.999
    logging_steps: float = _option(1, "TRL's PPO logged every update.")
    max_grad_norm: float = _option(0.0, "TRL's PPO never clipped gradients.")
    bf16: bool | None = _option(None, "By default, on a GPU that has it.")

    def __post_init__(self) -> None:
        if self.bf16 is None:
            self.bf16 = torch.cuda.is_available() and has_fast_bf16() and not self.fp16 and not self.use_cpu
        super().__post_init__()
