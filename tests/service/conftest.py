"""The service on a real port, with a real detector that a test can hold still."""

import shutil
import socket
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import httpx2
import pytest
import torch
from playwright.sync_api import expect, sync_playwright

from trl_watermark import Panel
from trl_watermark.service.access import Access
from trl_watermark.service.app import create_app
from trl_watermark.service.server import server_for


@contextmanager
def _serving(app, port=0):
    server = server_for(app)
    with socket.create_server(("127.0.0.1", port)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        port = listener.getsockname()[1]
        url = f"http://127.0.0.1:{port}"
        try:
            with httpx2.Client(base_url=url, trust_env=False, timeout=60) as http:
                yield SimpleNamespace(url=url, port=port, http=http, server=server)
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def serve(detector):
    """Start a service. It has a `url`, an `http` client and `stop`."""
    with ExitStack() as services:

        def start(access=None, models=(), detectors=(detector,), port=0, **options):
            own = services.enter_context(ExitStack())
            app = create_app(Panel(detectors), access or Access(), models=models, **options)
            service = own.enter_context(_serving(app, port))
            service.stop = own.close
            return service

        yield start


@pytest.fixture
def hold(monkeypatch):
    """A text that starts with "hold" keeps the detector computing until `release` is set."""
    events = SimpleNamespace(started=threading.Event(), release=threading.Event(), dropped=threading.Event())
    detect = Panel.detect

    def held(panel, texts, *arguments, **options):
        if any(text.startswith("hold") for text in texts):
            events.started.set()
            try:
                while not events.release.wait(0.01):
                    torch.zeros(1)
            except Exception:
                events.dropped.set()
                raise
        return detect(panel, texts, *arguments, **options)

    monkeypatch.setattr(Panel, "detect", held)
    yield events
    events.release.set()


@pytest.fixture
def prompts_seen(monkeypatch):
    """The prompts that reach the detector."""
    seen, detect = [], Panel.detect

    def watched(panel, *arguments, prompts=None):
        seen.extend(prompts or [])
        return detect(panel, *arguments, prompts=prompts)

    monkeypatch.setattr(Panel, "detect", watched)
    return seen


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def page(browser):
    """Any error in the page's scripts fails the test."""
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert errors == []
