"""The page, in a real browser."""

import hashlib
import io
import re
import unicodedata

import docx
import pypdf
import pytest
from playwright.sync_api import expect
from tiny import texts_of

from trl_watermark.evaluation.figures import Figure
from trl_watermark.service.about import MarkedModel
from trl_watermark.service.access import Access

HTML = "<img src=x onerror=\"document.title='run'\"><b>😀😀</b>"
TOKEN = "a-token-of-some-length"


@pytest.fixture(scope="module")
def models(detector):
    figures = [
        Figure(metric="detection", name="", value=rate, low=0, high=1, n=128, fpr=0.001, num_tokens=n)
        for n, rate in ((32, 0.12), (64, 0.47), (128, 0.93))
    ]
    figures[1] = figures[1].but(num_words=51)
    return [MarkedModel(detector_id=detector.id, name=f"Tiny Writer {HTML}", detection_by_length=figures)]


@pytest.fixture(scope="module")
def unmarked(base_model):
    return " ".join(texts_of(base_model, 8)).split()


def check(page, text, title=None):
    page.fill("#text", text)
    page.click("#check")
    if title:
        expect(page.locator("#result h2")).to_have_text(title)


def downloaded(page, label):
    with page.expect_download() as download:
        page.get_by_role("button", name=label).click()
    return download.value.path()


def printed(page):
    """Without spaces, since a line may break anywhere, and without ligatures."""
    text = "".join(sheet.extract_text() for sheet in pypdf.PdfReader(io.BytesIO(page.pdf())).pages)
    return "".join(unicodedata.normalize("NFKC", text).split())


def drop(page, paths):
    """As the operating system does it."""
    session = page.context.new_cdp_session(page)
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": 200, "y": 100, "data": data})


def test_it_names_the_model_highlights_and_keeps_a_whole_record(page, serve, models, detector, document, prompts_seen):
    service, requested = serve(models=models), []
    text, prompt = f"{HTML} {document.text} finis", f"{HTML} Write on."
    (passage,) = detector.detect(text, prompts=prompt)[0].passages
    page.on("request", lambda request: requested.append(request.url))
    page.goto(service.url)
    expect(page.locator("#model")).to_have_text(models[0].name)
    assert all(words in page.inner_text("#guide") for words in ("written by a person", "1 in 1,000", "47%"))
    page.get_by_text("Add the prompt").click()
    page.fill("#prompt", prompt)
    check(page, text, "Watermark found")
    assert prompts_seen == [prompt]
    assert page.text_content("mark") == text[passage.start : passage.end]
    assert page.locator("img, b").count() == 0
    assert all(url.startswith(service.url) for url in requested)

    digest, time = hashlib.sha256(text.encode()).hexdigest(), re.search(r"\S+ \S+ UTC", page.inner_text(".facts"))[0]
    facts = ["Watermark found", "Tiny Writer", "Write on.", detector.id, digest, time]
    paper = printed(page)
    assert [fact for fact in (*facts, f"{document.text} finis") if "".join(fact.split()) not in paper] == []
    service.stop()
    assert downloaded(page, "Download the text").read_bytes() == text.encode()
    page.set_content(downloaded(page, "Download the record").read_text())
    assert page.text_content(".checked-text") == text
    assert [fact for fact in facts if fact not in page.inner_text("main")] == []
    assert page.locator("img, b, script, button").count() == 0
    assert page.eval_on_selector(".checked-text", "box => box.scrollHeight == box.clientHeight")


def test_every_dropped_file_and_table_row_gets_a_row(page, serve, hold, document, unmarked, tmp_path):
    (tmp_path / "class").mkdir()
    essay = docx.Document()
    essay.add_paragraph(document.text.replace("\n", " "))
    essay.save(tmp_path / "class/essay.docx")
    (tmp_path / "class/~$essay.docx").write_text("Word's lock")
    (tmp_path / "class/broken.pdf").write_bytes(b"%PDF-1.7 cut short")
    (tmp_path / "<b>slow.txt").write_text("hold " + " ".join(unmarked[:700]))
    (tmp_path / "posts.csv").write_text("text\n" + "".join(f"{' '.join(unmarked[n : n + 5])}\n" for n in range(17)))
    page.goto(serve().url)
    page.fill("#text", "another text")
    drop(page, [tmp_path / "class", tmp_path / "posts.csv", tmp_path / "<b>slow.txt"])
    expect(page.locator("#tally")).to_contain_text("of 20 done")
    expect(page.locator("#progress")).to_be_visible()
    expect(page.locator("#text")).to_be_hidden()
    hold.release.set()
    expect(page.locator("#tally")).to_have_text("Watermark found in 1 of 19 texts; 1 not checked")
    names = ["class/broken.pdf", "class/essay.docx", *(f"posts.csv:{n}" for n in range(1, 18)), "<b>slow.txt"]
    assert page.locator(".name").all_text_contents() == names
    assert "class/broken.pdf" in page.locator(".record.failed p").last.inner_text()
    assert "among 19" in page.inner_text("#many")
    expect(page.locator("mark")).to_be_hidden()
    assert "".join(unmarked[:700]) in printed(page)
    page.locator(".row.watermarked summary").click()
    expect(page.locator("mark")).to_be_visible()
    assert hashlib.sha256((tmp_path / "class/essay.docx").read_bytes()).hexdigest() in page.inner_text("#rows")
    page.evaluate("() => { window.print = () => {} }")
    page.get_by_role("button", name="Print", exact=True).click()
    paper = printed(page)
    assert "essay.docx" in paper and "posts.csv" not in paper
    page.set_content(downloaded(page, "Download all records").read_text())
    assert page.locator(".name").all_text_contents() == names


