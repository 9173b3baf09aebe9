from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from transformers import AttentionInterface, AttentionMaskInterface, TopPLogitsWarper
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import flash_attention_mask

from trl_watermark.errors import WatermarkError
from trl_watermark.generation.decoders import MOST_DRIFT, Decoder, StaticDecoder, trial_drift
from trl_watermark.generation.drawing import draw, nucleus
from trl_watermark.generation.sampler import Samples, sample
from trl_watermark.models import load_causal_lm


def test_draws_follow_the_distribution():
    torch.manual_seed(0)
    probabilities = torch.tensor([0.0, 0.5, 0.0, 0.3, 0.2, 0.0])
    counts = draw(probabilities.log().expand(20_000, -1))[:, 0].bincount(minlength=6)
    assert counts[[0, 2, 5]].sum() == 0
    assert chisquare(counts[[1, 3, 4]], [10_000, 6000, 4000]).pvalue > 0.01


@pytest.mark.parametrize("top_p", [1e-6, 0.3, 0.9, 0.999])
def test_the_nucleus_is_that_of_transformers_for_flat_and_sharp_rows(top_p):
    torch.manual_seed(0)
    logits = torch.randn(12, 3000, dtype=torch.double) * torch.logspace(-1, 1, 12)[:, None]
    expected = TopPLogitsWarper(top_p)(None, logits).log_softmax(-1)
    assert torch.allclose(nucleus(logits.log_softmax(-1), top_p), expected)


@torch.no_grad()
def test_samples_fit_temperature_then_top_p_and_no_near_miss(base_model):
    torch.manual_seed(0)
    model, count = load_causal_lm(base_model)[0], 20_000
    logits = model(torch.tensor([[5]])).logits[:, -1]
    counts = sample(model, [[5]] * count, 1, [], temperature=0.7, top_p=0.8).response_ids[:, 0].bincount(minlength=512)

    def fits(logits):
        expected = logits[0].double().softmax(-1) * count
        kept = expected > 0
        return not counts[~kept].any() and chisquare(counts[kept], expected[kept]).pvalue > 0.001

    right = TopPLogitsWarper(0.8)(None, logits / 0.7)
    one_token_short = right.masked_fill(right == right[right.isfinite()].min(), -torch.inf)
    assert fits(right)
    assert not fits(one_token_short)
    assert not fits(right * 0.7 / 0.8)
    assert not fits(TopPLogitsWarper(0.82)(None, logits / 0.7))
    assert not fits(TopPLogitsWarper(0.8)(None, logits) / 0.7)


def test_temperature_0_writes_what_greedy_generate_does(base_model):
    model, prompts = load_causal_lm(base_model)[0], [[5, 6, 7], [8]]
    expected = [model.generate(torch.tensor([p]), max_new_tokens=12)[0, len(p) :].tolist() for p in prompts]
    assert sample(model, prompts, 12, [0], temperature=0).responses() == expected


@pytest.mark.parametrize("setting", [{"top_p": 0}, {"top_p": 90}, {"temperature": -1}, {"temperature": torch.nan}])
def test_impossible_settings_are_refused(base_model, setting):
    with pytest.raises(WatermarkError, match="top_p"):
        sample(load_causal_lm(base_model)[0], [[5]], 1, [], **setting)


@given(prompts=st.lists(st.lists(st.integers(0, 511), min_size=1, max_size=6), min_size=1, max_size=4))
def test_logprobs_are_the_plain_models_whatever_the_padding(base_model, prompts):
    torch.manual_seed(0)
    model, _ = load_causal_lm(base_model)
    model.generation_config.repetition_penalty = 5.0
    stops = list(range(100))
    samples = sample(model, prompts, 6, stops, temperature=0.7)
    mask = samples.response_mask
    assert torch.allclose(samples.read_by(model)[mask], samples.hidden[mask], atol=1e-4)
    for row, prompt in enumerate(prompts):
        response = samples.response_ids[row, mask[row]].tolist()
        assert not set(response[:-1]) & set(stops)
        assert samples.stopped[row] == (response[-1] in stops)
        logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
        expected = (logits / 0.7).log_softmax(-1)[range(len(response)), response]
        assert torch.allclose(samples.logprobs[row, mask[row]], expected, atol=1e-4)


def test_static_steps_match_the_model_at_any_length_and_finished_rows_leave(base_model):
    torch.manual_seed(0)
    model, sizes = load_causal_lm(base_model)[0], []
    decoder = StaticDecoder(model)
    for prompts in ([[11] * 40], [[5], [6, 7, 8], [9, 10]] * 4):
        with model.model.norm.register_forward_hook(lambda _, __, output: sizes.append(len(output))):
            samples = sample(decoder, prompts, 40, range(20))
        eager = Samples.replay(model, prompts, samples.responses())
        assert torch.allclose(samples.logprobs[samples.response_mask], eager.logprobs[eager.response_mask], atol=1e-4)
    assert max(sizes) == 12 and sizes[-1] <= 6


def test_static_steps_are_right_under_attention_that_sees_only_padding(base_model, monkeypatch):
    def like_flash(module, query, key, value, padding, **options):
        """Flash attention's rule: the last query stands at the last key."""
        mask = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril(key.shape[2] - query.shape[2])
        mask = mask & (True if padding is None else padding[:, None, None])
        return sdpa_attention_forward(module, query, key, value, mask, **options)

    AttentionInterface.register("padding_only", like_flash)
    AttentionMaskInterface.register("padding_only", flash_attention_mask)
    model = load_causal_lm(base_model)[0]
    model.set_attn_implementation("padding_only")
    assert trial_drift(Decoder(model)) < 1e-6
    assert trial_drift(StaticDecoder(model)) < 1e-6
    assert model.config._attn_implementation == "padding_only"
    monkeypatch.setattr("trl_watermark.generation.decoders._attention_with_full_masks", nullcontext)
    assert trial_drift(StaticDecoder(model)) > MOST_DRIFT


def test_a_shared_opening_is_read_once_and_padding_hardly_at_all(base_model, monkeypatch):
    monkeypatch.setattr("trl_watermark.generation.prompt_reading.rows_per_pass", lambda *_: 2)
    model, read = load_causal_lm(base_model)[0], []
    prompts = [[*range(20), *[30 + row] * extra] for row, extra in enumerate([3, 40, 1, 3, 38, 0])]
    with model.model.embed_tokens.register_forward_hook(lambda _, inputs, __: read.append(inputs[0].numel())):
        samples = sample(model, prompts, 2, [])
    assert read[-5:] == [19, 2 * 41, 2 * 4, 2 * 2, 6]
    assert torch.allclose(samples.hidden, samples.read_by(model), atol=1e-4)


def test_a_long_response_outgrows_the_caches_room(base_model):
    model = load_causal_lm(base_model)[0]
    samples = sample(model, [[5, 6], [7]] * 8, 100, range(6))
    mask = samples.response_mask
    assert samples.stopped.any() and mask[:, -1].any()
    assert torch.allclose(samples.read_by(model)[mask], samples.hidden[mask], atol=1e-4)
