"""Loading causal language models, and reading them without paying for logits that nobody needs."""

import copy
import hashlib
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download, try_to_load_from_cache
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from trl_watermark.errors import WatermarkError, loading

CPU_TOKENS_PER_THREAD = 448


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def has_fast_bf16() -> bool:
    """Without hardware for it, bf16 is slower than fp32."""
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


def local_copy(source: str | Path, patterns: list[str] | None = None) -> Path:
    """`source` if it exists here, or else a download of the Hub repository of that name."""
    path = Path(source)
    if path.exists():
        return path
    if isinstance(source, Path) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        raise WatermarkError(f"{source} doesn't exist.")
    with loading(source):
        return Path(snapshot_download(source, allow_patterns=patterns))


def load_config(name: str | Path, revision: str | None = None) -> PreTrainedConfig:
    with loading(name):
        return AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)


def load_causal_lm(
    name: str | Path,
    dtype: torch.dtype | None = None,
    revision: str | None = None,
    device: str | None = None,
    safetensors_only: bool = False,
    in_4_bits: bool = False,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Load a model and its tokenizer.

    By default bf16 is used only for weights stored that way: GPT-2's logits, for one, lose their differences in it.
    """
    source: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    with loading(name):
        if dtype is None:
            stored_as_bf16 = load_config(name, revision).dtype == torch.bfloat16
            dtype = torch.bfloat16 if stored_as_bf16 and has_fast_bf16() else torch.float32
        options: dict[str, Any] = {"dtype": dtype, "use_safetensors": safetensors_only or None}
        if in_4_bits:
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
            )
        model = AutoModelForCausalLM.from_pretrained(name, **options, **source)
        return model.to(device or default_device()), AutoTokenizer.from_pretrained(name, **source)


def cached_revision(name: str) -> str | None:
    """The commit that a model loaded by this Hub id came from. None for a local folder."""
    try:
        path = None if Path(name).exists() else try_to_load_from_cache(name, "config.json")
    except ValueError:  # Not a Hub id.
        return None
    return Path(path).parent.name if isinstance(path, str) else None


def is_quantized(model: Any) -> bool:
    return getattr(model, "hf_quantizer", None) is not None


def frozen_copy(model: nn.Module, share_weights: bool) -> Any:
    """A frozen twin of `model`. Shared weights cost no memory, and suit a model whose own stay unchanged."""
    shared = {
        # A quantised weight is of a subclass, whose scales a new `Parameter` would lose.
        id(weight): nn.Parameter(weight.data, False) if type(weight) is nn.Parameter else weight
        for weight in (model.parameters() if share_weights else ())
    }
    twin = copy.deepcopy(model, shared)
    for module in twin.modules():
        if hasattr(module, "get_output_embeddings"):
            vars(module).pop("forward", None)  # TRL and accelerate put closures here, which call the original model.
    return twin.requires_grad_(False).eval()


def fingerprint(model: nn.Module) -> str:
    """Identify weights from a sample of every tensor, alike whether they were loaded in fp32 or bf16."""
    digests = []
    for weight in model.parameters():
        sample = weight.detach().flatten()[:: weight.numel() // 4096 | 1].to("cpu", torch.bfloat16)
        digests.append(hashlib.sha256(sample.contiguous().view(torch.int16).numpy().tobytes()).digest())
    # Sorted, because transformers may rename or reorder tensors between its releases.
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def context_length(model: PreTrainedModel | PreTrainedConfig) -> int:
    return getattr(getattr(model, "config", model).get_text_config(), "max_position_embeddings", None) or 2**31


def stop_token_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    configured = model.generation_config.eos_token_id
    candidates = [tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
    return sorted({token for token in candidates if token is not None})


def solve_strength(cost: Callable[[float], float], target: float, start: float, tolerance: float = 0.1) -> float:
    """The strength at which `cost`, a KL that is close to quadratic in it, meets `target`."""
    strength = start
    for _ in range(6):
        correction = math.sqrt(target / max(cost(strength), 1e-9))
        strength *= min(correction, 2.0)
        if abs(correction - 1) < tolerance:
            break
    return strength


def pad(sequences: Sequence[Sequence[int]], device: torch.device, side: str = "right") -> tuple[Tensor, Tensor]:
    """Token ids and their mask, both (batch, length). The mask comes from lengths, so padding may be any token."""
    rows = [torch.tensor(sequence, dtype=torch.long) for sequence in sequences]
    ids = pad_sequence(rows, batch_first=True, padding_side=side)
    mask = pad_sequence([torch.ones_like(row, dtype=torch.bool) for row in rows], batch_first=True, padding_side=side)
    return ids.to(device), mask.to(device)


def positions(mask: Tensor) -> Tensor:
    return (mask.long().cumsum(-1) - 1).clamp(min=0)


def rows_per_pass(length: int, device: torch.device, at_most: int) -> int:
    """How many texts of `length` tokens to read at once. A CPU is fastest on as few as stay in its cache."""
    if device.type == "cpu":
        at_most = min(at_most, CPU_TOKENS_PER_THREAD * torch.get_num_threads() // length)
    return max(1, at_most)


def last_hidden_states(model: PreTrainedModel, ids: Tensor, mask: Tensor) -> Tensor:
    """What the output layer reads, (batch, length, hidden)."""
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions(mask), "use_cache": False}
    return model.base_model(**inputs).last_hidden_state


def logits_of(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    """The model's fp32 logits for `hidden`, with the scale or cap that its architecture applies."""
    config = model.config.get_text_config()
    head = model.get_output_embeddings()
    with torch.autocast(hidden.device.type, enabled=False):  # Never narrower than the weights: see `load_causal_lm`.
        # `forward`, not a call: FSDP and ZeRO hook each call, and training runs many chunks inside one.
        logits = head.forward(hidden.to(head.weight.dtype)).float()
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    if scale != 1:
        logits = logits * scale
    cap = getattr(config, "final_logit_softcapping", None)
    return cap * torch.tanh(logits / cap) if cap else logits


def logprobs_of(model: PreTrainedModel, hidden: Tensor, temperature: float = 1.0) -> Tensor:
    logits = logits_of(model, hidden)
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


@torch.no_grad()
def token_logprobs(model: PreTrainedModel, hidden: Tensor, tokens: Tensor, temperature: float = 1.0) -> Tensor:
    """The log-probability of each of `tokens`, (positions,), given the states that predict them."""
    chunks = vocabulary_chunks(len(hidden), hidden.device)
    return torch.cat([logprobs_of(model, hidden[r], temperature).gather(1, tokens[r, None])[:, 0] for r in chunks])


def kl_divergence(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """KL(first ‖ second) in nats over the whole vocabulary: (..., vocabulary) to (...)."""
    return (logprobs.exp() * (logprobs - other_logprobs)).sum(-1)


def vocabulary_chunks(count: int, device: torch.device) -> list[slice]:
    """Split `count` positions so that their logits stay in a CPU's cache, or fill a GPU."""
    size = 64 if device.type == "cpu" else 1024
    return [slice(start, start + size) for start in range(0, count, size)]


@torch.no_grad()
def mean_kl(model: PreTrainedModel, hidden: Tensor, reference: PreTrainedModel, reference_hidden: Tensor) -> float:
    """KL(model ‖ reference) in nats a position, from both models' (positions, hidden) states."""
    total = sum(
        kl_divergence(logprobs_of(model, hidden[rows]), logprobs_of(reference, reference_hidden[rows])).sum().item()
        for rows in vocabulary_chunks(len(hidden), hidden.device)
    )
    return total / len(hidden)


@torch.no_grad()
def require_supported_head(model: PreTrainedModel) -> None:
    """Refuse an architecture whose logits `logits_of` would get wrong."""
    ids = torch.arange(4, device=model.device)[None]
    ours = logits_of(model, last_hidden_states(model, ids, torch.ones_like(ids)))
    theirs = model(input_ids=ids, use_cache=False).logits.float()
    if ours.shape != theirs.shape or (ours - theirs).abs().max() > 0.02 * theirs.abs().max():
        raise WatermarkError(f"{type(model).__name__} computes its logits in a way that trl-watermark can't follow.")
