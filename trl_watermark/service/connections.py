"""Limits on what one caller's connection can hold: memory, time, and work that it no longer waits for."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect
from uvicorn.protocols.http.h11_impl import H11Protocol

SILENCE_SECONDS = 20.0
UPLOAD_SECONDS = 300.0
CALLER_LEFT = 499  # Nobody receives it.


async def read_body(request: Request, media_type: str, limit: int) -> bytes:
    """Read here, since FastAPI would take a body of any size before the token is checked, and echo it in errors."""
    # Neither type that is asked for can be sent by another site's page without the browser asking first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != media_type:
        raise HTTPException(415, f"Send the body as {media_type}.")
    too_large = HTTPException(413, f"The body is larger than the limit of {limit:,} bytes.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body, loop = bytearray(), asyncio.get_running_loop()
    try:
        async with asyncio.timeout(UPLOAD_SECONDS), asyncio.timeout(SILENCE_SECONDS) as silence:
            async for chunk in request.stream():
                silence.reschedule(loop.time() + SILENCE_SECONDS)
                body += chunk
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        raise HTTPException(408, "The upload stalled, or took too long.", {"Connection": "close"}) from None
    except ClientDisconnect:
        raise HTTPException(CALLER_LEFT) from None
    return bytes(body)


async def while_connected[T](request: Request, work: Coroutine[Any, Any, T]) -> T:
    """Await `work`, and cancel it if the caller leaves. The body must have been read."""
    task, leaving = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, leaving], return_when=asyncio.FIRST_COMPLETED)
    except asyncio.CancelledError:
        raise HTTPException(503, "The service is stopping.") from None
    finally:
        task.cancel()
        leaving.cancel()
    if not task.done():
        raise HTTPException(CALLER_LEFT)
    return task.result()


class ImpatientProtocol(H11Protocol):
    """uvicorn closes a silent connection only straight after an answer, so half a header would be held for ever."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._close_if_silent()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)  # It cancels the timer.
        self._close_if_silent()

    def _close_if_silent(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.timeout_keep_alive_task = self.loop.call_later(SILENCE_SECONDS, self.transport.close)
