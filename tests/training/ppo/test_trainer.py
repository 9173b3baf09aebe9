import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from tiny import MARKED, QUICK, UNFITTED, counting_reward, logged, mean_score, saved_score, texts_of
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, TrainerCallback

from trl_watermark import Detector, RewardModel, WatermarkError, WatermarkPPOConfig
from trl_watermark.data.prompts import Prompt
from trl_watermark.detectors.base import Evidence
from trl_watermark.detectors.storage import private_folder
from trl_watermark.evaluation.quality import LENGTH, REWARD
from trl_watermark.marking.strength import Strength, marked_logprobs
from trl_watermark.models import kl_divergence
from trl_watermark.training.ppo.update import policy_loss


def trained_score(trainer, tmp_path):
    trainer.train()
    trainer.save_merged(tmp_path / "merged")
    return mean_score(trainer.detector, texts_of(tmp_path / "merged"))


def test_gradient_steps_alone_teach_the_watermark(trainer_for, tmp_path, base_model):
    trainer = trainer_for(head_start=False, max_steps=40, learning_rate=1e-2, logging_steps=1)
    assert trained_score(trainer, tmp_path) > MARKED
    assert logged(trainer, "objective/kl_per_token")[0] < 0.01
    assert abs(mean_score(trainer.detector, texts_of(base_model))) < 0.6


def test_ppo_raises_the_alignment_reward_and_at_alpha_one_leaves_no_mark(trainer_for, tmp_path):
    options = {"per_device_train_batch_size": 64, "num_ppo_epochs": 2, "response_length": 8, "logging_steps": 5}
    reward = {"reward_model": counting_reward}
    trainer = trainer_for(
        alpha=1.0,
        kl_coef=0.01,
        kl_estimator="exact",
        max_steps=25,
        learning_rate=2e-2,
        trainer_options=reward,
        **options,
    )
    assert abs(trained_score(trainer, tmp_path)) < 1
    rewards = logged(trainer, "objective/scores")
    assert rewards[-1] > rewards[0] + 0.3


ARCHITECTURES = {
    "llama": {"tie_word_embeddings": True},
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 192, "word_embed_proj_dim": 64, "init_std": 0.15},
    "qwen2": {"vocab_size": 544, "num_key_value_heads": 2},
    "gemma2": {"final_logit_softcapping": 5.0, "num_key_value_heads": 2, "head_dim": 32},
}


@pytest.mark.parametrize(("architecture", "lora"), [*((name, True) for name in ARCHITECTURES), ("gpt2", False)])
def test_head_start_marks_each_architecture_within_budget(trainer_for, tmp_path, architecture, lora):
    torch.manual_seed(0)
    sizes = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "initializer_range": 0.15, "eos_token_id": 0, "bos_token_id": 0}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **sizes | ARCHITECTURES[architecture]))
    trainer = trainer_for(model=model, lora=lora, logging_steps=1, kl_budget=0.12)
    trainer.train()
    kl = logged(trainer, "objective/kl_per_token")[-1]
    assert 0.06 < kl < 0.13
    assert logged(trainer, "watermark/token_reward")[-1] > 0.5 * (2 * kl) ** 0.5  # Half of the most that any mark can.


