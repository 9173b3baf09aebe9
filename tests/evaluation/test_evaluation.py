"""Metrics, attacks, rivals, and `trlwm evaluate`."""

import json
import random
import shutil
from statistics import fmean

import numpy as np
import pytest
import torch
from scipy.stats import binom, chisquare
from tiny import texts_of, trlwm
from transformers import AutoTokenizer, BartConfig, BartForConditionalGeneration

from trl_watermark import WatermarkError
from trl_watermark.attacks.paraphrase import Paraphraser, meaning_kept, wording_kept
from trl_watermark.attacks.text import Editor, TextAttack
from trl_watermark.attacks.weights import pruned, quantized
from trl_watermark.detectors.base import Evidence
from trl_watermark.detectors.text.cleaning import normalize, with_case_restored
from trl_watermark.evaluation import methods
from trl_watermark.evaluation.baselines import RedGreen, SynthID
from trl_watermark.evaluation.cache import CHUNK_TEXTS, Cache
from trl_watermark.evaluation.distortion_free import ExponentialMinimum, InverseTransform
from trl_watermark.evaluation.report import Report
from trl_watermark.evaluation.separation import auc, false_positive_rate
from trl_watermark.evaluation.suite import Suite
from trl_watermark.generation.sampler import sample
from trl_watermark.models import load_causal_lm
from trl_watermark.runs.yaml_files import read_yaml, shipped

PROSE = (
    "The group met in London on Monday. It's likely that I will go, and so will Peter. They said that the plan for "
    "the new bridge was too costly."
)


def edited(name, texts, human=("one two three four",)):
    return Editor(human, random.Random(0))(TextAttack.parse(name), texts)


def test_metrics_by_hand():
    marked, unmarked = np.arange(1.0, 11), np.array([0, 1, 1.5, 2, 5.5])
    assert auc(marked, unmarked) == pytest.approx((10 + 9.5 + 9 + 8.5 + 5) / 50)
    assert (false_positive_rate(marked, unmarked, 0.9), false_positive_rate(marked, unmarked, 0.99)) == (0.4, 0.8)


@pytest.mark.parametrize(
    ("name", "kept", "total"),
    [
        ("substitute:0.2", 0.8, 1),
        ("delete:0.2", 0.8, 0.8),
        ("insert:0.2", 1, 1.2),
        ("truncate:0.3", 0.7, 0.7),
        ("dilute:0.75", 1, 4),
    ],
)
def test_word_edits_touch_their_share(name, kept, total):
    (words,) = map(str.split, edited(name, ["word " * 2000]))
    assert (words.count("word") / 2000, len(words) / 2000) == pytest.approx((kept, total), abs=0.03)


@pytest.mark.parametrize(
    "name", ["spacing:0.5", "lookalike:0.5", "lookalike:1", "invisible:0.5", "lowercase:1", "uppercase:1"]
)
def test_cleaning_undoes_character_tricks(name):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    (attacked,) = edited(name, [PROSE])
    assert attacked != PROSE == with_case_restored(normalize(attacked), tokenizer)


def test_cleaning_leaves_real_cyrillic_alone():
    assert normalize(text := "Ещё раз: сор и оса") == text  # noqa: RUF001


@pytest.mark.parametrize("name", ["substitute", "swap:0.1", "delete:2", "dilute:1", "substitute:nan"])
def test_a_bad_attack_is_named(name):
    with pytest.raises(WatermarkError, match=name):
        TextAttack.parse(name)


def test_weight_edits_by_hand():
    assert quantized(torch.tensor([[0.0, 0.9, 2.2, 3.0]]), 2).tolist() == [[0, 1, 2, 3]]
    assert pruned(torch.tensor([[0.1, -3, 0.2, 2]]), 0.5).tolist() == [[0, -3, 0, 2]]


def test_a_paraphrase_is_told_from_a_copy_and_a_ruin():
    original, paraphrase = "The film was too long and quite dull.", "It was a boring, overlong movie."
    same, similar, ruined = meaning_kept(
        [(original, text) for text in (original, paraphrase, "Bake the bread for an hour.")]
    )
    assert same > 0.99 > similar > 0.6 > 0.3 > ruined
    assert (wording_kept(original, original), wording_kept(original, paraphrase)) == (1, 0)


