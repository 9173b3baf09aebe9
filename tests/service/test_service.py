"""`trlwm serve` as a real process on loopback, and its page in a real browser."""

import asyncio
import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2
import pytest
from fastapi.testclient import TestClient
from playwright.sync_api import expect, sync_playwright
from tiny import texts_of, trlwm

from trl_watermark import Panel, WatermarkError
from trl_watermark.service.access import Access
from trl_watermark.service.app import MAX_BODY_BYTES, create_app
from trl_watermark.service.batching import Batcher

TOKEN = "a-token-of-some-length"


@contextmanager
def serving(run):
    environment = {name: value for name, value in os.environ.items() if name != "TRLWM_TOKEN"}
    command = [sys.executable, "-m", "trl_watermark", "serve", run, "--port", "0"]
    process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        yield next(line for line in process.stdout if line.startswith("Serving on")).split()[-1]
    finally:
        process.terminate()
    assert process.communicate()[0].strip() in ("", "trlwm: interrupted.")  # So no text was logged.


@pytest.fixture(scope="module")
def server(run):
    with serving(run) as address, httpx2.Client(base_url=address, trust_env=False, timeout=60) as client:
        yield client


def test_python_the_command_line_and_concurrent_clients_agree(server, run, detector, document, capsys):
    texts = [*texts_of(run / "model", 63), document.text]
    with ThreadPoolExecutor(32) as pool:
        answers = list(
            pool.map(lambda text: server.post("/detect", json={"text": text}).raise_for_status().json(), texts)
        )
    assert trlwm("detect", run, "--json", *(f"--text={text}" for text in texts)) == 0
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    for text, answer, row in zip(texts, answers, printed, strict=True):
        (alone,) = detector.detect(text)
        assert answer["text_sha256"] == hashlib.sha256(text.encode()).hexdigest()
        assert answer["detector_id"] == row["detector_id"] == detector.id
        assert (answer["score"], row["score"]) == pytest.approx((alone.score, alone.score), abs=1e-4)
        for result in (answer, row):
            assert [(p["start"], p["end"]) for p in result["passages"]] == [(p.start, p.end) for p in alone.passages]


def test_bad_requests_are_refused_without_an_echo(server):
    def endless():
        yield b'{"text": "'
        yield from [b"secret " * 10_000] * (2 + MAX_BODY_BYTES // 70_000)

    json_type = {"content-type": "application/json"}
    responses = {
        413: server.post("/detect", content=endless(), headers=json_type),
        422: server.post("/detect", json={"text": ["secret"]}),
        415: server.post("/detect", content="secret"),
        403: server.post("/detect", json={"text": "secret"}, headers={"host": "rebound.example"}),
    }
    assert [response.status_code for response in responses.values()] == list(responses)
    assert not any("secret" in response.text for response in responses.values())
    assert server.post("/detect", content=b"[" * 100_000, headers=json_type).status_code == 422
    assert server.get("/health").json()["max_body_bytes"] == MAX_BODY_BYTES
    assert "text" in str(server.get("/openapi.json").json()["paths"]["/detect"]["post"]["requestBody"])


def test_off_loopback_needs_a_token_and_gives_limited_verdicts_alone(detector, document):
    with pytest.raises(WatermarkError, match="needs a token"):
        Access.for_host("0.0.0.0", None, None, None)
    assert Access.for_host("0.0.0.0", TOKEN, None, None).rate_limit == 60
    with TestClient(create_app(Panel([detector]), Access.for_host("0.0.0.0", TOKEN, None, 2))) as client:
        wrong, first, _, third = (
            client.post("/detect", json={"text": document.text}, headers={"authorization": f"Bearer {token}"})
            for token in ("wrong", TOKEN, TOKEN, TOKEN)
        )
    assert (wrong.status_code, third.status_code) == (401, 429)
    assert [first.json()[name] for name in ("is_watermarked", "score", "p_value", "passages")] == [
        True,
        None,
        None,
        None,
    ]


def test_waiting_texts_share_a_batch_and_a_full_queue_refuses_at_once():
    batches, release = [], threading.Event()

    def detect(texts):
        batches.append(texts)
        release.wait(10)
        return [text.upper() for text in texts]

    async def scenario():
        batcher = Batcher(detect, max_waiting=2)
        worker, jobs = asyncio.create_task(batcher.work()), []
        for text in "abc":
            jobs.append(asyncio.create_task(batcher.submit(text)))
            await asyncio.sleep(0.02)
        with pytest.raises(asyncio.QueueFull):
            await batcher.submit("d")
        release.set()
        assert await asyncio.gather(*jobs) == ["A", "B", "C"]
        worker.cancel()

    with ThreadPoolExecutor(1) as own_thread:
        own_thread.submit(asyncio.run, scenario()).result()
    assert batches == [["a"], ["b", "c"]]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_the_page_highlights_the_passage_and_keeps_html_as_text(server, detector, document, tmp_path):
    text = "<img src=x onerror=\"document.title='run'\"><b>😀😀</b> " + document.text
    (passage,) = detector.detect(text)[0].passages
    (tmp_path / "short.txt").write_text("we the people")
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        page.goto(str(server.base_url))
        page.fill("#text", text)
        page.click("#check")
        expect(page.locator("#verdict")).to_have_text("Watermark found", timeout=30_000)
        assert page.text_content("mark") == text[passage.start : passage.end]
        assert page.text_content("#marked") == text
        assert page.locator("img, b").count() == 0
        page.set_input_files("#file", tmp_path / "short.txt")
        expect(page.locator("#verdict")).to_have_text("Too short to judge")
        assert "written by a person" in page.text_content("main")
    assert all(url.startswith(str(server.base_url)) for url in requested)