@pytest.mark.parametrize("lora", [True, False])
def test_chunked_loss_has_the_gradient_of_the_plain_one(trainer_for, lora):
    reward = {"reward_model": counting_reward}
    trainer = trainer_for(alpha=0.5, lora=lora, forward_kl_coef=0.05, trainer_options=reward, **QUICK)
    trainer.train()
    rollout, *_ = trainer._roll_out(trainer.train_dataset[:12])
    samples, mask, beta = rollout.samples, rollout.samples.response_mask, trainer.objective.budget.beta
    policy = trainer.model.get_base_model() if lora else trainer.model
    weights = [weight for weight in policy.parameters() if weight.requires_grad]
    loss, _ = policy_loss(policy, samples.read_by(policy), rollout, trainer.objective)

    logprobs = policy.lm_head(samples.read_by(policy))[mask].log_softmax(-1)
    reference = trainer.ref_model.lm_head(rollout.ref_hidden)[mask].log_softmax(-1)
    ratios = (logprobs.gather(1, samples.response_ids[mask][:, None])[:, 0] - samples.logprobs[mask]).exp()
    scores = trainer.detector.token_rewards(rollout.ref_hidden[mask])
    best = marked_logprobs(reference, scores, Strength.of(0.5, is_chat=True))
    penalties = beta * kl_divergence(logprobs, best) + 0.05 * kl_divergence(reference, logprobs)
    plain = (penalties - ratios * rollout.advantages[mask]).mean()

    assert loss.item() == pytest.approx(plain.item(), abs=1e-5)
    for ours, theirs in zip(torch.autograd.grad(loss, weights), torch.autograd.grad(plain, weights), strict=True):
        assert torch.allclose(ours, theirs, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("lora", [True, False])
def test_mixed_precision_keeps_the_mark(trainer_for, tmp_path, lora):
    assert trained_score(trainer_for(lora=lora, bf16=True), tmp_path) > MARKED


def test_each_mini_batch_of_each_epoch_takes_an_optimiser_step(trainer_for):
    trainer = trainer_for(**UNFITTED, max_steps=2, num_ppo_epochs=3, num_mini_batches=4, gradient_accumulation_steps=2)
    trainer.train()
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {2 * 3 * 4}


@pytest.mark.parametrize(("rate", "moves"), [(0.01, True), (0, False)])
def test_the_detector_trains_alongside_unless_frozen(trainer_for, rate, moves):
    trainer = trainer_for(head_start=False, detector_settings={"num_fit_texts": 8, "learning_rate": rate})
    trainer.train()
    assert bool(trainer.detector.trust.token_network[2].weight.any()) == moves


@pytest.mark.parametrize("lora", [True, False])
def test_resuming_gives_the_weights_of_an_unbroken_run(trainer_for, tmp_path, lora):
    options = {"alpha": 0.5, "max_steps": 4, "save_strategy": "steps", "save_steps": 2, "lora": lora}
    options |= QUICK | {"gradient_accumulation_steps": 2, "trainer_options": {"reward_model": counting_reward}}
    unbroken = trainer_for(**options)
    unbroken.train()
    (tmp_path / "out/checkpoint-4/trainer_state.json").write_text('{"global_')  # Killed while saving.
    resumed = trainer_for(**options)
    resumed.train(resume_from_checkpoint=True)
    assert resumed.detector.id == unbroken.detector.id
    for ours, theirs in zip(resumed.model.parameters(), unbroken.model.parameters(), strict=True):
        assert torch.equal(ours, theirs)


def test_saved_adapter_carries_the_mark_and_no_secret(trainer_for, tmp_path, base_model, tokenizer):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base_model), LoraConfig(r=4, target_modules=["q_proj"]))
    trainer = trainer_for(model=model, lora=False, save_strategy="steps", save_steps=1)
    trainer.train()
    trainer.save_model(tmp_path / "out")
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base_model), tmp_path / "out")
    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    tokenizer.save_pretrained(tmp_path / "merged")
    assert mean_score(Detector.from_pretrained(tmp_path / "out-detector"), texts_of(tmp_path / "merged")) > MARKED

    secrets = [trainer.detector.key.secret.hex().encode(), trainer.detector.state["matrix"][0].numpy().tobytes()]
    public = b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
    assert not any(secret in public for secret in secrets)


def test_a_scripts_own_optimiser_trains_the_whole_adapter_and_its_decay_spares_the_mark(
    trainer_for, base_model, tmp_path
):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base_model), LoraConfig(target_modules="all-linear"))
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-3, weight_decay=900)  # Each step leaves a tenth of a weight.
    trainer = trainer_for(model=model, lora=False, trainer_options={"optimizers": (optimizer, None)})
    trainer.evaluate(trainer.train_dataset[:2])  # Which merges weights that lack the mark.
    trainer.train()
    trainer.save_model()
    assert len(optimizer.state) == len(trained) and len(trainer.write.ways) == 2
    assert saved_score(tmp_path / "out") > MARKED


