"""Serve a detector over HTTP, with a page for people."""

__lazy_modules__ = [
    "trl_watermark.detectors.panel",
    "trl_watermark.service.access",
    "trl_watermark.service.app",
    "uvicorn",
]

import os
import socket
import sys
from typing import Annotated

import uvicorn

from trl_watermark.cli.flags import Also, DetectorArgument, Fpr, panel
from trl_watermark.detectors.panel import Panel
from trl_watermark.service.access import TOKEN_VARIABLE, Access
from trl_watermark.service.app import create_app

EXAMPLES = ("trlwm serve run", "TRLWM_TOKEN=... trlwm serve release --host 0.0.0.0 --port 8080")

network, callers = panel("Address"), panel("What callers get")


def run(
    detector: DetectorArgument,
    also: Also = None,
    fpr: Fpr = 0.001,
    host: Annotated[
        str, network(metavar="ADDRESS", help="Anywhere but loopback needs a token in TRLWM_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, network(metavar="N", min=0, max=65535, help="0 takes a free one.")] = 8000,
    scores: Annotated[
        bool | None, callers("--scores/--no-scores", help="Give scores and passages (only on loopback).")
    ] = None,
    rate_limit: Annotated[
        int | None, callers(metavar="N", help="Texts a minute, or 0 for any (60, but 0 on loopback with scores).")
    ] = None,
) -> None:
    access = Access.for_host(host, os.environ.get(TOKEN_VARIABLE) or None, scores, rate_limit)
    # Bound first, so that a port in use shows before the model loads.
    with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        app = create_app(Panel.from_pretrained([detector, *(also or [])]), access, fpr)
        print(f"Serving on http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}", file=sys.stderr)
        # No access log: a mistaken caller may put a text in the address.
        uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False)).run([listener])
