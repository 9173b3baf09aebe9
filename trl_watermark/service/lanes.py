"""Short texts pass long ones, and work that nobody waits for is dropped.

Texts are sorted into lanes by length. Each lane reads in its own thread, and stands still while a lane of shorter
texts is busy. It can stop before any torch operation, so a detector needs no code for this.
"""

import asyncio
import threading
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from torch.overrides import TorchFunctionMode

from trl_watermark.detectors.base import Detection

LANE_LIMITS = (2_000, 16_000, 128_000)  # Characters. The last lane takes the rest.
MAX_WAITING = 128  # In each lane.
MAX_BATCH_TEXTS = 32
MAX_BATCH_CHARACTERS = 8_000
# After standing still for this long a lane reads alongside the others for a while, so that none starves.
PATIENCE_SECONDS, TURN_SECONDS = 8.0, 2.0

type Detect = Callable[[list[str], list[Any]], list[Detection]]  # From texts and their prompts.


@dataclass(eq=False)
class _Job:
    text: str
    prompt: Any
    size: int
    result: "asyncio.Future[Detection]"


class Lanes:
    def __init__(self, make_detect: Callable[[], Detect]) -> None:
        """`make_detect` is called for each lane. What it returns must be safe to run beside the others."""
        self._lanes: list[_Lane] = []
        for _ in range(len(LANE_LIMITS) + 1):
            self._lanes.append(_Lane(make_detect(), [lane.is_idle for lane in self._lanes]))

    async def submit(self, text: str, prompt: Any = None) -> Detection:
        """Raises `asyncio.QueueFull` at once if there is no room. Cancel it to drop the work."""
        job = _Job(text, prompt, len(text) + len(str(prompt or "")), asyncio.get_running_loop().create_future())
        return await self._lanes[bisect_left(LANE_LIMITS, job.size)].submit(job)

    async def work(self) -> None:
        await asyncio.gather(*(lane.work() for lane in self._lanes))


class _Lane:
    def __init__(self, detect: Detect, ahead: Sequence[threading.Event]) -> None:
        self.detect, self.ahead = detect, ahead
        self.is_idle = threading.Event()
        self.is_idle.set()
        self._waiting: deque[_Job] = deque()
        self._has_work = asyncio.Event()
        self._thread = ThreadPoolExecutor(1)

    async def submit(self, job: _Job) -> Detection:
        if len(self._waiting) >= MAX_WAITING:
            raise asyncio.QueueFull
        self._waiting.append(job)
        self.is_idle.clear()
        self._has_work.set()
        try:
            return await job.result
        finally:
            if job in self._waiting:
                self._waiting.remove(job)

    async def work(self) -> None:
        while await self._has_work.wait():
            while self._waiting:
                await self._answer(self._next_batch())
            self._has_work.clear()
            self.is_idle.set()

    def _next_batch(self) -> list[_Job]:
        jobs = [self._waiting.popleft()]
        while (
            self._waiting
            and len(jobs) < MAX_BATCH_TEXTS
            and sum(job.size for job in (*jobs, self._waiting[0])) <= MAX_BATCH_CHARACTERS
        ):
            jobs.append(self._waiting.popleft())
        return jobs

    async def _answer(self, jobs: list[_Job]) -> None:
        try:
            results = await asyncio.get_running_loop().run_in_executor(self._thread, self._read, jobs)
        except Exception as error:
            if len(jobs) > 1:  # One caller's bad input must not fail the others.
                for job in jobs:
                    await self._answer([job])
            elif not jobs[0].result.done():
                jobs[0].result.set_exception(error)
        else:
            for job, result in zip(jobs, results, strict=True):
                if not job.result.done():
                    job.result.set_result(result)

    def _read(self, jobs: list[_Job]) -> list[Detection]:
        with _GivingWay(self.ahead, lambda: all(job.result.done() for job in jobs)) as pauses:
            pauses.give_way()
            return self.detect([job.text for job in jobs], [job.prompt for job in jobs])


class _Abandoned(Exception):
    pass


class _GivingWay(TorchFunctionMode):
    """A mode sees the torch operations of its own thread alone."""

    def __init__(self, ahead: Sequence[threading.Event], is_abandoned: Callable[[], bool]) -> None:
        super().__init__()
        self.ahead, self.is_abandoned = ahead, is_abandoned
        self._turn_ends = 0.0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.give_way()
        return func(*args, **kwargs or {})

    def give_way(self) -> None:
        since = time.monotonic()
        while since > self._turn_ends and (busy := [lane for lane in self.ahead if not lane.is_set()]):
            if not busy[0].wait(since + PATIENCE_SECONDS - time.monotonic()):
                self._turn_ends = time.monotonic() + TURN_SECONDS
        if self.is_abandoned():
            raise _Abandoned