def test_the_reward_is_the_detectors_as_it_stands(trainer_for):
    class Reverser(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            state = trainer.detector.state_dict()
            trainer.detector.load_state_dict(state | {"matrix": -state["matrix"]})

    trainer = trainer_for(logging_steps=1, trainer_options={"callbacks": [Reverser]}, **QUICK)
    trainer.train()
    before, after = logged(trainer, "watermark/token_reward")
    assert before > 0.1 and after < -0.1


def test_the_closing_check_gives_a_reward_its_completion_ids(trainer_for, words):
    options = {"reward_model": lambda completion_ids: list(map(len, completion_ids)), "eval_dataset": words[:16]}
    trainer = trainer_for(alpha=0.5, max_steps=1, check_texts=16, trainer_options=options)
    trainer.train()
    assert trainer.watermark_problems == []
    rewards, lengths = ([f.value for f in trainer.watermark_figures if f.name.startswith(n)] for n in (REWARD, LENGTH))
    assert rewards == pytest.approx(lengths) and rewards


def test_a_second_run_never_replaces_a_detector(trainer_for):
    first = trainer_for(**UNFITTED)
    first.train()
    first.save_model()
    with pytest.raises(WatermarkError, match="another run's detector"):
        trainer_for().train()


def test_secrets_go_outside_every_model_folder(tmp_path, base_model, trainer_for):
    out = tmp_path / "out"
    shutil.copytree(base_model, tmp_path / "other")
    assert private_folder(out, out) == tmp_path / "out-detector"
    assert private_folder(out / "final", out) == tmp_path / "out-detector/final"
    assert private_folder(tmp_path / "other/tuned", out) == tmp_path / "other-detector/tuned"
    for key_file in (out / "my.key", tmp_path / "other/my.key"):
        with pytest.raises(WatermarkError, match="leak the key"):
            trainer_for(key_file=str(key_file))
        assert not key_file.exists()
    with pytest.raises(WatermarkError, match="leak the key"):
        trainer_for().save_model(tmp_path)


def test_the_seed_does_not_decide_the_key(trainer_for):
    assert trainer_for(key_file=None, seed=1).detector.key != trainer_for(key_file=None, seed=1).detector.key


def test_chat_prompts_and_a_separate_backbone(trainer_for, tmp_path, base_model, reward_model, tokenizer, words):
    chats = [{"prompt": [{"role": "the", "content": word}]} for word in words[1:65]]
    options = {"train_dataset": chats, "reward_model": AutoModelForSequenceClassification.from_pretrained(reward_model)}
    trainer = trainer_for(alpha=0.01, detector_backbone=str(base_model), trainer_options=options)
    assert tokenizer.decode(trainer.train_dataset[0].ids) == f"the {words[1]} we"
    assert trained_score(trainer, tmp_path) > MARKED


def test_reward_model_reads_text_with_its_own_tokenizer(reward_model):
    reward = RewardModel.from_pretrained(str(reward_model), label="negative")
    reward.model.float()
    texts = ["we the people", "of"]
    logits = [reward.model(torch.tensor([reward.tokenizer(text).input_ids])).logits[0] for text in texts]
    expected = [(pair[0] - pair[1]).item() for pair in logits]
    assert reward([Prompt([5], "and")] * 2, texts).tolist() == pytest.approx(expected, abs=1e-4)
    reward.model.config.id2label = {0: "LABEL_0", 1: "LABEL_1"}
    with pytest.raises(WatermarkError, match="ambiguous"):
        RewardModel(reward.model)


class LetterDetector(Detector):
    kind = "letter"

    def evidence(self, texts):
        return [Evidence(text.count("t") - self.state["usual"].item(), 0.5, len(text.split())) for text in texts]

    def prepare(self, negatives):
        self.state["usual"] = torch.tensor([float(text.count("t")) for text in negatives.sampled(8, 16)]).mean()

    def update(self, marked_texts):
        return {"texts": len(marked_texts)}


def test_a_third_kind_of_detector_trains_saves_and_loads(trainer_for, tmp_path):
    trainer = trainer_for(detector="letter", detector_settings={}, logging_steps=1)
    trainer.train()
    trainer.save_model()
    assert logged(trainer, "detector/texts") == [16, 16]
    assert Detector.from_pretrained(tmp_path / "out-detector").detect("t t") == trainer.detector.detect("t t")


@pytest.mark.parametrize("setting", [{"alpha": 1.5}, {"alpha": float("nan")}, {"kl_budget": 0}, {"temperature": 0}])
def test_bad_settings_are_named(setting, tmp_path):
    with pytest.raises(WatermarkError, match=next(iter(setting))):
        WatermarkPPOConfig(output_dir=str(tmp_path), **setting)


def test_prompts_past_the_context_are_refused(trainer_for, tmp_path):
    with pytest.raises(WatermarkError, match="Prompt 2 has 250 tokens"):
        trainer_for(trainer_options={"train_dataset": [{"prompt": "we"}, {"prompt": "we " * 250}]})
    assert not Path(tmp_path / "out-detector").exists()


def test_compiled_rollouts_follow_the_weights_as_they_train(trainer_for):
    options = {"max_steps": 3, "num_mini_batches": 1, "logging_steps": 1, "learning_rate": 0.02} | QUICK
    trainer = trainer_for(compile_rollouts=True, local_rollout_forward_batch_size=10, **options)
    with torch.compiler.set_stance(force_backend="eager"):
        trainer.train()
    assert logged(trainer, "policy/approxkl_avg") == pytest.approx([0, 0, 0], abs=1e-8)


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"modules_to_save": ["norm"]}])
def test_rollouts_follow_any_adapter_as_it_trains(trainer_for, options):
    adapter = LoraConfig(target_modules=["q_proj", "down_proj"], **options)
    settings = {"max_steps": 3, "num_mini_batches": 1, "logging_steps": 1, "learning_rate": 0.02} | QUICK
    trainer = trainer_for(trainer_options={"peft_config": adapter}, **settings)
    trainer.train()
    assert logged(trainer, "policy/approxkl_avg") == pytest.approx([0, 0, 0], abs=1e-8)


def test_a_batch_read_in_pieces_gives_the_same_step(trainer_for, monkeypatch):
    def trained(tokens):
        monkeypatch.setattr("trl_watermark.models.batches.CPU_TOKENS_PER_THREAD", tokens)
        settings = {"max_steps": 1, "num_mini_batches": 1, "logging_steps": 1, "optim": "sgd", "learning_rate": 1.0}
        trainer = trainer_for(
            alpha=1, trainer_options={"reward_model": counting_reward}, response_length=80, **settings
        )
        trainer.train()
        assert 0 < logged(trainer, "val/num_eos_tokens")[0] < 16  # So the pieces differ in their tokens.
        weights = [weight.flatten() for name, weight in trainer.model.named_parameters() if "lora_B" in name]
        return torch.cat(weights), logged(trainer, "policy/entropy_avg")

    (whole, entropy), (pieces, entropy_in_pieces) = trained(10**6), trained(260)
    assert (whole - pieces).norm() < 1e-4 * whole.norm() and entropy_in_pieces == pytest.approx(entropy)
