"""Detection of text that llama.cpp generates from GGUF files of a release."""

import argparse
import socket
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
from printing import print_detection
from texts import shuffled_texts

from trl_watermark import Detector

SLOTS = 16
SAMPLERS = {"temperature 1": {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}, "llama.cpp's defaults": {}}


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


def complete(client: httpx2.Client, prompts: list[str], settings: dict) -> list[str]:
    def request(seed: int, prompt: str) -> str:
        body = {"prompt": prompt, "seed": seed, "ignore_eos": True, **settings}
        return client.post("/completion", json=body).raise_for_status().json()["content"]

    with ThreadPoolExecutor(SLOTS) as pool:
        return list(pool.map(request, range(len(prompts)), prompts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detector")
    parser.add_argument("models", nargs="+", type=Path, help="GGUF files")
    parser.add_argument("--prompts", type=Path, required=True, help="news articles, with a 'text' column")
    parser.add_argument("--texts", type=int, default=96)
    parser.add_argument("--tokens", type=int, default=128)
    args = parser.parse_args()

    detector = Detector.from_pretrained(args.detector, dtype=None)
    prompts = [" ".join(text.split()[:24]) for text in shuffled_texts(args.prompts)[: args.texts]]
    for model in args.models:
        with llama_server(model) as client:
            for name, sampler in SAMPLERS.items():
                texts = complete(client, prompts, {"n_predict": args.tokens, **sampler})
                print_detection(f"{model.name}, {name}", texts, detector)


if __name__ == "__main__":
    main()
