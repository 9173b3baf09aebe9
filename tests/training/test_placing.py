"""Wherever a mark's weights are put, the saved files compute the trained model with that mark."""

from dataclasses import replace

import families
import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from trl_watermark.marking.weights import MarkWeights
from trl_watermark.models import load_causal_lm
from trl_watermark.models.low_rank import LowRank
from trl_watermark.training import lora, placing, saving
from trl_watermark.training.origin import adapter_in, with_adapter
from trl_watermark.training.patches import Snapshot
from trl_watermark.training.policy import adapter_base

IDS = torch.tensor([[5, 6, 7, 511]])
SOME = {"target_modules": ["q_proj", "v_proj"]}
# Each case's config, and whether an adapter can hold the mark.
CASES = {
    "none": (lambda: None, False),
    "lora": (lambda: LoraConfig(**SOME), True),
    "named": (lambda: LoraConfig(**SOME), True),
    "add_adapter": (lambda: LoraConfig(**SOME), True),
    "patterns": (lambda: LoraConfig(target_modules=".*_proj", use_rslora=True, rank_pattern={"q_proj": 3}), True),
    "one layer": (lambda: LoraConfig(**SOME, layers_to_transform=[0]), True),
    "whole modules": (lambda: LoraConfig(**SOME, modules_to_save=["norm", "mlp", "lm_head"]), True),
    "tokens": (lambda: LoraConfig(**SOME, trainable_token_indices=[5, 511]), True),
    "dora": (lambda: LoraConfig(**SOME, use_dora=True), False),
    "pissa": (lambda: LoraConfig(**SOME, init_lora_weights="pissa"), False),
    "ia3": (lambda: IA3Config(), False),
}


def updates_for(model, layers):
    shapes = {name: model.get_submodule(name).weight.shape for name in layers}
    return {name: LowRank(torch.randn(2, i) / 8, torch.randn(o, 2) / 8) for name, (o, i) in shapes.items()}


def mark_for(model):
    updates = updates_for(model, ("model.layers.1.self_attn.q_proj", "model.layers.1.mlp.down_proj"))
    return MarkWeights(updates, "model.norm", 1.5, {"weight": torch.full((64,), 0.5)})


def mark_on_last_block(model):
    linear = [name for name, layer in model.named_modules() if type(layer) is torch.nn.Linear]
    return MarkWeights(updates_for(model, [name for name in linear if "layers.1." in name and "vision" not in name]))


def build(case, base_model):
    torch.manual_seed(0)
    policy = AutoModelForCausalLM.from_pretrained(base_model)
    weights, config = mark_for(policy), CASES[case][0]()
    if case == "add_adapter":
        policy.add_adapter(config)
    elif config is not None:
        policy = get_peft_model(policy, config, "mine" if case == "named" else "default")
    return policy, weights, adapter_base(policy)


@torch.no_grad()
def train(policy):
    for name, weight in policy.named_parameters():
        if weight.requires_grad and "norm" not in name:
            weight += 0.02 * torch.randn_like(weight)


def saved_logits(policy, tokenizer, folder, base_model):
    saving.write_final(policy, tokenizer, folder)
    if (adapter := adapter_in(folder)) is None:
        return load_causal_lm(folder)[0](IDS).logits
    return with_adapter(load_causal_lm(base_model)[0], adapter)(input_ids=IDS).logits


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_a_mark_written_after_training_is_saved_and_can_be_undone(case, base_model, tokenizer, tmp_path):
    policy, weights, base = build(case, base_model)
    train(policy)
    unmarked, parameters, view = policy(IDS).logits, list(policy.parameters()), lora.frozen_view(policy)
    assert_close(view(IDS).logits, unmarked)
    with weights.applied_to(view):
        expected = view(IDS).logits
    assert (expected - unmarked).abs().max() > 1

    before = Snapshot(policy)
    placing.write(policy, weights)
    assert_close(policy(IDS).logits, expected)
    assert_close(lora.merged(policy)(IDS).logits, expected)
    assert_close(saved_logits(policy, tokenizer, tmp_path, base_model), expected)
    assert (adapter_in(tmp_path) is not None) == placing.looks_widened(policy) == CASES[case][1]
    if base is not None:
        assert_close(base(IDS).logits, load_causal_lm(base_model)[0](IDS).logits)

    before.restore()
    assert torch.equal(policy(IDS).logits, unmarked) and not placing.looks_widened(policy)
    assert list(map(id, policy.parameters())) == list(map(id, parameters))


