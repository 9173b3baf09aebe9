"""Each uploaded file is read by a process of its own, which can be killed: a parser may take for ever, or crash."""

import asyncio
import json
import re
import sys
from asyncio.subprocess import DEVNULL, PIPE
from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import HTTPException

from trl_watermark.service import extraction
from trl_watermark.service.extraction import Document

MAX_FILE_BYTES = 20 * 2**20
MAX_HELD, MAX_PROCESSES = 16, 4
READING_SECONDS = 60.0
# -P keeps the working folder off the import path.
COMMAND = (sys.executable, "-P", "-m", extraction.__name__)


class Uploads:
    def __init__(self) -> None:
        self._num_held = 0
        self._processes = asyncio.Semaphore(MAX_PROCESSES)

    @contextmanager
    def place(self) -> Iterator[None]:
        """Room for one file in memory."""
        if self._num_held >= MAX_HELD:
            raise HTTPException(503, "Too many files are being read. Try again shortly.", {"Retry-After": "5"})
        self._num_held += 1
        try:
            yield
        finally:
            self._num_held -= 1

    async def extract(self, content: bytes, suffix: str, column: str | None) -> Document:
        if not re.fullmatch(r"(\.[A-Za-z0-9]{1,12}){0,2}", suffix):
            raise HTTPException(422, "suffix must be the end of the file's name, such as .docx or .csv.gz.")
        async with self._processes:
            process = await asyncio.create_subprocess_exec(*COMMAND, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
            try:
                async with asyncio.timeout(READING_SECONDS):
                    output, _ = await process.communicate(json.dumps([suffix, column]).encode() + b"\n" + content)
            except TimeoutError:
                raise HTTPException(
                    422, f"The file takes over {READING_SECONDS:g} seconds to read. Split it."
                ) from None
            finally:
                if process.returncode is None:
                    process.kill()
                    await process.wait()
        if process.returncode == extraction.REFUSED:
            raise HTTPException(422, output.decode())
        if process.returncode:
            raise HTTPException(422, "The file can't be read. It may be damaged: save it again, or paste its text.")
        return Document.model_validate_json(output)
