"""Our PPO beside TRL 1.12's: the same numbers, and none of the defects reported against it."""

import json
from unittest.mock import Mock

import pytest
import safetensors.torch
import torch
from peft import LoraConfig, get_peft_model
from record_trl_ppo import CASES, FIXTURES, PROMPTS, SHARED, parts
from tiny import MARKED, UNFITTED, counting_reward, logged, mean_score, texts_of
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    DataCollatorWithPadding,
    GenerationConfig,
    TrainerCallback,
)
from trl import TrlParser

from trl_watermark import PPOConfig, PPOTrainer, WatermarkError
from trl_watermark.data.prompts import Prompt
from trl_watermark.generation.sampler import Samples

COMPARED = (
    *("objective/kl", "objective/entropy", "objective/scores", "objective/non_score_reward", "objective/rlhf_reward"),
    *("loss/policy_avg", "loss/value_avg", "policy/approxkl_avg", "policy/entropy_avg", "val/ratio", "lr", "episode"),
)


@pytest.mark.parametrize("case", CASES)
def test_the_same_rollouts_give_trls_advantages_losses_and_weights(case, tmp_path):
    recorded = json.loads((FIXTURES / f"trl-ppo-{case}.json").read_text())
    tensors = safetensors.torch.load_file(FIXTURES / f"trl-ppo-{case}.safetensors")
    tokenizer, networks = parts()
    networks.load_state_dict({name: tensors[f"before.{name}"] for name in networks.state_dict()})
    args = PPOConfig(str(tmp_path / "out"), alpha=1, **SHARED | CASES[case])
    trainer = PPOTrainer(args, tokenizer, train_dataset=[{"input_ids": ids} for ids in PROMPTS], **networks)
    trainer.watermark.cotraining.is_prepared = True  # At α = 1 the detector plays no part.
    rollouts, expected, advantages = iter(recorded["rollouts"]), [], []

    def replay(_, roll_out=trainer._roll_out):
        rollout = next(rollouts)
        expected.append(torch.tensor(rollout["advantages"]))
        trainer.write = Mock(side_effect=lambda ids: Samples.replay(trainer.model, ids, rollout["responses"], (), 0.7))
        trajectory, *rest = roll_out([Prompt(ids, "") for ids in rollout["prompts"]])
        advantages.append(trajectory.advantages)
        return trajectory, *rest

    trainer._roll_out = replay
    trainer.train()

    torch.testing.assert_close(torch.stack(advantages), torch.stack(expected), atol=1e-4, rtol=1e-4)
    assert recorded["log"][0].keys() <= trainer.state.log_history[0].keys()
    for name in COMPARED:
        assert logged(trainer, name) == pytest.approx([row[name] for row in recorded["log"]], abs=1e-4), name
    for name, weight in networks.state_dict().items():
        torch.testing.assert_close(weight, tensors[f"after.{name}"], atol=2e-5, rtol=0)
    assert (tensors["after.model.lm_head.weight"] - tensors["before.model.lm_head.weight"]).abs().max() > 1e-3


