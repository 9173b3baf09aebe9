"""Running the app under uvicorn."""

import uvicorn
from fastapi import FastAPI

from trl_watermark.service.connections import ImpatientProtocol

SHUTDOWN_SECONDS = 5


def server_for(app: FastAPI) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http=ImpatientProtocol,
        ws="none",
        log_level="warning",
        access_log=False,  # A mistaken caller may put a text in the address.
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    return uvicorn.Server(config)
