"""PPO's critic: a value head on the policy's states, or a whole model of the user's."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel

from trl_watermark.errors import WatermarkError
from trl_watermark.generation.sampler import Samples
from trl_watermark.training.config import WatermarkPPOConfig
from trl_watermark.training.policy import train_in_fp32
from trl_watermark.training.ppo import maths
from trl_watermark.training.processes import make_whole

HEAD_LEARNING_RATE = 3e-3


class ValueHead(nn.Module):
    """A linear probe on the policy's hidden states. It needs no pass of its own, and sends the policy no gradient."""

    mean: Tensor
    spread: Tensor

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(hidden_size))
        self.bias = nn.Parameter(torch.zeros(()))
        self.register_buffer("mean", torch.zeros(hidden_size))
        self.register_buffer("spread", torch.zeros(hidden_size))

    def forward(self, samples: Samples) -> Tensor:
        hidden = samples.hidden.float()
        if not self.spread.any():  # The first inputs set the scale, so that one learning rate suits any width.
            seen = hidden[samples.response_mask]
            self.mean.copy_(seen.mean(0))
            self.spread.copy_((seen.std(0, correction=0) + 1e-2) * hidden.shape[-1] ** 0.5 / 16)
        with torch.autocast(hidden.device.type, enabled=False):
            return ((hidden - self.mean) / self.spread) @ self.weight + self.bias


class ValueModel(nn.Module):
    """A sequence classifier with one output, read at every position. It shares the policy's vocabulary."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        if getattr(getattr(model, "score", None), "out_features", None) != 1:
            raise WatermarkError("value_model must be a decoder with one output: load it with num_labels=1.")
        make_whole(model)
        train_in_fp32(model)
        self.model = model.eval()

    def forward(self, samples: Samples) -> Tensor:
        body = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
        return self.model.score(samples.read_by(body))[..., 0].float()


class Critic:
    """Estimates values and learns them. Every process holds all of it."""

    def __init__(
        self, args: WatermarkPPOConfig, hidden_size: int, value_model: PreTrainedModel | None, users_optimizer: Any
    ) -> None:
        self.args = args
        self.network = (ValueHead(hidden_size) if value_model is None else ValueModel(value_model)).to(args.device)
        self._parallel = DistributedDataParallel(self.network) if args.world_size > 1 else None
        groups = users_optimizer.param_groups if users_optimizer else []
        stepped_by_user = {id(weight) for group in groups for weight in group["params"]}
        weights = [w for w in self.network.parameters() if w.requires_grad and id(w) not in stepped_by_user]
        self.learning_rate = args.value_learning_rate
        if value_model is None and self.learning_rate is None:
            self.learning_rate = HEAD_LEARNING_RATE
        self.optimizer = torch.optim.AdamW(
            [
                {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": args.weight_decay},
                {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
            ],
            betas=(args.adam_beta1, args.adam_beta2),
            eps=args.adam_epsilon,
            fused=True,
        )

    @torch.no_grad()
    def values(self, samples: Samples) -> Tensor:
        """(batch, response)."""
        size = self.args.local_rollout_forward_batch_size
        return torch.cat([self.network(samples[start : start + size]) for start in range(0, len(samples), size)])

    def backward(self, samples: Samples, old: Tensor, returns: Tensor, share: float, is_last: bool) -> dict[str, float]:
        """Accumulate the gradient of `samples`, which are `share` of their mini-batch."""
        with self._parallel.no_sync() if self._parallel and not is_last else nullcontext():
            with torch.autocast(old.device.type, torch.bfloat16, enabled=self.args.bf16):
                values = (self._parallel or self.network)(samples)
            losses = maths.clipped_value_loss(values, old, returns, self.args.cliprange_value)
            loss = maths.masked_mean(losses, samples.response_mask)
            (share * self.args.vf_coef * loss).backward()
        clipped = maths.masked_mean((losses > 0.5 * (values - returns) ** 2).float(), samples.response_mask)
        return {"loss/value_avg": loss.item(), "val/clipfrac_avg": clipped.item()}

    def step(self, policy_learning_rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = policy_learning_rate if self.learning_rate is None else self.learning_rate
        self.optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        return {"network": self.network.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self.optimizer.load_state_dict(state["optimizer"])
