"""Attacks on a model's weights."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config

from trl_watermark import WatermarkError
from trl_watermark.attacks.parts import RestoreAttack
from trl_watermark.attacks.weights import WeightAttack, pruned, quantized


@pytest.fixture(scope="module")
def starting():
    config = GPT2Config(vocab_size=16, n_embd=8, n_layer=12, n_head=1, bos_token_id=0, eos_token_id=0)
    return AutoModelForCausalLM.from_config(config)


def shifted(model, part=""):
    model = copy.deepcopy(model)
    for name, weight in model.named_parameters():
        weight.data += part in name
    return model


def alike(model, other):
    return {name for name, weight in model.named_parameters() if weight.equal(other.get_parameter(name))}


def test_quantising_and_pruning_by_hand():
    assert quantized(torch.tensor([[0.0, 0.9, 2.2, 3.0]]), 2).tolist() == [[0, 1, 2, 3]]
    assert pruned(torch.tensor([[0.1, -3, 0.2, 2]]), 0.5).tolist() == [[0, -3, 0, 2]]


@pytest.mark.parametrize(
    ("part", "pieces"),
    [
        ("block-1", [".h.1."]),
        ("last-2", [".h.10.", ".h.11."]),
        ("mlp.c_proj", [".mlp.c_proj."]),
        ("c_proj", [".c_proj."]),
        ("ln_f", [".ln_f."]),
    ],
)
def test_restoring_copies_back_the_named_part_and_no_other(part, pieces, starting):
    model = shifted(starting)
    restored = RestoreAttack.parse(f"restore:{part}").apply(model, starting)
    assert (
        alike(restored, starting) == {name for name in alike(model, model) if any(p in name for p in pieces)} != set()
    )
    assert not alike(model, starting)


def test_each_block_and_each_kind_mean_those_that_changed(starting):
    def parts(name, model):
        return [attack.part for attack in RestoreAttack.parse(name).expanded(model, starting)]

    assert parts("restore:each-block", shifted(starting, ".h.11.")) == ["block-11"]
    assert parts("restore:each-kind", shifted(starting, "c_proj")) == ["attn.c_proj", "mlp.c_proj"]


@pytest.mark.parametrize("name", ["restore", "restore:block-12", "restore:last-13", "restore:last-0", "restore:proj"])
def test_a_part_that_isnt_there_is_named(name, starting):
    with pytest.raises(WatermarkError, match=name):
        RestoreAttack.parse(name).expanded(starting, starting)


def test_merging_keeps_the_rows_of_added_tokens(starting):
    model = shifted(starting)
    model.resize_token_embeddings(20, mean_resizing=False)
    merged = WeightAttack("merge", 1).apply(model, starting, []).get_input_embeddings().weight
    assert merged[:16].equal(starting.get_input_embeddings().weight)
    assert merged[16:].equal(model.get_input_embeddings().weight[16:])
