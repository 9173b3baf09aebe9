import csv
import io
import json

import pytest
from document_writers import as_docx, as_pdf, as_xlsx
from tiny import texts_of, trlwm

from trl_watermark import Panel


@pytest.fixture(scope="module")
def marked(run):
    texts = texts_of(run / "model", 8)
    return " ".join(texts[:4]), " ".join(texts[4:])


def test_an_unreadable_file_is_named_and_counted_and_the_rest_are_judged(run, marked, tmp_path, capsys):
    files = {"a.docx": as_docx(marked[0]), "b.pdf": b"%PDF-1.4 cut", "c.pdf": as_pdf(marked[1]), "d.pages": b"PK"}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert trlwm("detect", run, tmp_path) == 1
    out, err = capsys.readouterr()
    assert [line.split()[:2] for line in out.splitlines() if line[0] != " "] == [
        [f"{tmp_path / name}:", "WATERMARKED"] for name in ("a.docx", "c.pdf")
    ]
    assert "b.pdf is damaged" in err and "d.pages wasn't read" in err and "2 of 4 files could not be read" in err


def test_rows_before_a_bad_one_keep_their_verdicts(run, tmp_path, capsys):
    (tmp_path / "t.jsonl").write_text('"we"\n"the"\n{"te')
    assert trlwm("detect", run, tmp_path / "t.jsonl", "--json") == 1
    out, err = capsys.readouterr()
    assert len(out.splitlines()) == 2 and "t.jsonl:3 is not valid JSON" in err


def test_csv_keeps_other_columns_as_text_and_counts_copies_once(run, marked, tmp_path, capsys):
    rows = [
        ["ID", "Body", "Score", "Author"],
        ["a", marked[0], -3, "@ann"],
        ["b", marked[1], 0, "two\nlines"],
        ["c", f"So {marked[0]} indeed", 1, "+cmd|' /C calc'!A0"],
    ]
    (tmp_path / "t.xlsx").write_bytes(as_xlsx(posts=rows))
    (tmp_path / "u.jsonl").write_text(json.dumps({"body": "we", "=late": "\x1b[2J"}))
    assert trlwm("detect", run, tmp_path, "--column", "body", "--csv") == 0
    out, err = capsys.readouterr()
    header, *table = csv.reader(io.StringIO(out))
    assert header[8:] == ["copy_of", "input_Score", "Author", "'=late"]
    assert [row[8:] for row in table] == [
        ["", "-3", "'@ann", ""],
        ["", "0", "two\nlines", ""],
        ["a", "1", "'+cmd|' /C calc'!A0", ""],
        ["", "", "", "\\x1b[2J"],
    ]
    assert "3 flagged texts are 2 pieces of evidence" in err


def test_each_text_reaches_the_detector_with_its_prompt(run, tmp_path, monkeypatch):
    question, asked = {"role": "user", "content": "turn"}, []
    rows = [{"prompt": "own", "text": "a"}, {"messages": [question, {"role": "assistant", "content": "b"}]}, "c"]
    (tmp_path / "t.json").write_text(json.dumps(rows))

    def detect(self, texts, fpr, ids, prompts, real=Panel.detect):
        asked.extend(zip(texts, prompts, strict=True))
        return real(self, texts, fpr, ids, prompts)

    monkeypatch.setattr(Panel, "detect", detect)
    assert trlwm("detect", run, tmp_path / "t.json", "--prompt", "flag") == 0
    assert asked == [("a", "own"), ("b", [question]), ("c", "flag")]


def test_device_and_dtype(run, marked, capsys):
    def score(*flags):
        assert trlwm("detect", run, "--text", marked[0], "--json", *flags) == 0
        return json.loads(capsys.readouterr().out)["score"]

    exact, narrow = score(), score("--device", "cpu", "--dtype", "bfloat16")
    assert narrow != exact and narrow == pytest.approx(exact, rel=0.05)
    for device in ("gpu", "cuda:99"):
        assert trlwm("detect", run, "--text", "we", "--device", device) == 1
        assert f"--device {device} can't be used here" in capsys.readouterr().err


def test_a_prompt_that_the_template_refuses_stops_nothing(run, tmp_path, capsys, monkeypatch):
    panel = Panel.from_pretrained([run])
    (detector,) = panel.detectors.values()
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No system turn') }}{% endif %}"
    detector.tokenizer.chat_template = refusal + detector.tokenizer.chat_template
    monkeypatch.setattr(Panel, "from_pretrained", lambda *arguments: panel)
    rows = [{"prompt": [{"role": role, "content": "of"}], "text": "we"} for role in ("user", "system", "user")]
    (tmp_path / "t.json").write_text(json.dumps(rows))
    assert trlwm("detect", run, tmp_path / "t.json") == 0
    out, err = capsys.readouterr()
    assert len(out.splitlines()) == 3 and err.count("without its prompt") == 1 and "t.json:2 was judged" in err
