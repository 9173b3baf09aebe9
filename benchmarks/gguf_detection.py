"""Detection of the answers that llama.cpp writes from GGUF files of a marked chat model."""

import argparse
import socket
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
from answers import SHORT_TOKENS, held_out_questions

from trl_watermark import Detector
from trl_watermark.evaluation.detection import detection_of_openings
from trl_watermark.evaluation.figures import table

SLOTS = 16
CHAT = {"temperature": 0.7, "top_p": 0.9, "top_k": 0, "min_p": 0, "samplers": ["temperature", "top_p"]}


@contextmanager
def llama_server(model: Path) -> Iterator[httpx2.Client]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["llama-server", "-m", model, "--host", "127.0.0.1", "--port", port, "-np", SLOTS, "-c", 256 * SLOTS]
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        with httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client:
            for _ in range(120):
                with suppress(httpx2.ConnectError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.5)
            yield client
    finally:
        process.terminate()
        process.wait()


def answer(client: httpx2.Client, questions: list[str]) -> list[str]:
    def request(seed: int, question: str) -> str:
        body = {"messages": [{"role": "user", "content": question}], "seed": seed, "max_tokens": SHORT_TOKENS + 2}
        reply = client.post("/v1/chat/completions", json=body | CHAT).raise_for_status().json()
        return reply["choices"][0]["message"]["content"]

    with ThreadPoolExecutor(SLOTS) as pool:
        return list(pool.map(request, range(len(questions)), questions))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detector")
    parser.add_argument("models", nargs="+", type=Path, help="GGUF files")
    parser.add_argument("--questions", type=Path, required=True, help="Dolly's rows, with 'prompt' and 'completion'")
    parser.add_argument("--count", type=int, default=48, help="questions")
    args = parser.parse_args()

    detector = Detector.from_pretrained(args.detector, dtype=None)
    for model in args.models:
        with llama_server(model) as client:
            texts = answer(client, held_out_questions(args.questions)[: args.count])
        print(model.name, table(detection_of_openings(detector, texts, detector.tokenizer, [SHORT_TOKENS])), sep="\n")


if __name__ == "__main__":
    main()
