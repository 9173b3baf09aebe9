"""Writing with vLLM, through TRL's `VLLMGeneration`."""

__lazy_modules__ = ["trl.generation.vllm_generation", "trl.import_utils"]

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

from accelerate import Accelerator
from transformers import PreTrainedTokenizerBase
from trl.generation.vllm_generation import VLLMGeneration
from trl.import_utils import is_vllm_available

from trl_watermark.errors import WatermarkError, first_line, require_known
from trl_watermark.training.config import WatermarkPPOConfig


class Engine:
    """A vLLM engine that gets the policy's weights before each rollout, and gives its memory back after it."""

    def __init__(
        self,
        args: WatermarkPPOConfig,
        policy: Any,
        stop_ids: Sequence[int],
        tokenizer: PreTrainedTokenizerBase,
        accelerator: Accelerator,
    ) -> None:
        settings = _settings(args, stop_ids)
        try:
            with _ranks_hidden(policy):
                self.generation = VLLMGeneration(policy, accelerator, tokenizer, **settings)
        except ImportError as error:
            raise WatermarkError("use_vllm needs vLLM. Install trl-watermark[vllm].") from error
        except ValueError as error:
            raise WatermarkError(f"vLLM can't start: {first_line(error)}") from error
        send_whole_weights(self.generation)

    def write(self, prompts: Sequence[list[int]]) -> tuple[list[list[int]], list[list[float]]]:
        """A response to each prompt, and the log-probability that the engine gave each of its tokens."""
        self.generation.sync_weights()
        _, responses, logprobs, *_ = self.generation.generate(list(prompts), None, num_generations=1)
        self.generation.sleep()
        # TRL turns NaN into None.
        return responses, [[float("nan") if value is None else value for (value,) in row] for row in logprobs]


def send_whole_weights(generation: VLLMGeneration) -> None:
    """Have TRL send a server merged weights, where it would send the adapter alone.

    While PPO runs, the mark lies in the weights under the adapter. And vLLM gives all of an adapter's layers one
    scale and a limited rank, which the extra ranks of an earlier stage's mark don't fit.
    """
    if generation.lora_sync:
        generation.lora_sync = False
        if generation.accelerator.is_main_process and not is_vllm_available(min_version="0.33.0"):
            generation.vllm_client.init_communicator(device=generation.accelerator.device)


def _settings(args: WatermarkPPOConfig, stop_ids: Sequence[int]) -> dict[str, Any]:
    chosen = cast(dict[str, Any], args.vllm_settings)
    require_known(chosen, list(inspect.signature(VLLMGeneration).parameters)[3:])
    defaults = {
        "gpu_memory_utilization": 0.3,
        "server_host": "127.0.0.1",
        "enable_sleep_mode": True,
        "max_num_seqs": args.local_batch_size * chosen.get("tensor_parallel_size", 1),
    }
    sampling = {
        "temperature": args.temperature,
        "max_completion_length": args.response_length,
        "logprobs": 0,
        "generation_kwargs": (chosen.get("generation_kwargs") or {}) | {"stop_token_ids": list(stop_ids)},
    }
    return defaults | chosen | sampling


@contextmanager
def _ranks_hidden(policy: Any) -> Iterator[None]:
    """TRL refuses a server whose highest rank is below some layer's, though that server will get no adapter."""
    configs = getattr(policy, "peft_config", {})
    widened = {name: config for name, config in configs.items() if getattr(config, "rank_pattern", None)}
    configs.update({name: replace(config, rank_pattern={}) for name, config in widened.items()})
    try:
        yield
    finally:
        configs.update(widened)
