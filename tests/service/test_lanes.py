"""The order in which texts are read. Events decide each outcome, and no speed does."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from trl_watermark.service import lanes
from trl_watermark.service.lanes import LANE_LIMITS, Lanes

LONG = "long" * LANE_LIMITS[-1]


class Reader:
    """Computes on a text until it is released, and counts its steps."""

    def __init__(self, *held):
        self.releases = {text: threading.Event() for text in held}
        self.steps, self.batches = dict.fromkeys(held, 0), []

    def __call__(self, texts, prompts):
        self.batches.append(texts)
        for text in self.releases.keys() & texts:
            while not self.releases[text].wait(0.001):
                torch.zeros(1)
                self.steps[text] += 1
        if "bad" in texts:
            raise ValueError
        return [text.upper() for text in texts]

    async def advances(self, text, steps=3):
        wanted = self.steps[text] + steps
        while self.steps[text] < wanted:
            await asyncio.sleep(0.002)


def play(reader, scenario):
    async def main():
        queue = Lanes(lambda: reader)
        worker = asyncio.create_task(queue.work())
        try:
            await asyncio.wait_for(scenario(lambda text: asyncio.create_task(queue.submit(text))), 20)
        finally:
            worker.cancel()
            for release in reader.releases.values():
                release.set()

    with ThreadPoolExecutor(1) as own_thread:  # Playwright may have a loop running in this one.
        own_thread.submit(asyncio.run, main()).result()


def test_a_long_text_stands_still_for_a_short_one_and_then_goes_on(monkeypatch):
    monkeypatch.setattr(lanes, "PATIENCE_SECONDS", 60)
    reader = Reader(LONG, "short")

    async def scenario(submit):
        long = submit(LONG)
        await reader.advances(LONG)
        short = submit("short")
        await reader.advances("short")
        before = reader.steps[LONG]
        await reader.advances("short", 30)
        assert reader.steps[LONG] <= before + 1
        reader.releases["short"].set()
        assert await short == "SHORT"
        await reader.advances(LONG)
        reader.releases[LONG].set()
        assert await long == LONG.upper()

    play(reader, scenario)


def test_endless_short_work_doesnt_starve_a_long_text(monkeypatch):
    monkeypatch.setattr(lanes, "PATIENCE_SECONDS", 0.05)
    reader = Reader("short")

    async def scenario(submit):
        short = submit("short")
        await reader.advances("short")
        assert await submit(LONG) == LONG.upper()
        assert not short.done()

    play(reader, scenario)


def test_abandoned_texts_are_dropped_whether_waiting_or_half_read():
    reader = Reader("first")

    async def scenario(submit):
        first = submit("first")
        await reader.advances("first")
        second, third = submit("second"), submit("third")
        await asyncio.sleep(0)
        second.cancel()
        first.cancel()
        assert await third == "THIRD"

    play(reader, scenario)
    assert reader.batches == [["first"], ["third"]]


def test_waiting_texts_share_a_batch_fail_alone_and_fill_only_their_own_lane(monkeypatch):
    monkeypatch.setattr(lanes, "MAX_WAITING", 2)
    reader = Reader("a")

    async def scenario(submit):
        first = submit("a")
        await reader.advances("a")
        good, bad, long = submit("b"), submit("bad"), submit(LONG)
        with pytest.raises(asyncio.QueueFull):
            await submit("c")
        reader.releases["a"].set()
        assert await asyncio.gather(first, good, long) == ["A", "B", LONG.upper()]
        with pytest.raises(ValueError):
            await bad

    play(reader, scenario)
    assert reader.batches[:2] == [["a"], ["b", "bad"]]
