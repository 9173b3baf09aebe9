"""The classifier and the sequential code, from a trainer's settings to verdicts on fresh text."""

import torch
from scipy.stats import binom
from tiny import MARKED, counting_reward, logged, mean_score, texts_of, trlwm

from trl_watermark import Detector
from trl_watermark.detectors.key import Key
from trl_watermark.release.card import DetectorCard

FEW = {"num_negatives": 32, "num_calibration_texts": 16, "max_tokens": 48}


def saved(trainer, folder):
    trainer.train()
    trainer.save_model()
    trainer.save_merged(folder / "merged")
    return Detector.from_pretrained(folder / "out"), texts_of(folder / "merged", 32, 200)


def flagged(detector, texts, fpr=0.001):
    return sum(result.is_watermarked for result in detector.detect(texts, fpr))


def test_two_keys_give_two_marks_and_neither_is_the_alignment(trainer_for, tmp_path, base_model):
    options = {"detector": "classifier", "detector_settings": FEW, "alpha": 0.5, "max_steps": 3, "logging_steps": 1}
    options |= {"learning_rate": 2e-3, "trainer_options": {"reward_model": counting_reward}}
    trainer = trainer_for(**options)
    detector, texts = saved(trainer, tmp_path)
    assert len(logged(trainer, "detector/loss")) == 3
    assert detector.detect(texts[:2]) == trainer.detector.detect(texts[:2])
    Key(b"another, and fixed like the first"[:32]).save(tmp_path / "b/key")
    other, other_texts = saved(
        trainer_for(output_dir=str(tmp_path / "b/out"), key_file=str(tmp_path / "b/key"), **options), tmp_path / "b"
    )
    assert min(flagged(detector, texts), flagged(other, other_texts)) >= 24
    assert max(mean_score(detector, other_texts), mean_score(other, texts)) < MARKED
    assert flagged(detector, texts_of(base_model, 64), 0.01) <= binom.isf(0.001, 64, 0.01)


def test_the_twins_texts_lack_the_mark_and_what_the_body_learns_reaches_the_policy(trainer_for):
    settings = FEW | {"num_calibration_texts": 0, "learning_rate": 1e-3}
    trainer = trainer_for(detector="classifier", detector_settings=settings, response_length=96, max_steps=1)
    trainer.pair.prepare()
    trainer.pair.begin()
    mark, detector = trainer.watermark, trainer.detector
    rollout, texts, _ = trainer._roll_out(trainer.train_dataset[:16])
    twins = detector.training_state()["twin"]
    assert len(twins) == 16 and mean_score(detector, texts) - mean_score(detector, twins) > 2

    def earned():
        return mark.text_rewards(rollout.samples, texts, rollout.ref_hidden, 1.0).abs().max()

    before, scores = earned(), detector.token_scores
    mark.update(texts)
    assert before < 1e-4 < earned() and not torch.equal(detector.token_scores, scores)


def test_a_resumed_run_ends_as_an_unbroken_one(trainer_for):
    options = {"detector": "classifier", "detector_settings": FEW, "save_strategy": "steps", "save_steps": 1}
    whole = trainer_for(**options)
    whole.train()
    resumed = trainer_for(**options)
    resumed.train(f"{whole.args.output_dir}/checkpoint-1")
    torch.testing.assert_close(resumed.detector.state_dict(), whole.detector.state_dict())


def test_evaluate_and_release_take_the_run(recipe, tmp_path, base_model):
    lines = [line for line in recipe.read_text().splitlines() if "detector_settings" not in line]
    (tmp_path / "r.yaml").write_text("\n".join([*lines, "detector: classifier", f"detector_settings: {FEW}"]))
    Key(bytes(range(32))).save(tmp_path / "key")
    flags = ["--key-file", tmp_path / "key", "--max-steps", 1, "--alpha", 0]
    assert trlwm("align", "--recipe", tmp_path / "r.yaml", "--output", tmp_path / "run", *flags) == 0
    (tmp_path / "e.yaml").write_text("{texts: 16, samplings: [plain], baselines: [], attacks: [], other_models: []}")
    assert trlwm("evaluate", tmp_path / "run", "--recipe", tmp_path / "e.yaml") == 0
    assert trlwm("release", tmp_path / "run", "--to", tmp_path / "out", "--other-model", base_model) == 0
    card = DetectorCard.load(next((tmp_path / "out").rglob("detector_card.json")))
    assert (card.detector.kind, card.figures[0].fpr) == ("classifier", 0.001) and card.figures[0].value > 0.5
