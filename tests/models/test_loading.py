"""A detector must find its backbone again, however a script had loaded it."""

import json
from importlib.resources import files

import pytest
import torch
from families import build, tokenizer_for
from huggingface_hub import constants
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, T5Config

from trl_watermark import WatermarkError
from trl_watermark.detectors import storage
from trl_watermark.detectors.key import Key
from trl_watermark.models import copy_processor_files, fingerprint, load_causal_lm, load_tokenizer, standard_tokenizer

COMMIT = "c" * 40


@pytest.fixture
def on_hub(tmp_path, monkeypatch, tokenizer):
    """Puts a model into the Hub's cache as owner/model."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def publish(model, tokenizer=tokenizer):
        repo = tmp_path / "cache/models--owner--model"
        for part in (model, tokenizer):
            part.save_pretrained(repo / "snapshots" / COMMIT)
        (repo / "refs").mkdir()
        (repo / "refs/main").write_text(COMMIT)
        return "owner/model"

    return publish


def pinned_and_reloaded(model, tokenizer, folder, dtype=torch.float32):
    pin = storage.pin_backbone(model, tokenizer)
    manifest = storage.Manifest(kind="keyed", id="", run_id="", settings={}, backbone=pin)
    storage.save(folder, manifest, {}, Key.generate(), model, tokenizer)
    return pin, storage.load_backbone(folder, pin, dtype, {})[0]


@pytest.mark.parametrize("reloaded_as", [torch.float32, torch.bfloat16, torch.float16])
def test_a_hub_model_loaded_in_fp16_is_found_again(on_hub, tokenizer, tmp_path, reloaded_as):
    name = on_hub(stored := build("Llama", depth=1))
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float16)
    assert fingerprint(model) != fingerprint(stored)
    pin, backbone = pinned_and_reloaded(model, tokenizer, tmp_path / "detector", reloaded_as)
    assert (pin.hub_id, pin.weights_fingerprint, backbone.dtype) == (name, fingerprint(stored), reloaded_as)
    pin.weights_fingerprint = fingerprint(model)  # As version 0.1 stored it.
    assert storage.load_backbone(tmp_path, pin, reloaded_as, {})[0].dtype == reloaded_as
    pin.weights_fingerprint = fingerprint(build("Llama", depth=1, seed=1))
    with pytest.raises(WatermarkError, match="differs"):
        storage.load_backbone(tmp_path, pin, reloaded_as, {})


@pytest.mark.parametrize("loader", [AutoModelForImageTextToText, AutoModelForCausalLM])
@pytest.mark.parametrize("is_on_hub", [True, False])
def test_a_multimodal_model_is_found_again_whole_or_as_text(on_hub, tokenizer, tmp_path, loader, is_on_hub):
    tokenizer = tokenizer_for("Qwen 3.5 with vision", tokenizer)
    name = on_hub(build("Qwen 3.5 with vision"), tokenizer)
    model = loader.from_pretrained(name if is_on_hub else tmp_path / f"cache/models--owner--model/snapshots/{COMMIT}")
    pin, backbone = pinned_and_reloaded(model, tokenizer, tmp_path / "detector")
    assert (pin.hub_id is not None, type(backbone)) == (is_on_hub, type(model))


def test_weights_that_changed_after_loading_are_copied_and_not_pinned(on_hub, tokenizer, tmp_path):
    model, _ = load_causal_lm(on_hub(build("Llama", depth=1)))
    assert storage.pin_backbone(model, tokenizer).hub_id == "owner/model"
    model.lm_head.weight.data *= 2
    pin, backbone = pinned_and_reloaded(model, tokenizer, tmp_path / "detector")
    assert pin.hub_id is None and torch.equal(backbone.lm_head.weight, model.lm_head.weight)


def test_a_multimodal_model_keeps_its_image_encoder_and_processor(on_hub, tmp_path):
    name = on_hub(stored := build("Qwen 3.5 with vision"))
    (tmp_path / f"cache/models--owner--model/snapshots/{COMMIT}/preprocessor_config.json").write_text("{}")
    model, _ = load_causal_lm(name, device="auto")
    copy_processor_files(model, tmp_path)
    assert model.num_parameters() == stored.num_parameters() and (tmp_path / "preprocessor_config.json").exists()


def test_what_is_no_whole_decoder_is_refused(reward_model, tmp_path):
    T5Config().save_pretrained(tmp_path)
    with pytest.raises(WatermarkError, match="is a t5 model"):
        load_causal_lm(tmp_path)
    with pytest.raises(WatermarkError, match="not among its weights"):
        load_causal_lm(reward_model)


def test_mistrals_own_tokenizer_is_read_as_a_standard_one(tmp_path):
    tekken = json.loads((files("mistral_common") / "data/tekken_240718.json").read_bytes())
    tekken["vocab"] = tekken["vocab"][:600]
    tekken["config"] |= {"default_vocab_size": 640, "default_num_special_tokens": 40, "num_vocab_tokens": 600}
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    build("Mistral", depth=1).config.save_pretrained(tmp_path)
    native, text, turn = AutoTokenizer.from_pretrained(tmp_path), "We the people", [{"role": "user", "content": "Hi"}]
    assert type(native).__name__ == "MistralCommonBackend"
    for ours in (standard_tokenizer(native), load_tokenizer(tmp_path)):
        encoded = ours(text, return_offsets_mapping=True)
        assert (encoded.input_ids, encoded.offset_mapping[-1][1]) == (native.encode(text), len(text))
        assert ours.eos_token_id == native.eos_token_id
        assert ours.apply_chat_template(turn).input_ids == native.apply_chat_template(turn).input_ids
