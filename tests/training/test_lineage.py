"""Which earlier mark a stage continues."""

import shutil

import pytest

from trl_watermark import WatermarkError
from trl_watermark.detectors.key import Key
from trl_watermark.training.lineage import NEW_MARK, earlier_mark
from trl_watermark.training.origin import ORIGIN_FORMAT, Origin


def test_a_runs_model_continues_its_mark_unasked(run, detector, base_model):
    earlier = earlier_mark(str(run / "model"), None)
    assert (earlier.detector, earlier.key, earlier.is_recorded_in_model) == (run / "detector", detector.key, True)
    assert (earlier.unmarked_model, earlier.training.method) == (str(base_model), "PPO")
    assert earlier_mark(str(run / "model"), NEW_MARK) is None


def test_an_unmarked_model_has_no_earlier_mark_unless_one_is_named(run, base_model):
    assert earlier_mark(str(base_model), None) is None
    assert earlier_mark(str(run / "detector/backbone"), None) is None
    assert not earlier_mark(str(base_model), str(run)).is_recorded_in_model


@pytest.mark.parametrize("model", ["out", "out/checkpoint-5"])
def test_a_trainers_model_and_checkpoints_have_their_detector_beside_them(model, run, tmp_path):
    shutil.copytree(run / "model", tmp_path / model)
    shutil.copytree(run / "detector", tmp_path / "out-detector")
    assert earlier_mark(str(tmp_path / model), None).detector == tmp_path / "out-detector"


def test_a_stage_at_alpha_1_passes_on_the_mark_that_it_began_with_if_any(run, base_model, tmp_path):
    twin = shutil.copytree(run, tmp_path / "twin")
    origin = ORIGIN_FORMAT.read_as(Origin, twin / "detector/origin.json")
    origin.training.alpha = 1
    for start, expected in ((base_model, None), (run / "model", run / "detector"), (twin / "model", None)):
        origin.model_copy(update={"starting_model": str(start)}).save(twin / "detector")
        earlier = earlier_mark(str(twin / "model"), None)
        assert (earlier and earlier.detector) == expected


def test_a_key_file_must_hold_the_earlier_key(run, tmp_path):
    earlier = earlier_mark(str(run / "model"), None)
    earlier.require_key(str(tmp_path / "new.key"))
    assert Key.load(tmp_path / "new.key") == earlier.key
    Key.generate().save(tmp_path / "other.key")
    with pytest.raises(WatermarkError, match="holds another key"):
        earlier.require_key(str(tmp_path / "other.key"))
