"""`trlwm evaluate`, from the command to the card."""

import json
import shutil

import pytest
from tiny import trlwm
from transformers import BartConfig, BartForConditionalGeneration

from trl_watermark.detectors.base import Evidence
from trl_watermark.evaluation import quality, writer
from trl_watermark.evaluation.cache import CHUNK_TEXTS, Cache
from trl_watermark.evaluation.methods import CachedScorer
from trl_watermark.evaluation.report import Report
from trl_watermark.evaluation.suite import Suite
from trl_watermark.release.card import DetectorCard
from trl_watermark.runs.yaml_files import read_yaml, shipped

PLAIN, CHAT = "evaluation, temperature 1", "evaluation, temperature 0.7 and top-p 0.9"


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


def named(figures, sample):
    return {(figure.name, figure.fpr): figure for figure in figures if figure.sample == sample}


def test_evaluate_reports_resumes_and_fills_the_card(run, base_model, words, tmp_path, monkeypatch):
    run = shutil.copytree(run, tmp_path / "run")
    files = [tmp_path / "<b>.txt", run / "<b>.txt"]
    for file, count in zip(files, (40, 5), strict=True):
        file.write_text("\n".join(" ".join(words[i : i + 60]) for i in range(count)))
    attacks = ["quantize:4", "prune:0.3", "noise:0.1", "merge:1", "finetune:2", "restore:last-2"]
    suite = {
        "texts": 20,
        "unmarked_texts": 16,
        "lengths": [64],
        "samplings": ["plain"],
        "attacks": ["substitute:0.2", *attacks],
        "baselines": ["kgw", "no-ft"],
        "tune_to": "kl",
        "other_models": [str(base_model)],
    }
    suite |= {"with_prompt": True, "negatives": list(map(str, files)), "domains": [str(files[0])]}
    (tmp_path / "suite.yaml").write_text(json.dumps(suite))
    assert trlwm("evaluate", run, "--recipe", tmp_path / "suite.yaml") == 0

    report = Report.load(run / "evaluation/report.json")
    ours, kgw, no_ft = (
        {key: figure.value for key, figure in named(figures, PLAIN).items()}
        for figures in (report.figures, *report.baselines.values())
    )
    assert kgw[quality.KL, None] == pytest.approx(ours[quality.KL, None], rel=0.1)
    assert ours["AUC, against starting model", None] > 0.9 > 0.8 > no_ft["AUC, against starting model", None]
    assert ours["merged with 100% of the starting model", 0.01] < 0.2 < 0.5 < ours["weights quantised to 4 bits", 0.01]
    restored = "share of the score kept, the last 2 blocks restored from the starting model"
    assert ours[restored, None] < 0.5 < ours["share of the score kept, weights quantised to 4 bits", None]
    assert 0.5 < ours["signal, as a share of the limit at this KL", None] < 1.5
    assert ours["with the prompt", 0.01] > 0.5
    assert [named(report.figures, PLAIN)[name, 0.01].n for name in ("<b>.txt", "<b>.txt (2)")] == [16, 5]
    page = (run / "evaluation/report.html").read_text()
    assert page.count("data:image/png") == 4 and "http" not in page.replace("http-equiv", "").split("base64")[0]
    assert "&lt;b&gt;.txt" in page and "<b>.txt" not in page

    with monkeypatch.context() as patch:
        patch.setattr(writer, "sample_in_batches", None)
        assert trlwm("evaluate", run, "--recipe", tmp_path / "suite.yaml") == 0
    assert Report.load(run / "evaluation/report.json") == report
    flags = ["--other-model", base_model, "--negatives", files[0], "--negatives", files[1]]
    assert trlwm("release", run, "--to", tmp_path / "release", *flags) == 0
    assert "weights quantised to 4 bits" in (tmp_path / "release/model/DETECTOR_CARD.md").read_text()
    card = DetectorCard.load(tmp_path / "release/model/detector_card.json")
    checked = named(card.figures, "release check, temperature 1")
    assert [checked[name, 0.01].n for name in ("<b>.txt", "<b>.txt (2)")] == [40, 5]
    assert ("starting model", 0.001) in named(card.figures, CHAT.replace("evaluation", "release check"))
    lacking = " ".join(card.not_measured)
    assert "tasks" in lacking and not any(word in lacking for word in ("quantised", "fine-tun", "merging", "restored"))


def test_the_yardstick_pairs_every_method_with_the_starting_model(run, base_model, paraphraser, words, tmp_path):
    items = [{"task": "pick", "context": words[n], "choices": words[n : n + 2], "answer": 0} for n in range(120)]
    (tmp_path / "items.json").write_text(json.dumps(items))
    (tmp_path / "suite.yaml").write_text("other_models: []\nlengths: []\ntexts: 16\ntokens: 32")
    flags = ["--task", tmp_path / "items.json", "--task-items", 100, "--judge", base_model, "--baseline", "gaussmark"]
    flags += [
        "--attack",
        paraphraser,
        "--sampling",
        "chat",
        "--sampling",
        "greedy",
        "--recipe",
        tmp_path / "suite.yaml",
    ]
    assert trlwm("evaluate", run, "--output", tmp_path / "out", *flags) == 0

    report = Report.load(tmp_path / "out/report.json")
    both = (report.figures, report.baselines["GaussMark"])
    paired = [("evaluation, accuracy", "pick", 100), (CHAT, quality.JUDGED, 16), (CHAT, quality.VARIETY, 16)]
    for sample, name, count in paired:
        ours, theirs = (named(figures, sample)[name, None] for figures in both)
        assert ours.before == theirs.before and ours.n == count and ours.low < ours.value < ours.high
    chat, greedy = (named(report.figures, sample) for sample in (CHAT, "evaluation, greedy decoding"))
    assert chat[quality.VARIETY, None].before > 0.9 and (quality.VARIETY, None) not in greedy
    assert greedy[quality.JUDGED, None].before < chat[quality.JUDGED, None].before
    # This judge is the starting model, which reads the sampled tokens themselves.
    own_view = chat["log-perplexity under the starting model", None]
    assert chat[quality.JUDGED, None].value == pytest.approx(own_view.value, abs=0.1)
    assert ("with the prompt", 0.01) in named(both[1], CHAT)
    assert chat["share that is neither a copy nor a ruin, paraphrased by a custom model at 1", None].value < 0.5
    assert "rare next words" in report.baseline_settings["GaussMark"]


@pytest.mark.parametrize("name", shipped("recipes.evaluate"))
def test_shipped_suites_name_real_attacks(name):
    settings = read_yaml("default", "recipes.evaluate") | read_yaml(name, "recipes.evaluate")
    suite = Suite(**settings)
    assert len(suite.text_attacks() + suite.weight_attacks()) == len(settings["attacks"])


def test_a_longer_evaluation_scores_only_what_is_new_and_keeps_prompts_apart(tmp_path):
    asked = []

    class Counting:
        def evidence(self, texts):
            asked.extend(texts)
            return [Evidence(len(text), 0.5, 30) for text in texts]

        def evidence_given(self, texts, prompts):
            return self.evidence([prompt + text for text, prompt in zip(texts, prompts, strict=True)])

    def cached():
        return CachedScorer(Cache(tmp_path, "scope"), "ours", Counting)

    texts = [f"a text {n}" for n in range(CHUNK_TEXTS + 2)]
    cached().evidence(texts[:CHUNK_TEXTS])
    asked.clear()
    assert [found.score for found in cached().evidence(texts)] == list(map(len, texts))
    assert asked == texts[-2:]
    assert [cached().evidence_given(["text"], [prompt])[0].score for prompt in ("", "why")] == [4, 7]
