"""The classifier and the sequential code as the paper gives them."""

import random

import pytest
import torch
from scipy.stats import binom
from tiny import texts_of

from trl_watermark import Detector, WatermarkError
from trl_watermark.data.corpus import corpus_passages
from trl_watermark.detectors.learned.published_classifier import PublishedClassifier
from trl_watermark.detectors.learned.published_code import sentences
from trl_watermark.generation.sampler import Samples


def test_classifier_cotrains_and_holds_its_false_positive_rate(trainer_for, tmp_path, base_model):
    settings = {
        "form": "published",
        "num_negatives": 1024,
        "pretraining_steps": 4,
        "num_calibration_texts": 128,
        "max_tokens": 24,
        "learning_rate": 3e-4,
    }
    options = {
        "per_device_train_batch_size": 64,
        "response_length": 24,
        "learning_rate": 2e-2,
        "kl_coef": 0.002,
        "kl_estimator": "exact",
    }
    trainer = trainer_for(detector="classifier", detector_settings=settings, max_steps=50, **options)
    trainer.train()
    trainer.save_model()
    trainer.save_merged(tmp_path / "merged")
    detector = Detector.from_pretrained(tmp_path / "out-detector")

    def flagged(model):
        return sum(result.is_watermarked for result in detector.detect(texts_of(model, 100, 24), fpr=0.05))

    assert flagged(tmp_path / "merged") > 40
    assert flagged(base_model) <= binom.isf(0.001, 100, 0.05)
    with pytest.raises(WatermarkError, match="too few texts"):
        detector.detect(["we the people"], fpr=0.001)


def coded_text(words, code, count, rng):
    """Sentences of common words for a 1, and of rarer ones for a 0."""
    pools = {"1": words[:40], "0": words[300:340]}
    return " ".join(f"We {' '.join(rng.choices(pools[code[i % len(code)]], k=6))}." for i in range(count))


def test_the_sequential_detector_learns_a_code_and_reads_it_from_any_sentence(trainer_for, words, tmp_path):
    settings = {
        "form": "published",
        "code": "1100",
        "learning_rate": 1e-3,
        "num_negatives": 16,
        "num_calibration_texts": 64,
    }
    trainer = trainer_for(detector="sequential", detector_settings=settings, trainer_options={"human_texts": ()})
    trainer.watermark.prepare(trainer.model)
    rng = random.Random(0)
    for _ in range(6):
        trainer.detector.update([coded_text(words, "1100", 8, rng) for _ in range(8)])
    trainer.watermark.cotraining.calibrate()
    trainer.detector.save_pretrained(tmp_path / "out")
    detector, text = Detector.from_pretrained(tmp_path / "out"), coded_text(words, "1100", 16, rng)
    whole, cut, other = detector.detect([text, text[sentences(text)[0][0] :], coded_text(words, "10", 16, rng)])
    assert (whole.p_value, cut.p_value) == pytest.approx((4 / 2**16, 4 / 2**15))
    # Eight sentences that all match would have p = 1/64.
    short = coded_text(words, "1100", 8, rng)
    assert [detector.detect(short, fpr)[0].verdict for fpr in (0.01, 0.1)] == ["too_short", "watermarked"]
    assert whole.score > 0 and cut.score > 0 and not other.is_watermarked
    assert sum(result.is_watermarked for result in detector.detect(corpus_passages("held_out", 100, 400), 0.05)) <= 9

    # Each sentence's reward lands on its own last token.
    ids = trainer.processing_class(text).input_ids[:16]
    trainer.processing_class.decode = lambda ids, **_: "".join({0: "We", 7: "."}.get(i % 8, " word") for i in ids)
    try:
        samples = Samples.replay(trainer.ref_model, [[5]], [list(range(len(ids)))])
        rewards = trainer.watermark.text_rewards(
            samples, ["We word word word word word word.\nWe word word word word word word"], samples.hidden, 0.1
        )
    finally:
        del trainer.processing_class.decode
    assert rewards[0].nonzero()[:, 0].tolist() == [7, 15]


def test_a_run_resumes_in_the_form_that_it_began_with(trainer_for, tmp_path):
    few = {"num_negatives": 8, "num_calibration_texts": 8, "pretraining_steps": 1}
    options = {"detector": "classifier", "save_strategy": "steps", "save_steps": 1}
    trainer_for(detector_settings=few | {"form": "published"}, max_steps=1, **options).train()
    resumed = trainer_for(detector_settings=few, max_steps=2, **options)
    resumed.train(True)
    assert type(resumed.detector) is PublishedClassifier and resumed.state.global_step == 2

    # As version 0.1 stored it, with no word of its form.
    for path in tmp_path.glob("out-detector/checkpoints/*.pt"):
        torch.save({"version": 2}, path)
    assert type(trainer_for(detector_settings=few, **options).detector) is PublishedClassifier


def test_a_backbone_with_another_vocabulary_keeps_the_published_form(trainer_for, coded_model):
    trainer = trainer_for(detector="classifier", detector_settings={}, detector_backbone=str(coded_model))
    assert type(trainer.detector) is PublishedClassifier
    with pytest.raises(WatermarkError, match="must have the policy's vocabulary"):
        trainer_for(detector="classifier", detector_settings={"form": "seeded"}, detector_backbone=str(coded_model))
