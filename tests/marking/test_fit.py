import copy
import random

import pytest
import torch
from families import build
from tiny import TEST_KEY

from trl_watermark.data.prompts import Prompt
from trl_watermark.detectors.keyed.detector import KeyedDetector
from trl_watermark.evaluation.negatives import TrainingNegatives
from trl_watermark.generation.sampler import sample, sample_texts
from trl_watermark.marking.anatomy import Anatomy
from trl_watermark.marking.examples import fitting_texts
from trl_watermark.marking.fit import fit_mark
from trl_watermark.marking.strength import Strength, marked_logprobs
from trl_watermark.marking.weights import MarkWeights
from trl_watermark.models import kl_divergence, last_hidden_states, load_causal_lm, logits_of, logprobs_of, mean_kl

STRENGTH = Strength(0.6, 1.2)
PROMPTS = [[2 + index, 7] for index in range(64)]


@pytest.fixture(scope="module")
def start(base_model):
    torch.manual_seed(0), random.seed(0)
    model, tokenizer = load_causal_lm(base_model)
    detector = KeyedDetector(model.requires_grad_(False), tokenizer, TEST_KEY, num_fit_texts=48)
    detector.prepare(TrainingNegatives(model, tokenizer, [Prompt(ids, "") for ids in PROMPTS], [], []))
    return model, detector


@pytest.fixture(scope="module")
def fitted(start):
    model, detector = start
    before, steps = copy.deepcopy(model.state_dict()), []
    fitted = fit_mark(
        model, detector, fitting_texts(model, detector, PROMPTS), STRENGTH, lambda *step: steps.append(step)
    )
    assert all(torch.equal(weight, before[name]) for name, weight in model.state_dict().items())
    assert steps == [(done, len(steps)) for done in range(1, len(steps) + 1)]
    return fitted


def written(model, weights):
    model = copy.deepcopy(model)
    weights.write_into(model)
    return model


def mean_score(model, detector):
    torch.manual_seed(1)
    results = detector.detect(sample_texts(model, detector.tokenizer, PROMPTS[:32], 100))
    return sum(result.score for result in results) / len(results)


def test_written_weights_compute_what_applied_ones_do(start, fitted):
    model, ids = start[0], torch.arange(2, 40)[None]
    weights = MarkWeights.from_state_dict(fitted.weights.state_dict())
    with weights.applied_to(model):
        applied = model(ids).logits
    assert torch.allclose(written(model, weights)(ids).logits, applied, atol=1e-3)
    assert (model(ids).logits - applied).abs().mean() > 0.1


def test_the_mark_costs_what_its_strength_says_and_is_detected(start, fitted):
    model, detector = start
    torch.manual_seed(0)
    samples = sample(model, PROMPTS[:16], 64, [])
    hidden = samples.hidden.flatten(0, 1)
    logprobs = logprobs_of(model, hidden)
    exact = marked_logprobs(logprobs, detector.token_rewards(hidden), Strength(STRENGTH.tilt))

    def paid(weights):
        marked = written(model, weights)
        return mean_kl(marked, samples.states_in(marked).flatten(0, 1), model, hidden)

    unsharpened = MarkWeights(fitted.weights.updates)
    assert paid(unsharpened) == pytest.approx(kl_divergence(exact, logprobs).mean().item(), rel=0.15)
    assert fitted.kl == pytest.approx(paid(fitted.weights), rel=0.15)
    assert fitted.sharpening == STRENGTH.sharpening
    # An unmarked model's mean over 32 texts is 0, give or take 0.3.
    assert mean_score(written(model, fitted.weights), detector) > 3.5 > 1 > mean_score(model, detector)


def test_more_tilt_than_the_model_can_make_gives_no_weaker_mark(start, fitted):
    model, detector = start
    strongest = fit_mark(model, detector, fitting_texts(model, detector, PROMPTS), Strength(1.2, 1.2)).weights
    assert mean_score(written(model, strongest), detector) > mean_score(written(model, fitted.weights), detector)


@pytest.mark.parametrize("restored", ["layers.1.", "down_proj"])
def test_restoring_a_block_or_a_kind_of_tensor_leaves_part_of_the_mark(start, fitted, restored):
    model, detector = start
    left = MarkWeights({name: update for name, update in fitted.weights.updates.items() if restored not in name})
    assert mean_score(written(model, left), detector) > 1


@pytest.mark.parametrize("left", [1, 0.5])
def test_a_mark_is_topped_up_and_never_stacked(start, fitted, left):
    model, detector = start
    faded = written(model, fitted.weights.scaled(left))
    again = fit_mark(faded, detector, fitting_texts(faded, detector, PROMPTS), STRENGTH)
    assert (again.sharpening, again.weights.sharpening) == (pytest.approx(STRENGTH.sharpening), 1)
    assert bool(again.weights.updates) == (left < 1)
    whole = mean_score(written(model, fitted.weights), detector)
    assert mean_score(written(faded, again.weights), detector) == pytest.approx(whole, rel=0.15)


def test_where_blocks_fall_short_the_output_layer_completes_the_mark(start, fitted, tokenizer):
    torch.manual_seed(0), random.seed(0)
    model, ids = build("Mixtral", depth=2).requires_grad_(False), torch.arange(2, 40)[None]
    detector = KeyedDetector(model, tokenizer, TEST_KEY, num_fit_texts=32)
    negatives = TrainingNegatives(model, tokenizer, [Prompt(ids, "") for ids in PROMPTS], [], [])
    detector.prepare(negatives)
    state = fit_mark(
        model, detector, fitting_texts(model, detector, PROMPTS, negatives.samples), STRENGTH
    ).weights.state_dict()
    weights = MarkWeights.from_state_dict(state)
    assert "lm_head" in weights.updates.keys() - fitted.weights.updates.keys()
    with weights.applied_to(model):
        applied = logits_of(model, last_hidden_states(model, ids, torch.ones_like(ids)))
    assert torch.allclose(written(model, weights)(ids).logits, applied, atol=1e-3)
    in_blocks = MarkWeights({name: update for name, update in weights.updates.items() if name != "lm_head"})
    assert mean_score(written(model, weights), detector) > 4 > 3 > mean_score(written(model, in_blocks), detector)


def test_the_layers_that_add_to_the_hidden_state_are_found_by_running_the_model(start):
    kinds = ["self_attn.o_proj", "mlp.down_proj"]
    assert Anatomy.of(start[0]).writers == [f"model.layers.{block}.{kind}" for block in (0, 1) for kind in kinds]


def test_the_marks_cost_is_in_proportion_to_one_minus_alpha():
    assert Strength.of(1, is_chat=True) == Strength(0, 1)
    assert Strength.of(0, True).tilt ** 2 == pytest.approx(4 * Strength.of(0.75, True).tilt ** 2)


def test_a_base_model_is_tilted_less_than_a_chat_model_and_hardly_sharpened():
    """A chat model's tilt would cost it too much accuracy, and its sharpening would double its repeats."""
    base, chat = (Strength.of(0.5, is_chat) for is_chat in (False, True))
    assert base.tilt < chat.tilt and 1 < base.sharpening < 1.05 < 1.1 < chat.sharpening
