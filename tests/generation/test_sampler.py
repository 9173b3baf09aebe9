import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from trl_watermark.generation.decoders import StaticDecoder
from trl_watermark.generation.sampler import Samples, draw, sample
from trl_watermark.models import load_causal_lm


def test_draws_follow_the_distribution():
    torch.manual_seed(0)
    probabilities = torch.tensor([0.0, 0.5, 0.0, 0.3, 0.2, 0.0])
    counts = draw(probabilities.log().expand(20_000, -1))[:, 0].bincount(minlength=6)
    assert counts[[0, 2, 5]].sum() == 0
    assert chisquare(counts[[1, 3, 4]], [10_000, 6000, 4000]).pvalue > 0.01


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


def test_compiled_static_steps_match_eager_ones_and_compile_once(base_model):
    model, graphs = load_causal_lm(base_model)[0], []
    decoder = StaticDecoder(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for prompts in ([[5], [6, 7, 8], [9, 10]], [[11, 12, 13, 14, 15]], [[16, 17], [18]]):
        samples = sample(decoder, prompts, 40, range(20))
        eager = Samples.replay(model, prompts, samples.responses())
        assert torch.allclose(samples.logprobs[samples.response_mask], eager.logprobs[eager.response_mask], atol=1e-4)
    assert len(graphs) == 1


def test_a_long_response_outgrows_the_caches_room(base_model):
    model = load_causal_lm(base_model)[0]
    samples = sample(model, [[5, 6], [7]] * 8, 100, range(6))
    mask = samples.response_mask
    assert samples.stopped.any() and mask[:, -1].any()
    assert torch.allclose(samples.read_by(model)[mask], samples.hidden[mask], atol=1e-4)
