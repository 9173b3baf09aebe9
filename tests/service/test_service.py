"""The API, with `trlwm serve` as a real process on loopback."""

import hashlib
import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx2
import psutil
import pytest
from fastapi.testclient import TestClient
from tiny import texts_of, trlwm

from trl_watermark import Detector, Panel, WatermarkError
from trl_watermark.service import connections, uploads
from trl_watermark.service.access import Access
from trl_watermark.service.app import MAX_BODY_BYTES, create_app

TOKEN = "a-token-of-some-length"
AS_FILE = {"content-type": "application/octet-stream"}


@contextmanager
def serving(run):
    environment = {name: value for name, value in os.environ.items() if name != "TRLWM_TOKEN"}
    command = [sys.executable, "-m", "trl_watermark", "serve", run, "--port", "0", "--name", "Tiny Writer"]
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


def test_the_models_name_and_the_runs_figures_are_public_and_no_path_is(server, run, detector):
    response = server.get("/about")
    assert [(model["name"], model["detector_id"]) for model in response.json()["models"]] == [
        ("Tiny Writer", detector.id)
    ]
    assert response.json()["models"][0]["detection_by_length"][0]["num_tokens"] == 32
    assert str(run.parent) not in response.text


def test_a_table_is_read_into_texts_with_their_prompts(server):
    def read(content, **query):
        return server.post("/read", content=content, params=query, headers=AS_FILE)

    table = "id;Post;prompt\r\n7;café au lait;Why?\r\n;we the people;\r\n".encode("cp1252")
    found = read(table, suffix=".csv", column="post").json()
    assert found["sha256"] == hashlib.sha256(table).hexdigest()
    assert [(row["id"], row["text"], row["prompt"]) for row in found["texts"]] == [
        ("7", "café au lait", "Why?"),
        ("(file).csv:2", "we the people", None),
    ]
    assert "'post'" in read(table, suffix=".csv").json()["detail"]
    assert "1,000 rows" in read(b'{"text": "we"}\n' * 1001, suffix=".jsonl").json()["detail"]
    assert read(b'{"text": "half \\ud83d"}', suffix=".jsonl").json()["texts"][0]["text"] == "half ?"
    assert read(b"we", suffix="/../a.txt").status_code == 422
    assert server.post("/read?suffix=.txt", content=b"we", headers={"content-type": "text/plain"}).status_code == 415
    assert server.post("/read?suffix=.txt", content=b"we", headers=AS_FILE | {"host": "a.example"}).status_code == 403


def test_the_prompt_reaches_the_detector(serve, prompts_seen):
    service = serve()
    prompts = ["we", [{"role": "user", "content": "we"}], None, [{"content": "no role"}]]
    statuses = [service.http.post("/detect", json={"text": "the people", "prompt": p}).status_code for p in prompts]
    assert (statuses, prompts_seen) == ([200, 200, 200, 422], prompts)


def test_withheld_scores_dont_show_which_detector_came_closest(serve, detector, base_model):
    other = Detector.from_pretrained(Path(__file__).parents[1] / "fixtures/keyed-1")
    texts = [text.replace(" ", ", ", 9) for text in texts_of(base_model, 12, 64)]
    closest = Panel([detector, other]).detect(texts, 1e-9)
    assert {result.detector_id for result in closest} == {detector.id, other.id}
    service = serve(Access(shows_scores=False), detectors=[detector, other], fpr=1e-9)
    answers = [service.http.post("/detect", json={"text": text}).json() for text in texts]
    assert {answer["detector_id"] for answer in answers} == {detector.id}
    counts = [answer["num_scored_tokens"] for answer in answers]
    assert len({count - own.num_scored_tokens for count, own in zip(counts, detector.detect(texts), strict=True)}) == 1


def request_of(service, path, media_type, body, length=None):
    """A connection on which this much of a request has been sent."""
    connection = socket.create_connection(("127.0.0.1", service.port), timeout=30)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: {media_type}\r\n"
    connection.sendall(f"{head}Content-Length: {length or len(body)}\r\n\r\n".encode() + body)
    return connection


def until_closed(connection):
    with connection, connection.makefile("rb") as stream:
        return stream.read()


def test_a_short_text_passes_a_long_one_whose_sender_then_leaves(serve, hold):
    service = serve()
    with request_of(service, "/detect", "application/json", json.dumps({"text": "hold " * 200_000}).encode()):
        assert hold.started.wait(30)
        assert service.http.post("/detect", json={"text": "we the people"}).json()["verdict"] == "too_short"
        assert not hold.dropped.is_set()
    assert hold.dropped.wait(30)


def test_stopping_the_service_answers_those_who_wait(serve, hold):
    service = serve()
    service.server.config.timeout_graceful_shutdown = 0
    waiting = request_of(service, "/detect", "application/json", b'{"text": "hold"}')
    assert hold.started.wait(30)
    service.stop()
    assert until_closed(waiting).startswith(b"HTTP/1.1 503")
    assert hold.dropped.wait(30)


def test_stalled_uploads_and_headers_time_out(serve, monkeypatch):
    monkeypatch.setattr(connections, "SILENCE_SECONDS", 0.5)
    service = serve()
    bodies = [
        request_of(service, "/detect", "application/json", b'{"text": "we', length=99),
        request_of(service, "/read?suffix=.txt", "application/octet-stream", b"we", length=99),
    ]
    silent, half = (socket.create_connection(("127.0.0.1", service.port), timeout=30) for _ in range(2))
    half.sendall(b"POST /detect HTTP/1.1\r\nHost: loc")
    assert [until_closed(connection)[:12] for connection in bodies] == [b"HTTP/1.1 408"] * 2
    assert until_closed(silent) == until_closed(half) == b""
    monkeypatch.setattr(connections, "SILENCE_SECONDS", 60)
    monkeypatch.setattr(connections, "UPLOAD_SECONDS", 0.1)
    assert b" 408 " in until_closed(request_of(service, "/detect", "application/json", b"{", length=99))


def test_a_files_reader_is_killed_when_its_caller_leaves_or_its_time_is_up(serve, monkeypatch, tmp_path):
    stuck = ("sh", "-c", f"echo $$ > {tmp_path}/draft; mv {tmp_path}/draft {tmp_path}/pid; exec sleep 60")
    monkeypatch.setattr(uploads, "COMMAND", stuck)
    monkeypatch.setattr(uploads, "MAX_HELD", 1)
    service = serve()

    def soon(condition):
        return any(condition() or time.sleep(0.02) for _ in range(1000))

    def upload():
        return service.http.post("/read?suffix=.pdf", content=b"%PDF", headers=AS_FILE)

    with request_of(service, "/read?suffix=.pdf", "application/octet-stream", b"%PDF"):
        assert soon((tmp_path / "pid").exists)
        assert upload().status_code == 503
    assert soon(lambda: not psutil.pid_exists(int((tmp_path / "pid").read_text())))
    monkeypatch.setattr(uploads, "READING_SECONDS", 0.1)
    assert soon(lambda: "seconds to read" in upload().text)
