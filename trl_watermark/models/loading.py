"""Loading a language model and its tokenizer, and knowing them again."""

import copy
import hashlib
import json
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from huggingface_hub import snapshot_download, try_to_load_from_cache
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
    TokenizersBackend,
)

from trl_watermark.errors import WatermarkError, loading

type Loaded = tuple[PreTrainedModel, PreTrainedTokenizerBase]

# A multimodal model can't read images or sound without these.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
# By Hub id, revision and class. It spares `published_fingerprint` a second copy of what was loaded here.
_PUBLISHED: dict[tuple[str, str | None, type], str] = {}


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


def companion_files(name: str, patterns: Sequence[str]) -> Path:
    """A folder with those of a model's files that match, which loading it may not have downloaded."""
    if name and Path(name).is_dir():
        return Path(name)
    with loading(name):
        return Path(snapshot_download(name, revision=cached_revision(name), allow_patterns=list(patterns)))


def copy_processor_files(model: PreTrainedModel, folder: str | Path) -> None:
    """Complete a saved multimodal model from where it was loaded, if that can still be read."""
    with suppress(WatermarkError):
        if is_multimodal(model.config):
            source = companion_files(model.name_or_path, PROCESSOR_FILES)
            for name in PROCESSOR_FILES:
                if (source / name).exists() and not Path(folder, name).exists():
                    shutil.copyfile(source / name, Path(folder, name))


def load_config(name: str | Path, revision: str | None = None) -> PreTrainedConfig:
    with loading(name):
        return AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)


def load_tokenizer(name: str | Path, revision: str | None = None) -> PreTrainedTokenizerBase:
    """`tokenizer.json` where there is one, so that installing Mistral's own library changes no token."""
    load = partial(AutoTokenizer.from_pretrained, name, revision=revision, trust_remote_code=False)
    with loading(name):
        tokenizer = load(mistral_format=False)
        # Read alone, a `tekken.json` gives no special tokens.
        return standard_tokenizer(load()) if tokenizer.eos_token is None else tokenizer


def standard_tokenizer(tokenizer: Any) -> PreTrainedTokenizerBase:
    """What reads text for a trainer's `processing_class`, with offsets and a chat template, which Mistral's lacks."""
    tokenizer = tokenizer.tokenizer if isinstance(tokenizer, ProcessorMixin) else tokenizer
    if type(tokenizer).__name__ != "MistralCommonBackend":  # Importing the class takes a second.
        return tokenizer
    with loading(tokenizer.name_or_path), TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder, save_format="hf")
        converted = TokenizersBackend.from_pretrained(folder)
    converted.add_bos_token = True  # As the original does, and the conversion forgets.
    return converted


def load_causal_lm(
    name: str | Path,
    dtype: torch.dtype | None = None,
    revision: str | None = None,
    device: str | None = None,
    safetensors_only: bool = False,
    in_4_bits: bool = False,
    text_only: bool = False,
) -> Loaded:
    """Load a model and its tokenizer. `device="auto"` spreads it over the GPUs.

    By default bf16 is used only for weights stored that way: GPT-2's logits, for one, lose their differences in it.
    A multimodal model is loaded whole, so that saving it loses nothing, unless it is asked for `text_only`.
    """
    config = load_config(name, revision)
    if dtype is None:
        dtype = torch.bfloat16 if config.dtype == torch.bfloat16 and has_fast_bf16() else torch.float32
    options: dict[str, Any] = {"dtype": dtype, "use_safetensors": safetensors_only or None}
    if in_4_bits:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    with loading(name):
        model, report = _auto_class(name, config, text_only).from_pretrained(
            name,
            revision=revision,
            trust_remote_code=False,
            device_map="auto" if device == "auto" else None,
            output_loading_info=True,
            **options,
        )
    if missing := sorted(report["missing_keys"]):
        raise WatermarkError(f"{name} is not a whole language model: {missing[0]} is not among its weights.")
    if device == "auto":
        require_resident(model)
    else:
        model.to(device or default_device())
    commit = revision or cached_revision(str(name))
    if commit and dtype != torch.float16 and not is_quantized(model) and _has_safetensors(str(name), commit):
        _PUBLISHED[str(name), commit, type(model)] = fingerprint(model)
    return model, load_tokenizer(name, revision)


def _auto_class(name: str | Path, config: PreTrainedConfig, text_only: bool) -> Any:
    is_causal, sees_images = (
        type(config) in mapping and not config.is_encoder_decoder
        for mapping in (MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    )
    if not is_causal and not sees_images:
        raise WatermarkError(f"{name} is a {config.model_type} model, and only a decoder that writes text can be used.")
    return AutoModelForImageTextToText if sees_images and not (text_only and is_causal) else AutoModelForCausalLM


def require_resident(model: nn.Module) -> None:
    """Refuse a model that `device_map` has partly left on disk or in the CPU's memory, where nothing can change it."""
    for name, weight in model.named_parameters():
        if weight.is_meta:
            raise WatermarkError(
                f"{type(model).__name__} doesn't fit its devices, so {name} was offloaded. "
                "Use more GPUs, bf16, or the CPU alone."
            )


def cached_revision(name: str) -> str | None:
    """The commit that a model loaded by this Hub id came from. None for a local folder."""
    try:
        path = None if Path(name).exists() else try_to_load_from_cache(name, "config.json")
    except ValueError:  # Not a Hub id.
        return None
    return Path(path).parent.name if isinstance(path, str) else None


def _has_safetensors(name: str, revision: str) -> bool:
    files = ("model.safetensors", "model.safetensors.index.json")
    return any(isinstance(try_to_load_from_cache(name, file, revision=revision), str) for file in files)


def is_quantized(model: Any) -> bool:
    return getattr(model, "hf_quantizer", None) is not None


def is_multimodal(config: PreTrainedConfig) -> bool:
    return config.get_text_config() is not config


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


def vocabulary_fingerprint(tokenizer: PreTrainedTokenizerBase) -> str:
    return hashlib.sha256(json.dumps(standard_tokenizer(tokenizer).get_vocab(), sort_keys=True).encode()).hexdigest()


def published_fingerprint(model: PreTrainedModel, revision: str) -> str | None:
    """That of the Hub's weights, if `model` still has them. fp16 rounds them, so its own may be another."""

    def load(dtype: torch.dtype | None) -> str:
        options = {"safetensors_only": True, "text_only": not is_multimodal(model.config)}
        return fingerprint(load_causal_lm(model.name_or_path, dtype, revision, "cpu", **options)[0])

    ours = fingerprint(model)
    if _PUBLISHED.get((model.name_or_path, revision, type(model))) == ours:
        return ours
    if load(model.dtype) != ours:
        return None
    return load(torch.bfloat16) if model.dtype == torch.float16 else ours


def load_matching(
    name: str | Path, wanted: str, dtype: torch.dtype | None, revision: str | None, device: str | None
) -> Loaded | None:
    """The model with this fingerprint, which may have been taken of its text side alone, or after rounding to fp16."""
    for text_only in (False, True) if is_multimodal(load_config(name, revision)) else (False,):
        load = partial(load_causal_lm, name, revision=revision, safetensors_only=True, text_only=text_only)
        model, tokenizer = load(dtype, device=device)
        other_rounding = torch.bfloat16 if model.dtype == torch.float16 else torch.float16
        if fingerprint(model) == wanted or fingerprint(load(other_rounding, device="cpu")[0]) == wanted:
            return model, tokenizer
        del model
    return None