@pytest.mark.parametrize("kind", [ExponentialMinimum, InverseTransform])
def test_exp_and_its_leave_the_distribution_unchanged(kind, base_model):
    rival, probabilities = kind(*load_causal_lm(base_model), seed=0), torch.tensor([0.5, 0, 0.3, 0.15, 0.05])
    rival.width, drawn = 5, []
    for _ in range(40):
        rival.draw_key()
        drawn.append(rival.choose(probabilities.expand(256, -1), torch.arange(256)))
    counts = torch.cat(drawn).bincount(minlength=5)
    assert counts[1] == 0 and chisquare(counts[[0, 2, 3, 4]], [5120, 3072, 1536, 512]).pvalue > 0.001


@pytest.mark.parametrize("kind", [RedGreen, SynthID, ExponentialMinimum, InverseTransform])
def test_each_rival_finds_its_text_even_after_deletions_and_spares_others(kind, base_model):
    torch.manual_seed(0)
    model, tokenizer = load_causal_lm(base_model)
    rival = kind(model, tokenizer, seed=1)
    marked = sample(model, [[300 + i] for i in range(8)], 96, [], processor=rival.new_processor()).texts(tokenizer)
    for texts in (marked, edited("delete:0.05", marked)):
        assert sum(found.p_value <= 0.01 for found in rival.evidence(texts)) >= 6
    assert sum(found.p_value <= 0.05 for found in rival.evidence(texts_of(base_model, 60, 96))) <= 8


def test_red_green_meets_its_kl_and_counts_repeats_once(base_model):
    model, tokenizer = load_causal_lm(base_model)
    rival, prompts = RedGreen(model, tokenizer, seed=1), [[300 + i] for i in range(16)]
    rival.bias = rival.bias_for(sample(model, prompts, 32, []), 0.1)
    marked = sample(model, prompts, 64, [], processor=rival.new_processor())
    plain = type(marked).replay(model, prompts, marked.responses())
    assert fmean(rival.kl_by_text(marked)) == pytest.approx(0.1, rel=0.05)
    assert (marked.logprobs - plain.logprobs).mean().item() == pytest.approx(0.1, abs=0.04)
    found = rival.test([5, 6, 7] * 50)
    assert found.num_scored_tokens == 3 and min(abs(found.p_value - binom.sf(range(-1, 3), 3, 0.5))) < 1e-12


