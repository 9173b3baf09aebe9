import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from tiny import mean_score, texts_of, trlwm

from trl_watermark import Detector, WatermarkError
from trl_watermark.evaluation.figures import rate
from trl_watermark.evaluation.report import Report
from trl_watermark.release.card import DetectorCard
from trl_watermark.release.render import write_cards

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def released(run, base_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    assert trlwm("release", run, "--to", folder, "--other-model", base_model) == 0
    return folder


@pytest.fixture
def own_run(run, tmp_path):
    return shutil.copytree(run, tmp_path / "run")


@pytest.fixture
def release(own_run, base_model, tmp_path):
    return lambda *flags: trlwm("release", own_run, "--to", tmp_path / "to", "--other-model", base_model, *flags)


def test_a_release_loads_detects_and_verifies(released):
    assert mean_score(Detector.from_pretrained(released), texts_of(released / "model")) > 3
    assert trlwm("verify", released) == 0
    assert (released / "detector").stat().st_mode & 0o077 == 0
    metadata = ModelCard.load(released / "model/README.md").data
    assert (metadata.license, metadata.base_model) == ("mit", None)
    assert "watermark_false_positives" in {result.metric_type for result in metadata.eval_results}


def test_the_card_gives_every_figure_a_size_and_an_interval(released, detector):
    card = DetectorCard.load(released / "model/detector_card.json")
    assert card.detector.id == detector.id
    assert {figure.metric for figure in card.figures} == {
        "detection",
        "false_positives",
        "robustness",
        "accuracy",
        "quality",
    }
    assert all(figure.n > 0 and figure.low <= figure.value <= figure.high for figure in card.figures if figure.fpr)
    assert "Detection after paraphrasing" in card.not_measured


def test_the_published_schema_is_current():
    assert json.loads((ROOT / "docs/detector-card.schema.json").read_text()) == DetectorCard.stored_schema()


def test_only_allowed_files_are_copied_and_none_is_replaced_unasked(own_run, release, tmp_path, capsys):
    strays = {"training_args.bin", "adapter_config.json", "adapter_model.safetensors", "optimizer.pt", "notes.txt"}
    for name in strays:
        (own_run / "model" / name).write_text("stray")
    assert release() == 0
    assert not strays & {path.name for path in (tmp_path / "to/model").iterdir()}
    (tmp_path / "to/model/README.md").write_text("edited")
    assert release() == 1
    assert (tmp_path / "to/model/README.md").read_text() == "edited"
    assert release("--overwrite") == 0
    assert ModelCard.load(tmp_path / "to/model/README.md").text.strip().startswith("edited")
    assert trlwm("release", own_run, "--to", own_run, "--overwrite") == 1
    assert "the run's own files" in capsys.readouterr().err


def test_the_release_check_refuses_weights_without_the_mark(own_run, release, base_model, tmp_path, capsys):
    shutil.copy(base_model / "model.safetensors", own_run / "model")
    assert release() == 1
    assert "doesn't show" in capsys.readouterr().err
    assert not (tmp_path / "to").exists()


def test_the_release_check_refuses_a_detector_that_flags_the_negatives(run, release, tmp_path, capsys):
    (tmp_path / "essays.json").write_text(json.dumps(texts_of(run / "model")))
    assert release("--negatives", tmp_path / "essays.json") == 1
    assert "flags unmarked text" in capsys.readouterr().err
    assert not (tmp_path / "to").exists()


def test_a_release_is_staged_beside_its_destination(release, tmp_path, monkeypatch):
    def export(*arguments):
        staged.append(arguments[-1])
        raise WatermarkError

    staged = []
    monkeypatch.setattr("trl_watermark.release.publish.export", export)
    assert release() == 1
    assert staged[0].parent.parent == tmp_path and not staged[0].parent.exists()


def test_a_secret_in_a_public_file_stops_the_release(own_run, release, detector, capsys):
    for secret, what in ((detector.key.secret.hex(), "the key"), (own_run, "a local path")):
        assert release("--contact", secret) == 1
        assert f"contains {what}" in capsys.readouterr().err


def test_an_evaluation_report_fills_in_the_card_if_it_is_for_these_weights(own_run, release, tmp_path, capsys):
    report = Report.load(own_run / "report.json")
    report.figures = [rate("robustness", "paraphrased by bart at 1", [0.0, 1.0], 0.01)]
    report.samples = {}  # As in version 1.
    report.save(own_run / "evaluation/report.json")
    assert release() == 0
    card = DetectorCard.load(tmp_path / "to/model/detector_card.json")
    assert report.figures[0].but(sample="evaluation", topic="paraphrase") in card.figures
    assert "Detection after paraphrasing" not in card.not_measured
    report.weights["model.safetensors"] = "0" * 64
    report.save(own_run / "evaluation/report.json")
    assert release("--overwrite") == 1
    assert "other weights" in capsys.readouterr().err


def test_verify_names_a_changed_weight_and_an_added_adapter(released, tmp_path, capsys):
    model = shutil.copytree(released, tmp_path / "copy") / "model"
    weights = safetensors.torch.load_file(model / "model.safetensors")
    weights["model.norm.weight"][0] += 1e-3
    safetensors.torch.save_file(weights, model / "model.safetensors", {"format": "pt"})
    (model / "adapter_config.json").write_text("{}")
    assert trlwm("verify", tmp_path / "copy") == 1
    assert "adapter_config.json is not in the card; model.safetensors differs" in capsys.readouterr().err


def test_verify_names_a_swapped_detector(released, trainer_for, tmp_path, capsys):
    trainer = trainer_for()
    trainer.train()
    trainer.save_model()
    assert trlwm("verify", released, "--detector", tmp_path / "out-detector") == 1
    assert "doesn't match the card's commitment" in capsys.readouterr().err


def test_users_text_stays_text_in_the_cards(released, tmp_path):
    def markup(text):
        card = DetectorCard.load(released / "model/detector_card.json")
        card.name = card.contact = card.training.dataset = card.figures[-1].name = text
        write_cards(card, {"license": text}, tmp_path)
        model_card = ModelCard.load(tmp_path / "README.md")
        assert model_card.data.license == text
        assert "injected" not in model_card.data.to_dict()
        parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
        blocks = parser.parse(model_card.text + (tmp_path / "DETECTOR_CARD.md").read_text())
        inline = [child for block in blocks for child in block.children or []]
        assert any(" ".join(text.split()) in child.content for child in inline)
        return [token.type for token in [*blocks, *inline] if token.type != "text"]

    hostile = "a\n---\ninjected: 1\n# b | <script>c</script> [d](e) ![f](g) *h* `i` ~~j~~ &amp; $\\k$ {{ 7 }}"
    assert markup(hostile) == markup("plain")
