"""Small models of the families that people publish, built from their configs with random weights."""

import re
from collections import Counter

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
    Qwen3_5Tokenizer,
)

from trl_watermark.data.corpus import corpus_passages

VOCABULARY = 512
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
SLIDING = {"sliding_window": 32}

# Each name gives a model type, and what sets it apart as published: caps, scales, tied or biased output layers.
TEXT_FAMILIES = {
    "Llama": ("llama", {}),
    "Qwen 3": ("qwen3", {"tie_word_embeddings": True}),
    "Qwen 3.5": (
        "qwen3_5_text",
        {
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        },
    ),
    "Mistral": ("mistral", SLIDING),
    "Gemma 2": ("gemma2", SLIDING | {"query_pre_attn_scalar": 32}),
    "Gemma 3": ("gemma3_text", SLIDING | {"query_pre_attn_scalar": 32}),
    "Gemma 4": (
        "gemma4_text",
        SLIDING
        | {
            "final_logit_softcapping": 30.0,
            "global_head_dim": 32,
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": VOCABULARY,
        },
    ),
    "Phi 2": ("phi", {}),
    "Phi 4": ("phi3", {}),
    "OLMo 3": ("olmo3", SLIDING),
    "GPT-OSS": ("gpt_oss", SLIDING | EXPERTS),
    "Mixtral": ("mixtral", EXPERTS),
    "Falcon-H1": (
        "falcon_h1",
        {
            "mamba_d_ssm": 64,
            "mamba_n_heads": 4,
            "mamba_d_head": 16,
            "mamba_d_state": 8,
            "mamba_chunk_size": 16,
            "lm_head_multiplier": 0.04,
            "embedding_multiplier": 5.6,
        },
    ),
    "Granite": ("granite", {"logits_scaling": 8.0, "residual_multiplier": 0.22, "attention_multiplier": 0.18}),
    "Cohere": ("cohere", {"logit_scale": 0.0625}),
}
# The model type, the family of its text side, and its image encoder.
MULTIMODAL_FAMILIES = {
    "Qwen 3.5 with vision": ("qwen3_5", "Qwen 3.5", {"depth": 1, "num_heads": 2, "out_hidden_size": 64}),
    "Gemma 3 with vision": ("gemma3", "Gemma 3", {"num_hidden_layers": 1, "image_size": 32, "patch_size": 2}),
    "Mistral 3 with vision": ("mistral3", "Mistral", {"model_type": "pixtral", "num_hidden_layers": 1, "head_dim": 8}),
}
FAMILIES = [*TEXT_FAMILIES, *MULTIMODAL_FAMILIES]


def text_settings(family, width, depth):
    model_type, settings = TEXT_FAMILIES[family]
    return settings | {
        "model_type": model_type,
        "vocab_size": VOCABULARY,
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": depth,
        "num_attention_heads": width // 32,
        "num_key_value_heads": width // 32,
        "head_dim": 32,
        "max_position_embeddings": 256,
        "bos_token_id": None,
        "eos_token_id": 0,
        "pad_token_id": None,
    }


def common_words():
    counts = Counter(re.findall(r"[A-Za-z]+", " ".join(corpus_passages("train", 1000, 64))))
    return [word for word, _ in counts.most_common(600) if word != "unknown"][:510]


def word_tokenizer(words):
    vocabulary = {word: index for index, word in enumerate(["<end>", "unknown", *words])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="unknown"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<end>")


def tokenizer_for(family, tokenizer):
    """transformers reads any tokenizer beside a multimodal Qwen 3.5 as Qwen's own, so that one gets the same words."""
    if family != "Qwen 3.5 with vision":
        return tokenizer
    end, *words = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    # Its second token is a space, so that no word of a person's text is dropped whole.
    own = Qwen3_5Tokenizer({end: 0, "Ġ": 1}, [], unk_token=end, eos_token=end, pad_token=end)
    own.add_tokens([f" {word}" for word in words[1:]])
    return own


def build(family, width=64, depth=4, seed=0):
    """A model of `family` whose logits spread as widely as any other's, so that their marks can be compared."""
    torch.manual_seed(seed)
    if family in TEXT_FAMILIES:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**text_settings(family, width, depth)))
    else:
        model_type, text, vision = MULTIMODAL_FAMILIES[family]
        config = AutoConfig.for_model(
            model_type, text_config=text_settings(text, width, depth), vision_config=VISION | vision, eos_token_id=0
        )
        model = AutoModelForImageTextToText.from_config(config)
    _randomise(model.eval().requires_grad_(False), width)
    return model.requires_grad_(True)


def _randomise(model, width):
    """Blocks are made strong enough to matter. At their usual start, a tied model only repeats its last token."""
    output, inputs = model.get_output_embeddings(), model.get_input_embeddings()
    for name, weight in model.named_parameters():
        if weight.ndim >= 2 and "bias" not in name and "conv" not in name:
            weight.normal_(std=(3 * width) ** -0.5 if "down_proj" in name else width**-0.5)
    if output.bias is not None:
        output.bias.normal_(std=0.3)
    ids = torch.randint(VOCABULARY, (4, 32))
    inputs.weight /= inputs(ids).std()
    is_tied = output.weight is inputs.weight
    if is_tied:  # Trained models turn the last state away from the token that was read. Random signs do that too.
        _scale_final_gain(model, torch.randn(width).sign())
    for _ in range(3):
        factor = 1 / model(input_ids=ids).logits.std()
        _scale_final_gain(model, factor) if is_tied else output.weight.mul_(factor)


def _scale_final_gain(model, factor):
    """Some families store the gain less one, so it is read from the norm's output."""
    norm = model.get_decoder().norm
    signs = torch.tensor([1.0, -1.0]).repeat(len(norm.weight) // 2)
    norm.weight += (factor - 1) * norm(signs) * signs
