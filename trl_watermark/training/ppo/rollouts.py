"""Writing a rollout's responses, in the fastest way that agrees with the policy."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from peft import PeftModel
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_watermark.errors import WatermarkError
from trl_watermark.generation.decoders import MOST_DRIFT, Decoder, StaticDecoder
from trl_watermark.generation.lower_blocks import LowerBlocks
from trl_watermark.generation.sampler import Samples, sample
from trl_watermark.models import is_quantized, mean_kl, token_logprobs
from trl_watermark.training import lora
from trl_watermark.training.config import WatermarkPPOConfig
from trl_watermark.training.processes import WholePolicy
from trl_watermark.training.vllm import Engine

logger = logging.getLogger(__name__)

CHECKED_RESPONSES = 8

Prompts = Sequence[list[int]]


class Writer:
    """Samples from the policy as it is now. Every process must call it together.

    It tries vLLM, replayed steps and merged weights, as the settings and the model allow. Each is compared with the
    policy on its first rollout, and gives way to the next if it differs. The last resort is the policy itself.
    """

    def __init__(
        self,
        args: WatermarkPPOConfig,
        policy: WholePolicy,
        stop_ids: Sequence[int],
        tokenizer: PreTrainedTokenizerBase,
        accelerator: Accelerator,
        reference: PreTrainedModel,
    ) -> None:
        self.args = args
        self.policy = policy
        self.reference = reference
        self.accelerator = accelerator
        model = lora.unwrapped(policy.policy)
        can_replay = StaticDecoder.suits(model)
        if args.compile_rollouts and not can_replay:
            raise WatermarkError("compile_rollouts needs an unquantised model on one device, without recurrent layers.")
        replays = can_replay and args.device.type == "cuda" if args.compile_rollouts is None else args.compile_rollouts

        self.ways: list[Way] = []
        if args.use_vllm:
            self.ways.append(_ByEngine(args, stop_ids, Engine(args, policy.policy, stop_ids, tokenizer, accelerator)))
        if replays:
            self.ways.append(_Replayed(args, stop_ids))
        if isinstance(policy.policy, PeftModel) and not is_quantized(model):
            self.ways.append(_Merged(args, stop_ids))
        self.ways.append(_ByPolicy(args, stop_ids))

    @torch.no_grad()
    def __call__(self, prompts: Prompts, temperature: float | None = None) -> Samples:
        """`temperature` overrides the rollouts' own."""
        policy = self.policy().eval()
        with self.accelerator.autocast():
            while True:
                way = next(way for way in self.ways if temperature is None or way.takes_any_temperature)
                samples = way.write(policy, prompts, temperature or self.args.temperature, self.lower)
                if way is self.ways[-1] or self._agrees(way, lora.unwrapped(policy), samples):
                    return samples
                self.ways.remove(way)

    def forget(self) -> None:
        """Drop all that was derived from the policy's frozen weights, since they have changed."""
        vars(self).pop("lower", None)
        for way in self.ways:
            way.merged = None

    @cached_property
    def lower(self) -> LowerBlocks | None:
        """The blocks whose states the reference and the update take from the rollout. Shards must run every block."""
        if self.policy.is_sharded:
            return None
        return LowerBlocks.shared_by(lora.unwrapped(self.policy.policy), self.reference)

    def _agrees(self, way: "Way", policy: PreTrainedModel, samples: Samples) -> bool:
        if way.drift is None:
            drifts = gather_object([way.measure_drift(policy, samples)])
            way.drift = torch.tensor(drifts).max().item()  # Unlike Python's, this maximum keeps a NaN.
        if way.drift <= MOST_DRIFT:
            return True
        message = "Responses from %s were %.3f nats a token from the policy, so they are written in a slower way."
        logger.warning(message, way.name, way.drift)
        return False


class Way(ABC):
    """One way to write responses."""

    name: str
    takes_any_temperature = True

    def __init__(self, args: WatermarkPPOConfig, stop_ids: Sequence[int]) -> None:
        self.args = args
        self.stop_ids = list(stop_ids)
        self.drift: float | None = None  # From the policy, in nats a token, on the first rollout.
        self.merged: PreTrainedModel | None = None

    @abstractmethod
    def write(self, policy: Any, prompts: Prompts, temperature: float, lower: LowerBlocks | None) -> Samples: ...

    def measure_drift(self, policy: PreTrainedModel, samples: Samples) -> float:
        checked = replace(samples[:CHECKED_RESPONSES], lower=None)
        mask = checked.response_mask
        return mean_kl(policy, checked.hidden[mask], policy, checked.states_in(policy)[mask])

    def _batches(self, count: int) -> list[slice]:
        size = self.args.local_rollout_forward_batch_size
        return [slice(start, start + size) for start in range(0, count, size)]


class _ByPolicy(Way):
    name = "the policy itself"

    def write(self, policy: Any, prompts: Prompts, temperature: float, lower: LowerBlocks | None) -> Samples:
        decoder, limits = self._decoder(policy, lower), (self.args.response_length, self.stop_ids, temperature)
        return Samples.concatenate([sample(decoder, prompts[batch], *limits) for batch in self._batches(len(prompts))])

    def _decoder(self, policy: Any, lower: LowerBlocks | None) -> Decoder:
        return Decoder(lora.unwrapped(policy), lower)


class _Merged(_ByPolicy):
    name = "merged weights"
    decoder_class = Decoder

    def _decoder(self, policy: Any, lower: LowerBlocks | None) -> Decoder:
        if self.merged is None:
            self.merged = lora.runnable(policy)
        else:
            lora.refresh(self.merged, policy)
        return self.decoder_class(self.merged, lower)


class _Replayed(_Merged):
    name = "replayed steps"
    decoder_class = StaticDecoder


class _ByEngine(Way):
    name = "vLLM"
    takes_any_temperature = False

    def __init__(self, args: WatermarkPPOConfig, stop_ids: Sequence[int], engine: Engine) -> None:
        super().__init__(args, stop_ids)
        self.engine = engine

    def write(self, policy: Any, prompts: Prompts, temperature: float, lower: LowerBlocks | None) -> Samples:
        """PPO's ratios need the trainer's own log-probabilities, which differ a little from the engine's."""
        responses, self._reported = self.engine.write(prompts)
        model, batches = lora.unwrapped(policy), self._batches(len(prompts))
        parts = [Samples.replay(model, prompts[b], responses[b], self.stop_ids, temperature) for b in batches]
        return Samples.concatenate(parts)

    def measure_drift(self, policy: PreTrainedModel, samples: Samples) -> float:
        """From the sampled tokens alone. A server reports them before or after the temperature, as it was started."""
        mask = samples.response_mask
        reported = torch.tensor([value for row in self._reported for value in row], device=mask.device)
        untempered = token_logprobs(policy, samples.hidden[mask], samples.response_ids[mask])
        log_ratios = torch.stack([samples.logprobs[mask], untempered]) - reported
        return (log_ratios.expm1() - log_ratios).mean(1).min().item()
