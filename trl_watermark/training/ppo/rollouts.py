"""Writing a rollout's responses: in eager steps, in compiled ones, or with vLLM."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from accelerate import Accelerator
from transformers import PreTrainedTokenizerBase

from trl_watermark.errors import WatermarkError
from trl_watermark.generation.decoders import Decoder, StaticDecoder
from trl_watermark.generation.sampler import Samples, sample
from trl_watermark.models import is_quantized
from trl_watermark.training import lora
from trl_watermark.training.config import WatermarkPPOConfig
from trl_watermark.training.processes import WholePolicy


class Writer:
    """Samples from the policy as it is now. Every process must call it together."""

    def __init__(
        self,
        args: WatermarkPPOConfig,
        policy: WholePolicy,
        stop_ids: Sequence[int],
        tokenizer: PreTrainedTokenizerBase,
        accelerator: Accelerator,
    ) -> None:
        self.args = args
        self.policy = policy
        self.stop_ids = list(stop_ids)
        self.accelerator = accelerator
        self._decoder: Decoder | None = None
        self._vllm = self._connect_to_vllm(tokenizer) if args.use_vllm else None
        model = lora.unwrapped(policy.policy)
        can_compile = StaticDecoder.suits(model) and not is_quantized(model)
        if args.compile_rollouts and not can_compile:
            raise WatermarkError("compile_rollouts needs an unquantised model whose layers all attend to everything.")
        self._compiles = (
            can_compile and args.device.type == "cuda" if args.compile_rollouts is None else args.compile_rollouts
        )

    @torch.no_grad()
    def __call__(self, prompts: Sequence[list[int]], temperature: float | None = None) -> Samples:
        """`temperature` overrides the rollouts' own."""
        size = self.args.local_rollout_forward_batch_size
        batches = [slice(start, start + size) for start in range(0, len(prompts), size)]
        decoder = self._current_decoder()
        with self.accelerator.autocast():
            if self._vllm is not None and temperature is None:
                self._vllm.sync_weights()
                responses = self._vllm.generate(list(prompts), None, num_generations=1)[1]
                # PPO's ratios need the trainer's own log-probabilities, which differ a little from vLLM's.
                settings = (self.stop_ids, self.args.temperature)
                return Samples.concatenate(
                    [Samples.replay(decoder.model, prompts[b], responses[b], *settings) for b in batches]
                )
            limits = (self.args.response_length, self.stop_ids, temperature or self.args.temperature)
            return Samples.concatenate([sample(decoder, prompts[batch], *limits) for batch in batches])

    def _current_decoder(self) -> Decoder:
        policy = self.policy().eval()
        if self._decoder is None:
            self._decoder = (StaticDecoder if self._compiles else Decoder)(lora.runnable(policy))
        else:
            lora.refresh(self._decoder.model, policy)
        return self._decoder

    def _connect_to_vllm(self, tokenizer: PreTrainedTokenizerBase) -> Any:
        from trl.generation.vllm_generation import VLLMGeneration

        sampling = {"temperature": self.args.temperature, "max_completion_length": self.args.response_length}
        chosen = cast(dict[str, Any], self.args.vllm_settings)
        settings = {"gpu_memory_utilization": 0.3, "server_host": "127.0.0.1", **chosen, **sampling}
        try:
            return VLLMGeneration(
                self.policy.policy,
                self.accelerator,
                tokenizer,
                generation_kwargs={"stop_token_ids": self.stop_ids},
                **settings,
            )
        except ImportError as error:
            raise WatermarkError("use_vllm needs vLLM. Install trl-watermark[vllm].") from error
