"""Writing the sequential code into weights."""

import random
from itertools import islice

import pytest
import torch
from tiny import TEST_KEY

from trl_watermark.data.prompts import Prompt
from trl_watermark.detectors.learned.sequential import SequentialDetector
from trl_watermark.evaluation.negatives import TrainingNegatives
from trl_watermark.marking.code_fit import Lessons, fit_code, reading_blocks
from trl_watermark.marking.examples import fitting_texts
from trl_watermark.marking.phase_reading import Channel, output_of, reading_updates
from trl_watermark.marking.strength import Strength
from trl_watermark.marking.weights import MarkWeights
from trl_watermark.models import load_causal_lm, solve_strength
from trl_watermark.models.layers import block_of


def prepared(name, count, **settings):
    torch.manual_seed(0)
    random.seed(0)
    model, tokenizer = load_causal_lm(name, torch.float32, device="cpu")
    detector = SequentialDetector(model.requires_grad_(False), tokenizer, TEST_KEY, num_negatives=count, **settings)
    negatives = TrainingNegatives(model, tokenizer, [Prompt([5, 6], "")], [], ["none"])
    detector.prepare(negatives)
    return model, detector, fitting_texts(model, detector, [[5, 6]], negatives.samples)


def correlation(first, second):
    return torch.corrcoef(torch.stack([first.flatten(), second.flatten()]))[0, 1].item()


def test_the_sign_that_the_lowest_blocks_read_turns_the_mark(coded_model):
    """Random attention can't learn to follow sentences, so this teacher goes by the last token alone."""
    model, detector, texts = prepared(coded_model, 16, imitation_steps=60)
    scores = detector.token_scores[0]
    detector.marking_signs = lambda ids, _: torch.stack([scores[ids].tanh(), torch.ones(ids.shape)], -1)
    weights = fit_code(model, detector, texts, Strength(0.8)).weights
    assert set(map(block_of, weights.updates)) >= set(range(9))
    ids = torch.randint(2, 470, (4, 64))
    with weights.applied_to(model):
        marked = model(ids).logits
    assert correlation((marked - model(ids).logits) @ (scores - scores.mean()), scores[ids].tanh()) > 0.7


def test_a_real_models_lowest_blocks_learn_to_read_the_phase():
    model, detector, texts = prepared("HuggingFaceTB/SmolLM2-135M", 2, imitation_steps=100)
    lessons, anatomy = Lessons(model, detector, texts), reading_blocks(model)
    channel = Channel("model.layers.3", 16 * torch.nn.functional.normalize(torch.randn(576), dim=0))
    batches = (torch.tensor([lessons.text(64) for _ in range(3)]) for _ in range(200))
    opening = list(islice(batches, 16))
    updates, filling = reading_updates(model, detector, anatomy, channel, opening, islice(batches, 100), 100)
    ids, last = torch.tensor([lessons.text(96) for _ in range(8)]), anatomy.writers[-1]
    with MarkWeights(updates | {last: updates[last].plus(filling)}).applied_to(model):
        after = output_of(model, channel.block, ids)
    read = (after - output_of(model, channel.block, ids)) @ channel.vector
    wanted = detector.marking_signs(ids, ids >= 0)[..., 0]
    assert correlation(read, wanted) > 0.6
    # Just after a sentence's end, the words so far all point the wrong way.
    turns = torch.isin(ids, torch.tensor([*detector.end_tokens]))
    assert correlation(read[turns], wanted[turns]) > 0.3


@pytest.mark.parametrize("power", [2, 5])
def test_a_strength_is_found_however_steeply_its_cost_grows(power):
    assert solve_strength(lambda size: size**power, 3.0**power, 1.0, 0.02) == pytest.approx(3, rel=0.02)
