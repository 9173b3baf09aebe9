"""How long `trlwm serve` takes over a short text, idle and while it reads one of 1 MiB.

    python benchmarks/service.py RUN

Idle and busy spells take turns, so that a change in the machine's load falls on both. In each busy spell a new long
text is sent, short ones are timed from that moment on, and then its sender hangs up.
"""

import argparse
import asyncio
import json
import random
import subprocess
import sys
import time
from statistics import median

import httpx2
import psutil

from trl_watermark.data.corpus import corpus_passages
from trl_watermark.service.app import MAX_BODY_BYTES


def longest_body() -> bytes:
    words = " ".join(corpus_passages("train", 4000, 64)).encode("ascii", "ignore").decode().replace('"', "").split()
    text = " ".join(words)[: MAX_BODY_BYTES - len('{"text": ""}')]
    body = json.dumps({"text": text}).encode()
    assert len(body) == MAX_BODY_BYTES
    return body


async def measure(address: str, server: psutil.Process, args: argparse.Namespace) -> None:
    long, short = longest_body(), " ".join(corpus_passages("held_out", 1, 2 * args.words)[0].split()[: args.words])
    times: dict[str, list[float]] = {"idle": [], "as the long text arrives": [], "while it is read": []}
    wasted = []
    async with httpx2.AsyncClient(base_url=address, timeout=None, trust_env=False) as http:

        async def timed(name: str) -> None:
            await asyncio.sleep(random.uniform(0.1, args.gap))
            start = time.perf_counter()
            (await http.post("/detect", json={"text": short})).raise_for_status()
            times[name].append(time.perf_counter() - start)

        for _ in range(args.rounds):
            for _ in range(args.texts):
                await timed("idle")
            sender = asyncio.create_task(
                http.post("/detect", content=long, headers={"Content-Type": "application/json"})
            )
            await timed("as the long text arrives")
            for _ in range(args.texts):
                await timed("while it is read")
            if not sender.cancel():
                raise SystemExit("The long text was finished before the short ones. Lower --texts or --gap.")
            before = sum(server.cpu_times()[:2])
            await asyncio.sleep(3)
            wasted.append(sum(server.cpu_times()[:2]) - before)
    idle = median(times["idle"])
    for name, values in times.items():
        middle, worst = (f"{value:.2f} s ({value / idle:.1f}×)" for value in (median(values), max(values)))
        print(f"{name:25} n={len(values):3}  median {middle}  worst {worst}")
    print(f"CPU time in the 3 s after its sender left: at most {max(wasted):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("--words", type=int, default=100, help="in the short text")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--texts", type=int, default=6, help="short ones in each spell")
    parser.add_argument("--gap", type=float, default=1.5, help="most seconds between them")
    args = parser.parse_args()
    random.seed(0)
    command = [sys.executable, "-m", "trl_watermark", "serve", args.run, "--port", "0"]
    server = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    try:
        address = next(line for line in server.stderr if line.startswith("Serving on")).split()[-1]
        asyncio.run(measure(address, psutil.Process(server.pid), args))
    finally:
        server.terminate()


if __name__ == "__main__":
    main()