def test_flagged_near_copies_are_one_piece_of_evidence(page, serve, run):
    texts = texts_of(run / "model", 16)
    first, second = " ".join(texts[:8]), " ".join(texts[8:])
    rows = "".join(f"{name},{text}\n" for name, text in (("a", first), ("b", second), ("c", f"we the people {first}")))
    page.goto(serve().url)
    page.set_input_files("#file", {"name": "p.csv", "mimeType": "text/csv", "buffer": f"id,text\n{rows}".encode()})
    expect(page.locator("#copies")).to_contain_text("the 3 are 2 pieces of evidence")
    assert page.locator(".status").all_text_contents() == ["Watermark found"] * 2 + ["Watermark found (near-copy)"]
    assert "near-copy of p.csv: a" in page.locator(".record").last.text_content()


def test_changing_the_text_or_prompt_drops_its_verdict_and_its_work(page, serve, hold, document):
    page.goto(serve().url)
    with page.expect_request("**/detect"):
        check(page, "hold " + document.text, "Checking…")
    assert hold.started.wait(30)
    page.fill("#text", "we the people")
    assert hold.dropped.wait(30)
    expect(page.locator("#result")).to_be_hidden()
    check(page, "we the people", "Too short to judge")
    page.get_by_text("Add the prompt").click()
    page.fill("#prompt", "Who?")
    expect(page.locator("#result")).to_be_hidden()


def test_a_short_text_gets_this_models_figures_or_hears_that_there_are_none(page, serve, models, unmarked):
    page.goto(serve(models=models).url)
    check(page, " ".join(unmarked[:40]), "No watermark found, but so short a text is usually missed")
    assert "12% of those of about 24 words, and 47% of those of about 51 words" in page.inner_text("#result")
    check(page, " ".join(unmarked[:120]), "No watermark found")
    page.goto(serve(models=models, fpr=1e-5).url)
    expect(page.locator("#rates")).to_contain_text("at most 47%")
    page.goto(serve().url)
    check(page, " ".join(unmarked[:40]), "No watermark found")
    assert "wasn't measured" in page.inner_text("#result")


def test_a_failure_says_what_to_do_and_keeps_the_text(page, serve):
    service = serve()
    page.goto(service.url)
    for status, advice in ((504, "Split the text"), (413, "Split it"), (500, "error 500"), (200, "sign-in page")):
        page.route("**/detect", lambda route, _, status=status: route.fulfill(status=status, body="<html>"), times=1)
        check(page, "we the people", "The text was not checked")
        expect(page.locator("#result")).to_contain_text(advice)
    service.stop()
    page.click("#check")
    expect(page.locator("#result")).to_contain_text("The service can't be reached. Check your connection.")
    assert page.input_value("#text") == "we the people"
    page.set_input_files("#file", {"name": "a.txt", "mimeType": "text/plain", "buffer": b"we the people"})
    expect(page.locator(".row")).to_contain_text("can't be reached")
    serve(port=service.port)
    page.route("**/detect", lambda route: route.fulfill(status=429, headers={"Retry-After": "1"}), times=1)
    page.click("#retry")
    expect(page.locator(".status")).to_have_text("Too short to judge")


def test_on_a_phone_the_result_comes_into_view(page, serve, models, document):
    page.set_viewport_size({"width": 360, "height": 560})
    page.goto(serve(models=models).url)
    expect(page.locator("#rates")).not_to_be_empty()
    page.fill("#text", document.text)
    # A thumb scrolls just far enough to reach the button, whereas `page.click` would centre it.
    page.eval_on_selector("#check", "button => { button.scrollIntoView({block: 'end'}); button.click() }")
    expect(page.locator("#result h2")).to_have_text("Watermark found")
    expect(page.locator("#result h2")).to_be_in_viewport(ratio=1, timeout=2000)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_verdict_without_passages_says_why_and_highlights_nothing(page, serve, document):
    page.goto(serve().url)
    page.route("**/detect", lambda route: route.fulfill(json=route.fetch().json() | {"passages": []}), times=1)
    check(page, document.text, "Watermark found")
    assert "can't place the watermark" in page.inner_text("#result")
    assert page.locator("mark").count() == 0


def test_with_scores_withheld_a_weak_and_a_strong_mark_look_alike(page, serve, models, run, document):
    page.goto(serve(Access(TOKEN, shows_scores=False), models).url)
    check(page, document.text, "The text was not checked")
    assert "access token" in page.inner_text("#result")
    page.fill("#token", TOKEN)
    records = []
    for text in (document.text, " ".join(texts_of(run / "model", 8))):
        check(page, text, "Watermark found")
        saved = downloaded(page, "Download the record").read_text().replace(text, "")
        records.append(re.sub(r"[0-9a-f]{64}|\S+ \S+ UTC|[\d,]+ (words|tokens)", "", saved))
    assert records[0] == records[1]
    assert "doesn't show which parts" in records[0] and "p-value" not in records[0]