@pytest.mark.parametrize("case", [case for case in CASES if case != "none"])
def test_a_mark_beneath_an_adapter_is_raised_into_what_is_saved(case, base_model, tokenizer, tmp_path):
    policy, weights, base = build(case, base_model)
    unmarked, trained = policy(IDS).logits, [weight for weight in policy.parameters() if weight.requires_grad]
    placing.lay_under(policy, weights)
    assert (policy(IDS).logits - unmarked).abs().max() > 1
    assert_close(base(IDS).logits, unmarked)
    assert [id(weight) for weight in policy.parameters() if weight.requires_grad] == list(map(id, trained))
    train(policy)
    expected = policy(IDS).logits
    placing.raise_up(policy, weights, base)
    assert_close(saved_logits(policy, tokenizer, tmp_path, base_model), expected)


def test_a_quantised_model_takes_the_mark_in_its_adapter(base_model, tokenizer, tmp_path):
    pytest.importorskip("bitsandbytes")
    weights = mark_for(load_causal_lm(base_model)[0])
    policy = get_peft_model(load_causal_lm(base_model, in_4_bits=True)[0], LoraConfig(**SOME))
    base = adapter_base(policy)
    with weights.applied_to(base):
        expected = base(IDS).logits
    placing.lay_under(policy, weights)
    assert_close(policy(IDS).logits, expected)
    placing.raise_up(policy, weights, base)
    saving.write_final(policy, tokenizer, tmp_path)
    for model in (policy, with_adapter(base, tmp_path)):
        assert_close(model(IDS).logits, expected)


@pytest.mark.parametrize("family", ["Mixtral", "GPT-OSS", "Falcon-H1", "Gemma 3 with vision"])
def test_any_familys_adapter_is_saved_with_the_mark(family, tokenizer, tmp_path):
    model = families.build(family, depth=2)
    model.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    policy = load_causal_lm(tmp_path / "base")[0]
    weights = mark_on_last_block(policy)
    policy = get_peft_model(
        policy, LoraConfig(**SOME) if family == "Falcon-H1" else LoraConfig(target_modules="all-linear")
    )
    train(policy)
    view = lora.frozen_view(policy)
    with weights.applied_to(view):
        expected = view(input_ids=IDS).logits
    placing.write(policy, weights)
    assert_close(saved_logits(policy, tokenizer, tmp_path / "out", tmp_path / "base"), expected)
    assert (adapter_in(tmp_path / "out") is None) == (family == "Falcon-H1")  # PEFT refuses Mamba's output layer.


@pytest.mark.parametrize("sharpening", [1.0, 1.5])
def test_a_top_up_may_be_nothing_but_sharpening_or_nothing_at_all(sharpening, base_model, tokenizer, tmp_path):
    policy, weights, _ = build("lora", base_model)
    train(policy)
    expected = sharpening * policy(IDS).logits
    placing.write(policy, replace(weights, updates={}) if sharpening > 1 else MarkWeights({}))
    assert_close(saved_logits(policy, tokenizer, tmp_path, base_model), expected)
    assert adapter_in(tmp_path)


def test_a_view_of_a_lora_policy_copies_no_weight(base_model):
    policy, *_ = build("patterns", base_model)
    held = {weight.data_ptr() for weight in policy.parameters()}
    assert all(weight.data_ptr() in held for weight in lora.frozen_view(policy).parameters())


def test_a_plain_model_saved_over_an_adapter_is_the_one_that_loads(base_model, tokenizer, tmp_path):
    policy, weights, _ = build("dora", base_model)
    saving.write_final(policy, tokenizer, tmp_path)
    placing.write(policy, weights)
    assert_close(saved_logits(policy, tokenizer, tmp_path, base_model), policy(IDS).logits)
