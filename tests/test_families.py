"""A few of the trials of `benchmarks/families.py`, on the families that are least like Llama."""

import pytest
from family_trials import trial

SMALL = {"num_texts": 16, "depth": 2}
# A text's score has a spread of about 1 around 7, so a ratio of two means of 16 has a standard error of 6%.
# This lies 3 of those under the 85% that the benchmark's larger samples are held to.
LEAST_SHARE = 0.67


@pytest.fixture(scope="module")
def llama(tmp_path_factory, tokenizer):
    return trial(tmp_path_factory.mktemp("llama"), "Llama", "mark", tokenizer, **SMALL)


@pytest.mark.parametrize(("family", "route"), [("Falcon-H1", "mark"), ("Gemma 3 with vision", "trainer")])
def test_a_family_is_marked_released_and_reloaded_about_as_well_as_llama(llama, tmp_path, tokenizer, family, route):
    outcome = trial(tmp_path, family, route, tokenizer, **SMALL)
    assert outcome.score_for_cost > LEAST_SHARE * llama.score_for_cost > 0
