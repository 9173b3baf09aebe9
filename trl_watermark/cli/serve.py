"""Serve a detector over HTTP, with a page for people."""

__lazy_modules__ = [
    "trl_watermark.detectors.panel",
    "trl_watermark.service.about",
    "trl_watermark.service.access",
    "trl_watermark.service.app",
    "trl_watermark.service.server",
]

import os
import socket
import sys
from pathlib import Path
from typing import Annotated

from trl_watermark.cli.flags import Also, DetectorArgument, Fpr, panel
from trl_watermark.detectors.panel import Panel
from trl_watermark.service.about import describe
from trl_watermark.service.access import TOKEN_VARIABLE, Access
from trl_watermark.service.app import create_app
from trl_watermark.service.server import server_for

EXAMPLES = ("trlwm serve run", "TRLWM_TOKEN=... trlwm serve release --host 0.0.0.0 --port 8080")

network, callers, page = panel("Address"), panel("What callers get"), panel("The page")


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
    names: Annotated[
        list[str] | None,
        page("--name", metavar="TEXT", help="The model's name (its card's). Repeat it for each --also."),
    ] = None,
    cards: Annotated[
        list[Path] | None,
        page(
            "--card",
            metavar="FILE",
            help="A detector card, for the model's name and figures (the one beside the detector).",
        ),
    ] = None,
) -> None:
    access = Access.for_host(host, os.environ.get(TOKEN_VARIABLE) or None, scores, rate_limit)
    # Bound first, so that a port in use shows before the model loads.
    with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sources = [detector, *(also or [])]
        models = describe(sources, fpr, cards or [], names or [])
        app = create_app(Panel.from_pretrained(sources), access, fpr, models)
        print(f"Serving on http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}", file=sys.stderr)
        server_for(app).run([listener])
