"""What several processes need beyond `Trainer`: one shared detector, and whole weights from sharded ones."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.integrations.deepspeed import (
    HfDeepSpeedConfig,
    deepspeed_config,
    is_deepspeed_zero3_enabled,
    unset_hf_deepspeed_config,
)

from trl_watermark.errors import WatermarkError
from trl_watermark.models import frozen_copy

_restored_configs: list[HfDeepSpeedConfig] = []  # transformers holds only a weak reference.


def is_main() -> bool:
    return dist.get_rank() == 0 if dist.is_initialized() else int(os.environ.get("RANK", 0)) == 0


def on_main[Result](compute: Callable[[], Result]) -> Result | None:
    """Run `compute` in the main process alone. The others don't wait, so a script may call this from that one only."""
    with loading_whole():
        return compute() if is_main() else None


def from_main[Result](compute: Callable[[], Result]) -> Result:
    """`on_main`, with the result sent to every process."""
    holder: list[Any] = [on_main(compute)]
    if dist.is_initialized():
        dist.broadcast_object_list(holder)
    return holder[0]


def copy_from_main(tensors: Iterable[Tensor]) -> None:
    if dist.is_initialized():
        for tensor in tensors:
            shared = tensor.contiguous()
            dist.broadcast(shared, 0)
            tensor.copy_(shared)


def park(idle: Iterable[nn.Module | None], in_use: Iterable[nn.Module | None]) -> Callable[[], None]:
    """Move to the CPU the weights that only `idle` models hold, still shared among them. The result moves them back."""
    kept = {weight.data_ptr() for model in filter(None, in_use) for weight in model.parameters()}
    groups: defaultdict[tuple[int, torch.device], list[nn.Parameter]] = defaultdict(list)
    for model in filter(None, idle):
        for weight in model.parameters():
            if type(weight) is nn.Parameter and weight.data_ptr() not in kept:  # A quantised one is the policy's own.
                groups[weight.data_ptr(), weight.device].append(weight)

    def move(target: str | None = None) -> None:
        for (_, home), weights in groups.items():
            moved = weights[0].data.to(target or home)
            for weight in weights:
                weight.data = moved

    move("cpu")
    return move


def make_whole(model: nn.Module) -> None:
    """Undo the sharding that ZeRO-3 does on loading. `Trainer` shards again once the watermark is fitted."""
    whole: dict[nn.Parameter, nn.Parameter] = {}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if isinstance(weight, DTensor) or weight.is_meta:
                raise WatermarkError("The model's weights are sharded or offloaded. Load them whole, onto one device.")
            if hasattr(weight, "ds_id"):
                if weight not in whole:
                    with _gathered(weight):
                        whole[weight] = nn.Parameter(weight.data.clone(), weight.requires_grad)
                setattr(module, name, whole[weight])
    if os.environ.get("FSDP_CPU_RAM_EFFICIENT_LOADING", "").lower() in ("true", "1"):
        raise WatermarkError("Every process needs the starting weights. Set fsdp_cpu_ram_efficient_loading to false.")


class WholePolicy:
    """Gives the policy as an ordinary model: itself, or under FSDP and DeepSpeed a copy that is kept up to date."""

    def __init__(self, policy: nn.Module, accelerator: Accelerator) -> None:
        fsdp = getattr(accelerator.state, "fsdp_plugin", None)
        if fsdp is not None and fsdp.fsdp_version != 2:
            raise WatermarkError("FSDP's first version is not supported. Set fsdp_version to 2.")
        self.policy = policy
        self.is_sharded = fsdp is not None or getattr(accelerator.state, "deepspeed_plugin", None) is not None
        self.copy: Any = None

    def copy_before_sharding(self) -> None:
        if self.is_sharded:
            self.copy = frozen_copy(self.policy, share_weights=True)
            self._trained = {name for name, weight in self.policy.named_parameters() if weight.requires_grad}
            for name in self._trained:
                self.copy.get_parameter(name).data = self.copy.get_parameter(name).data.clone()

    @torch.no_grad()
    def __call__(self) -> Any:
        """Every process must call this together."""
        if self.copy is None:
            return self.policy
        for wrapped_name, weight in self.policy.named_parameters():
            name = wrapped_name.replace("_checkpoint_wrapped_module.", "")
            if name in self._trained:
                with _gathered(weight):
                    whole = weight.full_tensor() if isinstance(weight, DTensor) else weight
                    self.copy.get_parameter(name).copy_(whole)
        return self.copy


@contextmanager
def loading_whole() -> Iterator[None]:
    """Under ZeRO-3, `from_pretrained` shards whatever it loads, and would wait for the other processes."""
    config = deepspeed_config() if is_deepspeed_zero3_enabled() else None
    if config is not None:
        unset_hf_deepspeed_config()
    try:
        yield
    finally:
        if config is not None:
            _restored_configs[:] = [HfDeepSpeedConfig(config)]


def _gathered(weight: Tensor) -> Any:
    if not hasattr(weight, "ds_id"):
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters([weight])
