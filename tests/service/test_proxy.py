"""Behind a real nginx, with the configuration that the manual gives."""

import json
import re
import shutil
import socket
import subprocess
import time
from http.client import HTTPConnection
from pathlib import Path

import httpx2
import pytest
from playwright.sync_api import expect

from trl_watermark.service.access import Access

NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
MANUAL = Path(__file__).parents[2] / "docs/serving.md"
TOKEN = "a-token-of-some-length"

pytestmark = pytest.mark.skipif(not NGINX, reason="needs nginx")


@pytest.fixture
def proxy(tmp_path):
    """Put nginx in front of a service, and return its port."""
    processes = []

    def start(service):
        (location,) = re.findall(r"```nginx\n(.*?)```", MANUAL.read_text(), re.DOTALL)
        assert location.count(":8000") == 1
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        (tmp_path / "nginx.conf").write_text(
            "daemon off; master_process off; pid nginx.pid; error_log error.log warn; events {} "
            f"http {{ access_log access.log; {' '.join(f'{kind}_temp_path {kind};' for kind in kinds)} "
            f"server {{ listen 127.0.0.1:{port}; {location.replace(':8000', f':{service.port}')} }} }}"
        )
        processes.append(subprocess.Popen([NGINX, "-p", tmp_path, "-c", "nginx.conf", "-e", "error.log"]))
        while not (tmp_path / "nginx.pid").exists():
            assert processes[-1].poll() is None
            time.sleep(0.01)
        return port

    yield start
    for process in processes:
        process.terminate()
        process.wait()


def test_the_page_works_under_a_prefix_and_explains_a_stopped_service(page, serve, proxy, document, tmp_path):
    service = serve(Access(TOKEN, shows_scores=False))
    page.goto(f"http://127.0.0.1:{proxy(service)}/watermark")
    page.fill("#token", TOKEN)
    padded = f"<html><!-- {'pad ' * 600_000} --><p>{document.text}</p></html>"  # Past nginx's own limit of 1 MiB.
    page.set_input_files("#file", {"name": "jane-doe.html", "mimeType": "text/html", "buffer": padded.encode()})
    expect(page.locator(".status")).to_have_text("Watermark found")
    assert "temporary file" not in (tmp_path / "error.log").read_text()
    assert "jane" not in (tmp_path / "access.log").read_text()
    service.stop()
    page.click("#paste-tab")
    page.fill("#text", "we the people")
    page.click("#check")
    expect(page.locator("#result")).to_contain_text("isn't answering (error 502). Try again")
    assert page.input_value("#text") == "we the people"


def test_a_forgotten_token_keeps_outsiders_out_and_hanging_up_drops_the_work(serve, proxy, hold):
    port = proxy(serve())
    with httpx2.Client(base_url=f"http://127.0.0.1:{port}/watermark", trust_env=False) as http:
        assert http.post("/detect", json={"text": "we"}, headers={"host": "checks.example"}).status_code == 403
        assert http.post("/detect", json={"text": "we"}).status_code == 200
    caller = HTTPConnection("127.0.0.1", port)
    caller.request("POST", "/watermark/detect", json.dumps({"text": "hold"}), {"Content-Type": "application/json"})
    assert hold.started.wait(30)
    caller.close()
    assert hold.dropped.wait(30)
