"""The texts that the benchmarks share: prompts, samples from plain `transformers`, and unmarked sets."""

import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import set_seed

from trl_watermark.data.readers import read_rows
from trl_watermark.models import load_causal_lm

PROMPT_TOKENS = 32
BATCH_SIZE = 104
DECODING = {
    "sampled": {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0},
    "nucleus": {"do_sample": True, "temperature": 0.7, "top_k": 0, "top_p": 0.9},
    "greedy": {"do_sample": False},
}


def cached(folder: Path, name: str, compute: Callable[[], Any]) -> Any:
    """A JSON value that is computed once, with `name` as its seed."""
    path = folder / f"{name}.json"
    if not path.exists():
        set_seed(sum(name.encode()))
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def shuffled_texts(path: Path) -> list[str]:
    texts = [row.text(("text", "completion", "chosen")) for row in read_rows(str(path))]
    random.Random(0).shuffle(texts)
    return texts


def generate(
    model_name: str, prompts: Path, decoding: str, count: int, length: int, cache: Path, seed: int = 0
) -> list[dict]:
    """Continuations of the openings of `prompts`, kept in `cache`. They may end before `length` tokens."""
    if not cache.exists():
        model, tokenizer = load_causal_lm(model_name)
        openings = (tokenizer(text[:1000]).input_ids[:PROMPT_TOKENS] for text in shuffled_texts(prompts)[: 2 * count])
        ids = torch.tensor([opening for opening in openings if len(opening) == PROMPT_TOKENS][:count])
        stop, rows = tokenizer.eos_token_id, []
        set_seed(seed)
        for batch in ids.to(model.device).split(BATCH_SIZE):
            options = {"max_new_tokens": length, "pad_token_id": stop, "use_cache": True, **DECODING[decoding]}
            for tokens in model.generate(batch, attention_mask=torch.ones_like(batch), **options).tolist():
                response = tokens[PROMPT_TOKENS:]
                response = response[: response.index(stop)] if stop in response else response
                text = tokenizer.decode(response, skip_special_tokens=True)
                rows.append({"prompt_ids": tokens[:PROMPT_TOKENS], "ids": response, "text": text})
        cache.parent.mkdir(parents=True, exist_ok=True)
        cache.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [row.fields for row in read_rows(str(cache))]