def test_yaml_flags_collator_callbacks_and_evaluation(tmp_path, base_model, tokenizer, words, capsys):
    (tmp_path / "c.yaml").write_text(
        "total_episodes: 32\nstop_token: eos\nresponse_length: 8\nmissing_eos_penalty: 1.0\n"
    )
    flags = f"--config {tmp_path}/c.yaml --output_dir {tmp_path}/out --use_cpu --eval_strategy steps --eval_steps 2"
    (args,) = TrlParser(PPOConfig).parse_args_and_config(
        [*flags.split(), "--check_texts", "16", "--logging_steps", "2", "--detector_settings", '{"num_fit_texts": 32}']
    )
    assert args.detector_settings == {"num_fit_texts": 32}
    episodes = []

    class Watcher(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            episodes.append(state.episode)

    rows = [{"input_ids": tokenizer(word).input_ids} for word in words[:32]]
    policy = AutoModelForCausalLM.from_pretrained(base_model)
    reward, value = (AutoModelForSequenceClassification.from_pretrained(base_model, num_labels=1) for _ in range(2))
    collator = DataCollatorWithPadding(tokenizer, "max_length", max_length=4)
    trainer = PPOTrainer(
        args, tokenizer, policy, None, reward, rows, value, collator, rows[:4], (None, None), [Watcher()]
    )
    trainer.train()
    trainer.save_model()

    assert episodes == [8, 16, 24, 32]
    assert logged(trainer, "episode") == [16, 32]  # 1.12 ignored `logging_steps`.
    assert len(logged(trainer, "eval_reward")) == 2
    assert f"{words[0]} → " in capsys.readouterr().out
    assert trainer.watermark_problems == [] and trainer.watermark_figures
    assert mean_score(trainer.detector, texts_of(tmp_path / "out")) > MARKED  # At a learning rate of 3e-6.
    saved = safetensors.torch.load_file(tmp_path / "out/model.safetensors")
    assert saved.keys() == AutoModelForCausalLM.from_pretrained(base_model).state_dict().keys()
    assert GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id in (0, [0])


def test_a_script_that_sets_no_logging_steps_logs_every_update(tmp_path, base_model, tokenizer, words):
    small = {"use_cpu": True, "response_length": 4, "detector_settings": {"num_fit_texts": 8}}
    args = PPOConfig(str(tmp_path / "out"), total_episodes=24, alpha=1, **small)
    trainer = PPOTrainer(
        args, tokenizer, AutoModelForCausalLM.from_pretrained(base_model), None, counting_reward, words[:24]
    )
    trainer.train()
    assert logged(trainer, "episode") == [8, 16, 24]


@pytest.mark.parametrize(
    "setting",
    [{"batch_size": 3}, {"neftune_noise_alpha": 5}, {"ds3_gather_for_generation": False}, {"stop_token": "period"}],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(setting, tmp_path):
    with pytest.raises(WatermarkError, match=next(iter(setting))):
        PPOConfig(str(tmp_path), **setting)


def test_max_steps_overrides_episodes_and_the_value_model_resumes(trainer_for, tmp_path, base_model):
    def build():
        torch.manual_seed(0)
        value = AutoModelForSequenceClassification.from_pretrained(base_model, num_labels=1)
        options = {"reward_model": counting_reward, "value_model": value}
        settings = {"alpha": 0.5, "kl_coef": 0.05, "max_steps": 3, "total_episodes": 999, "save_steps": 2}
        return trainer_for(save_strategy="steps", trainer_options=options, **settings | UNFITTED)

    unbroken, resumed = build(), build()
    untrained = resumed.value_model.score.weight.clone()
    unbroken.train()
    resumed.train(tmp_path / "out/checkpoint-2")
    assert unbroken.state.global_step == 3
    assert not torch.equal(resumed.value_model.score.weight, untrained)
    assert torch.equal(resumed.value_model.score.weight, unbroken.value_model.score.weight)


def test_custom_stop_tokens_and_padding_stay_out_of_every_figure(trainer_for, base_model):
    model = AutoModelForCausalLM.from_pretrained(base_model)
    model.generation_config.eos_token_id = list(range(60))  # 0 is the padding token too.
    trainer = trainer_for(
        model=model, stop_token_id=77, kl_coef=0.05, alpha=1, trainer_options={"reward_model": counting_reward}
    )
    rollout, _, metrics = trainer._roll_out(prompts := trainer.train_dataset * 4)
    responses = rollout.samples.responses()
    assert {0, 77} <= {response[-1] for response in responses}
    assert not any(token < 60 or token == 77 for response in responses for token in response[:-1])
    assert not rollout.advantages[~rollout.samples.response_mask].any()
    surprisals = [
        model(torch.tensor([prompt.ids + ids]), labels=torch.tensor([[-100] * len(prompt.ids) + ids])).loss * len(ids)
        for prompt, ids in zip(prompts, responses, strict=True)
    ]
    assert metrics["objective/entropy"] == pytest.approx(torch.stack(surprisals).mean().item(), rel=1e-4)


def test_an_untrained_adapter_has_no_kl_whatever_its_dropout_or_generation_config(trainer_for, base_model):
    model = AutoModelForCausalLM.from_pretrained(base_model, attention_dropout=0.5)
    model.generation_config.repetition_penalty = 5.0
    options = {
        "reward_model": counting_reward,
        "peft_config": LoraConfig(target_modules="all-linear", lora_dropout=0.5),
    }
    settings = {"alpha": 1, "kl_coef": 0.05, "max_steps": 1, "num_mini_batches": 1, "activation_checkpointing": True}
    trainer = trainer_for(model=model, logging_steps=1, trainer_options=options, **settings)
    trainer.train()
    assert logged(trainer, "objective/kl") == pytest.approx([0], abs=1e-4)
    assert logged(trainer, "policy/approxkl_avg") == pytest.approx([0], abs=1e-8)
    assert logged(trainer, "grad_norm")[0] > 0


def test_named_adapters_give_the_policy_and_its_reference(trainer_for, base_model):
    config = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base_model), config, "start")
    model.add_adapter("trained", LoraConfig(target_modules=["q_proj"]))
    ids = torch.tensor([[5, 6, 7]])
    expected = model(ids).logits
    trainer = trainer_for(model=model, lora=False, model_adapter_name="trained", ref_adapter_name="start", **UNFITTED)
    trainer.train()
    assert trainer.model.active_adapter == "trained"
    torch.testing.assert_close(trainer.ref_model(ids).logits, expected, atol=1e-4, rtol=1e-4)
