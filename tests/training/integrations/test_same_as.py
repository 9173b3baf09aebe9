"""One detector for every stage and version of a model."""

import pytest
from peft import PeftModel
from tiny import MARKED, counting_reward, logged, saved_score
from transformers import AutoModelForCausalLM

from trl_watermark import Detector, WatermarkError
from trl_watermark.evaluation.quality import KL
from trl_watermark.training.origin import saved_subject

CHECKED = {"check_texts": 16, "key_file": None}


def finish(trainer):
    trainer.train()
    trainer.save_model()
    return next(figure.value for figure in trainer.watermark_figures if figure.name == KL)


def methods(folder):
    with saved_subject(folder, None) as source:
        return [stage.method for stage in source.training.all_stages]


def test_later_stages_top_up_the_mark_beside_their_starting_model(trl_trainer, trainer_for, tmp_path):
    first, second, third = tmp_path / "sft", tmp_path / "dpo", tmp_path / "out"
    cost = finish(trl_trainer("SFT", False, {"check_texts": 16}, output="sft"))
    assert finish(trl_trainer("DPO", True, CHECKED, first, "dpo")) == pytest.approx(cost, rel=0.2)
    ppo = trainer_for(
        model=AutoModelForCausalLM.from_pretrained(first),
        trainer_options={"reward_model": counting_reward},
        **CHECKED | {"alpha": 0.5, "logging_steps": 1},
    )
    assert finish(ppo) == pytest.approx(cost, rel=0.2)
    assert logged(ppo, "objective/kl_from_mark")[0] < 0.02 * cost  # PPO doesn't ask for the mark a second time.
    for folder, method in ((second, "DPO"), (third, "PPO")):
        assert Detector.from_pretrained(folder).id == Detector.from_pretrained(first).id
        assert saved_score(folder, first) > MARKED
        assert methods(folder) == ["SFT", method]


def test_a_marked_adapter_trains_on_only_with_its_run_named_and_a_new_version_shares_the_mark(
    trl_trainer, base_model, tmp_path
):
    def adapter():
        return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base_model), first, is_trainable=True)

    first, same = tmp_path / "first", CHECKED | {"same_as": tmp_path / "first"}
    cost = finish(trl_trainer("SFT", True, {"check_texts": 16}, output="first"))
    with pytest.raises(WatermarkError, match="same_as"):
        trl_trainer("DPO", False, CHECKED, adapter())
    assert finish(trl_trainer("DPO", False, same, adapter())) == pytest.approx(cost, rel=0.2)
    # A fit of its own, and each sets its strength on only a few texts.
    assert finish(trl_trainer("SFT", True, same, output="version-2")) == pytest.approx(cost, rel=0.3)
    for folder, stages in ((tmp_path / "out", ["SFT", "DPO"]), (tmp_path / "version-2", ["SFT"])):
        assert saved_score(folder, first) > MARKED
        assert methods(folder) == stages
