"""Whatever a family keeps in its cache, what is written must be drawn from the model's own distribution."""

import pytest
import torch
from families import FAMILIES, build

from trl_watermark.generation.sampler import sample_in_batches
from trl_watermark.models import batches

PROMPTS = [list(range(5, 35)), [9, 8, 7], *([first] for first in range(40, 46))]


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_each_family_is_sampled_from_its_own_distribution(family, tokenizer):
    model = build(family)
    model.generation_config.eos_token_id = list(range(128))  # So that rows end one by one, and leave the batch.
    (samples,) = sample_in_batches(model, tokenizer, PROMPTS, 200)
    assert len(set(map(len, samples.responses()))) > 2
    for prompt, response, ours in zip(PROMPTS, samples.responses(), samples.logprobs, strict=True):
        theirs = model(input_ids=torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        torch.testing.assert_close(ours[: len(response)], theirs[range(len(response)), response], atol=1e-3, rtol=0)


def test_batches_are_of_like_size_and_as_large_as_their_cache_allows(tokenizer, monkeypatch):
    model = build("Llama")
    with torch.no_grad():
        cache = model(input_ids=torch.tensor([[5, 6, 7]]), use_cache=True).cache
    bytes_a_text = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    monkeypatch.setattr(batches, "CACHE_BYTES", 40 * bytes_a_text)
    sizes = [list(map(len, sample_in_batches(model, tokenizer, [[5]] * count, 2))) for count in (0, 40, 42)]
    assert sizes == [[], [40], [21, 21]]
