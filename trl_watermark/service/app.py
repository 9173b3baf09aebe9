"""The routes. No text is stored or logged."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from importlib.metadata import version
from importlib.resources import files
from itertools import count
from pathlib import PurePath
from typing import Any

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.security import HTTPBearer
from pydantic import BaseModel, ValidationError

from trl_watermark.data.copies import NearCopies
from trl_watermark.detectors.base import DEFAULT_FPR, Detection
from trl_watermark.detectors.panel import Panel
from trl_watermark.errors import WatermarkError
from trl_watermark.service.about import MarkedModel
from trl_watermark.service.access import Access
from trl_watermark.service.connections import read_body, while_connected
from trl_watermark.service.extraction import Document
from trl_watermark.service.judging import LanePanel, disclosed
from trl_watermark.service.lanes import Lanes
from trl_watermark.service.schema import About, Answer, Copies, Flagged, Health, Query
from trl_watermark.service.uploads import MAX_FILE_BYTES, Uploads

MAX_BODY_BYTES = 2**20
JSON, BYTES = "application/json", "application/octet-stream"
PAGE_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def create_app(panel: Panel, access: Access, fpr: float = DEFAULT_FPR, models: Sequence[MarkedModel] = ()) -> FastAPI:
    panel.detect(["A first text warms the detector up, and shows a bad fpr before any caller does."], fpr)
    lanes, uploads = Lanes(lambda: LanePanel(panel, fpr, access.shows_scores)), Uploads()
    described = {model.detector_id: model for model in reversed(models)}

    @asynccontextmanager
    async def working(_: FastAPI) -> AsyncIterator[None]:
        worker = asyncio.create_task(lanes.work())
        yield
        worker.cancel()

    async def authorize(request: Request, _: Any = Depends(HTTPBearer(auto_error=False))) -> None:  # noqa: B008
        access.authorize(request.url.hostname or "", request.headers.get("authorization", ""))

    app = FastAPI(
        title="trl-watermark",
        version=version("trl-watermark"),
        lifespan=working,
        docs_url=None,  # FastAPI's documentation pages load scripts from elsewhere.
        redoc_url=None,
        servers=[{"url": "."}],  # Every address is relative, so that a proxy may add a prefix.
        redirect_slashes=False,
    )

    @app.post("/detect", openapi_extra=_body(JSON, Query.model_json_schema()), dependencies=[Depends(authorize)])
    async def detect(request: Request) -> Answer:
        """LanePanel one text. 413 is a body past the limit, 429 the rate limit, and 503 a full queue."""
        query = _parsed(Query, await read_body(request, JSON, MAX_BODY_BYTES))
        access.count_request()
        result = disclosed(await while_connected(request, _judged(lanes, query)), access.shows_scores)
        digest = hashlib.sha256(query.text.encode()).hexdigest()
        result |= {"id": query.id, "fpr": fpr, "text_sha256": digest, "checked_at": datetime.now(UTC)}
        return Answer(**result)

    @app.post("/read", openapi_extra=_body(BYTES, {}), dependencies=[Depends(authorize)])
    async def read(request: Request, suffix: str, column: str | None = None) -> Document:
        """The texts in the file that is the body, for /detect. `suffix` is the end of its name, such as `.docx`."""
        with uploads.place():
            content = await read_body(request, BYTES, MAX_FILE_BYTES)
            return await while_connected(request, uploads.extract(content, suffix, column))

    @app.post("/copies", openapi_extra=_body(JSON, Flagged.model_json_schema()), dependencies=[Depends(authorize)])
    async def copies(request: Request) -> Copies:
        """Which texts are near-copies, and so one piece of evidence. The detector has no part in this."""
        with uploads.place():
            texts, seen = _parsed(Flagged, await read_body(request, JSON, MAX_BODY_BYTES)).texts, NearCopies()
            originals = await asyncio.to_thread(list, map(seen.original_of, count(), texts))
        return Copies.model_validate({"originals": originals})

    @app.get("/about")
    async def about() -> About:
        return About(
            models=[described.get(name) or MarkedModel(detector_id=name) for name in panel.detectors],
            fpr=fpr,
            needs_token=access.token is not None,
            reads_prompts=any(detector.reads_prompts for detector in panel.detectors.values()),
            max_body_bytes=MAX_BODY_BYTES,
            max_file_bytes=MAX_FILE_BYTES,
        )

    @app.get("/health")
    async def health() -> Health:
        return Health(
            detector_ids=list(panel.detectors), needs_token=access.token is not None, max_body_bytes=MAX_BODY_BYTES
        )

    _add_page(app)
    return app


def _add_page(app: FastAPI) -> None:
    parts = {
        "/" if file.name == "page.html" else f"/{file.name}": (file.read_bytes(), media_type)
        for file in files(f"{__package__}.page").iterdir()
        if (media_type := PAGE_TYPES.get(PurePath(file.name).suffix))
    }

    async def page(request: Request) -> Response:
        content, media_type = parts[request.scope["route"].path]
        return Response(content, media_type=media_type, headers=PAGE_HEADERS)

    for path in parts:
        app.add_api_route(path, page, include_in_schema=False)


def _body(media_type: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": {media_type: {"schema": schema}}}}


def _parsed[T: BaseModel](model: type[T], body: bytes) -> T:
    try:
        return model.model_validate_json(body)
    except ValidationError as error:
        problem = error.errors()[0]
        raise HTTPException(422, f"{'.'.join(map(str, problem['loc'][:1])) or 'body'}: {problem['msg']}") from None


async def _judged(lanes: Lanes, query: Query) -> Detection:
    try:
        return await lanes.submit(query.text, query.prompt)
    except asyncio.QueueFull:
        raise HTTPException(503, "The queue is full. Try again shortly.", {"Retry-After": "5"}) from None
    except WatermarkError as error:
        raise HTTPException(422, str(error)) from None
    except Exception as error:  # It is logged, so only its kind is kept: its message may quote a text.
        raise RuntimeError(f"Detection failed with {type(error).__name__}.") from None
