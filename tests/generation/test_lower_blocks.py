from dataclasses import replace

import pytest
import torch
from families import FAMILIES, build, text_settings
from transformers import AutoConfig, AutoModelForCausalLM

from trl_watermark.generation.decoders import Decoder
from trl_watermark.generation.lower_blocks import LowerBlocks
from trl_watermark.generation.sampler import sample
from trl_watermark.models import frozen_copy, load_causal_lm


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_writes_as_it_reads_and_skipping_changes_nothing(family):
    torch.manual_seed(0)
    policy = build(family).requires_grad_(False).eval()
    reference = frozen_copy(policy, share_weights=True)
    blocks = LowerBlocks.shared_by(policy, reference)
    samples = sample(Decoder(policy, blocks), [[5, 6, 7], [8]] * 3, 8, range(0, 512, 6))
    mask = samples.response_mask
    whole = replace(samples, lower=None).read_by(reference)[mask]
    assert torch.allclose(samples.hidden[mask], whole, atol=1e-4)
    assert torch.allclose(samples.read_by(reference)[mask], whole, atol=1e-4)

    samples = sample(policy, [[3, 4, 5, 6, 7], [3, 4, 8], [3, 4, 9, 9]], 3, [])
    assert torch.allclose(samples.hidden, samples.read_by(policy), atol=1e-4)


def test_only_blocks_that_are_frozen_and_alike_are_shared(base_model):
    policy, reference = (load_causal_lm(base_model)[0].requires_grad_(False) for _ in range(2))
    assert LowerBlocks.shared_by(policy, reference).count == 2
    policy.model.layers[1].mlp.down_proj.weight.mul_(1.01)
    assert LowerBlocks.shared_by(policy, reference).count == 1
    for trained in (policy.model.layers[0], policy.model.embed_tokens):
        trained.requires_grad_()
        assert LowerBlocks.shared_by(policy, reference) is None
        trained.requires_grad_(False)


def test_blocks_whose_keys_and_values_an_upper_block_reads_are_run():
    settings = text_settings("Gemma 4", 64, 4) | {"layer_types": ["sliding_attention", "full_attention"] * 2}
    for shared, count in ((0, 2), (2, None)):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings, num_kv_shared_layers=shared)).eval()
        lower = LowerBlocks.below(model, "model.layers.2.mlp.down_proj")
        assert (lower and lower.count) == count