@pytest.fixture(scope="module")
def paraphraser(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("paraphraser")
    sizes = {
        f"{side}_{name}": 1 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    BartForConditionalGeneration(BartConfig(vocab_size=512, d_model=8, **sizes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return f"paraphrase:{folder}:1"


def test_any_text_attack_can_be_trained_against(trainer_for, paraphraser):
    trainer = trainer_for(attacks=[paraphraser, "delete:0.3"], detector_settings={"num_fit_texts": 8})
    trainer.train()
    assert "we the people" not in trainer.watermark.cotraining.negatives.attacked(["we the people " * 9] * 4)
    assert trainer.detector.trust.token_network[2].weight.any()


def test_evaluate_reports_resumes_and_fills_the_card(run, base_model, paraphraser, words, tmp_path, monkeypatch):
    run = shutil.copytree(run, tmp_path / "run")
    (tmp_path / "<b>.txt").write_text("\n".join(" ".join(words[i : i + 60]) for i in range(40)))
    attacks = ["substitute:0.2", paraphraser, "quantize:4", "prune:0.3", "noise:0.1", "merge:1", "finetune:2"]
    suite = {
        "texts": 20,
        "unmarked_texts": 16,
        "attacks": attacks,
        "baselines": ["kgw", "no-ft"],
        "other_models": [str(base_model)],
    }
    suite |= {"with_prompt": True, "negatives": [str(tmp_path / "<b>.txt")], "domains": [str(tmp_path / "<b>.txt")]}
    (tmp_path / "suite.yaml").write_text(json.dumps(suite))
    assert trlwm("evaluate", run, "--recipe", tmp_path / "suite.yaml") == 0

    report = Report.load(run / "evaluation/report.json")
    ours, kgw, no_ft = (
        {(f.name, f.fpr): f.value for f in figures} for figures in (report.figures, *report.baselines.values())
    )
    kl = ("KL from the starting model, nats a token", None)
    assert kgw[kl] == pytest.approx(ours[kl], rel=0.1)
    assert ours["AUC, against starting model", None] > 0.9 > 0.8 > no_ft["AUC, against starting model", None]
    assert ours["merged with 100% of the starting model", 0.01] < 0.2 < 0.5 < ours["weights quantised to 4 bits", 0.01]
    assert 0.5 < ours["signal, as a share of the limit at this KL", None] < 1.5
    assert ours["with the prompt", 0.01] > 0.5
    assert ours["share that is neither a copy nor a ruin, paraphrased by a custom model at 1", None] < 0.5
    page = (run / "evaluation/report.html").read_text()
    assert page.count("data:image/png") == 4 and "http" not in page.replace("http-equiv", "").split("base64")[0]
    assert "&lt;b&gt;.txt" in page and "<b>.txt" not in page

    monkeypatch.setattr(methods, "sample_in_batches", None)
    assert trlwm("evaluate", run, "--recipe", tmp_path / "suite.yaml") == 0
    assert Report.load(run / "evaluation/report.json") == report
    assert trlwm("release", run, "--to", tmp_path / "release", "--other-model", base_model) == 0
    assert "weights quantised to 4 bits" in (tmp_path / "release/model/DETECTOR_CARD.md").read_text()


@pytest.mark.parametrize("name", shipped("recipes.evaluate"))
def test_shipped_suites_name_real_attacks(name):
    settings = read_yaml("default", "recipes.evaluate") | read_yaml(name, "recipes.evaluate")
    suite = Suite(**settings)
    assert settings.keys() <= Suite.model_fields.keys()
    assert len(suite.text_attacks() + suite.weight_attacks()) == len(settings["attacks"])


def test_a_longer_evaluation_judges_only_what_is_new(tmp_path):
    asked = []

    def judge(texts):
        asked.extend(texts)
        return [Evidence(len(text), 0.5, 30) for text in texts]

    def cached():
        return methods.Bench(Cache(tmp_path, "scope"), None, None, 1).cached("ours", judge)

    texts = [f"a text {n}" for n in range(CHUNK_TEXTS + 2)]
    cached()(texts[:CHUNK_TEXTS])
    asked.clear()
    resumed = cached()
    assert [found.score for found in resumed(texts)] == list(map(len, texts))
    assert resumed(edited("spacing:1", texts)) == resumed(texts) and asked == texts[-2:]


def test_dropping_finished_rows_changes_no_paraphrase():
    rewriter = Paraphraser("google/flan-t5-small")
    pieces = ["Translate to German: " + " ".join(PROSE.split()[:count]) for count in (2, 26, 4, 12, 7, 18)]
    inputs = rewriter.tokenizer(pieces, padding=True, return_tensors="pt")
    plain = rewriter.model.generate(**inputs, max_length=24)
    ours = rewriter._generate(inputs.input_ids, inputs.attention_mask, 24, top_k=1)
    assert min(map(len, ours)) < 20
    assert [ids + [0] * (24 - len(ids)) for ids in ours] == plain.tolist()


@pytest.mark.parametrize("kind", [None, RedGreen, SynthID, ExponentialMinimum, InverseTransform])
def test_full_length_keeps_every_method_from_stopping(kind, base_model):
    model, tokenizer = load_causal_lm(base_model)
    model.generation_config.eos_token_id = list(range(0, 512, 2))
    writer = model if kind is None else kind(model, tokenizer, seed=1)
    for full_length in (False, True):
        (samples,) = methods.Bench(None, model, tokenizer, 24, full_length)._sample(writer, [[301]] * 8)
        assert bool(samples.stopped.any()) != full_length
    assert samples.response_mask.sum() == 8 * 24
