"""Reading any family in two halves, and refusing what can't be read so."""

import pytest
import torch
from accelerate import cpu_offload
from families import FAMILIES, build, text_settings
from transformers import AutoConfig, AutoModelForCausalLM

from trl_watermark import WatermarkError
from trl_watermark.models import last_hidden_states, logits_of, pad, require_supported_head

TEXTS = [list(range(5, 45)), [9, 8, 7]]


def other(model_type, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(**text_settings("Llama", 64, 1) | {"model_type": model_type} | settings)
    return AutoModelForCausalLM.from_config(config).eval()


@torch.no_grad()
def assert_same_logits(model, side):
    require_supported_head(model)
    ids, mask = pad(TEXTS, model.device, side)
    ours = logits_of(model, last_hidden_states(model, ids, mask))
    for text, row, keep in zip(TEXTS, ours, mask, strict=True):
        torch.testing.assert_close(row[keep], model(input_ids=torch.tensor([text])).logits[0], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_its_own_logits_in_a_padded_batch(family):
    assert_same_logits(build(family), "left")


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma2", {"final_logit_softcapping": 0.2}),  # A cap that bends every logit.
        ("hyperclovax", {"logits_scaling": 8.0}),  # It multiplies by the setting that Granite divides by.
        ("minicpm3", {"dim_model_base": 16}),  # It scales before the output layer.
        ("opt", {"word_embed_proj_dim": 32, "ffn_dim": 64, "pad_token_id": 1}),
    ],
)
def test_scales_and_caps_are_measured_and_not_read_from_names(model_type, settings):
    assert_same_logits(other(model_type, **settings), "right")


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("bert", {"is_decoder": True}, "does more to its last hidden state"),
        ("xlm", {"causal": False, "pad_token_id": 1, "init_std": 0.5}, "later tokens"),
    ],
)
def test_a_model_that_cannot_be_followed_is_refused_with_the_reason(model_type, settings, reason):
    model = other(model_type, **settings)
    with pytest.raises(WatermarkError, match=f"{type(model).__name__}.*{reason}"):
        require_supported_head(model)


def test_offloaded_weights_are_refused_by_name():
    with pytest.raises(WatermarkError, match=r"model\.embed_tokens\.weight was offloaded"):
        require_supported_head(cpu_offload(build("Llama"), torch.device("cpu")))
