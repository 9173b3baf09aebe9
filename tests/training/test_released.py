"""Checkpoints of version 2, beyond what `test_stored_formats.py` holds them to."""

import shutil
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from trl_watermark import add_watermark
from trl_watermark.training import lora

IDS = torch.tensor([[5, 6, 7, 8]])


@pytest.fixture
def resumed(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "fixtures/stored-0.1", tmp_path / "stored"))

    def train(step, max_steps, best=None):
        args = SFTConfig("trainer", max_steps=max_steps, learning_rate=1e-3, save_steps=1, use_cpu=True, bf16=False)
        texts = Dataset.from_dict({"text": Path("prompts.txt").read_text().splitlines()})
        trainer = SFTTrainer(
            "base", args, None, texts, peft_config=LoraConfig(r=2, target_modules=["q_proj", "v_proj"])
        )
        add_watermark(trainer, key_file="test.key", check_texts=0, detector_settings={"num_fit_texts": 32})
        if best is not None:
            args.load_best_model_at_end = True
            state = Path(f"trainer/checkpoint-{step}/trainer_state.json")
            state.write_text(
                state.read_text().replace('checkpoint": null', f'checkpoint": "trainer/checkpoint-{best}"')
            )
        trainer.train(f"trainer/checkpoint-{step}")
        return lora.merged(trainer.model)(IDS).logits, trainer.detector.id

    return train


def test_a_released_run_resumes_again_from_its_new_checkpoints_and_never_gets_two_marks(resumed):
    at_start, detector_id = resumed(2, 2)
    at_end, _ = resumed(2, 4)
    assert not torch.allclose(at_end, at_start, atol=1e-4)
    # The newer checkpoint lacks the mark, and the older one holds it.
    for (logits, its_id), expected in ((resumed(4, 4), at_end), (resumed(4, 4, best=2), at_start)):
        torch.testing.assert_close(logits, expected)
        assert its_id == detector_id
