"""Keeps what an evaluation has generated and scored, so that a long one can resume and a later one can build on it."""

import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from transformers import set_seed

from trl_watermark.files import Format

logger = logging.getLogger(__name__)

CACHE_FORMAT = Format("evaluation-cache", 1)
CHUNK_TEXTS = 128  # The most work that an interruption loses.


class Cache:
    """`scope` names the weights and the detector, which every entry depends on."""

    def __init__(self, folder: Path, scope: Any) -> None:
        self.folder = folder
        self.scope = scope

    def get(self, description: str, inputs: Any, compute: Callable[[], Any]) -> Any:
        """The stored JSON value for these inputs, or else `compute`'s. They seed it, so resuming changes nothing."""
        digest = hashlib.sha256(json.dumps([self.scope, description, inputs]).encode()).hexdigest()
        path = self.folder / f"{digest[:32]}.json"
        if not path.exists():
            logger.info("%s", description)
            set_seed(int(digest[:8], 16))
            CACHE_FORMAT.write(path, {"description": description, "value": compute()})
        return CACHE_FORMAT.read(path)["value"]

    def for_each(
        self, description: str, inputs: Any, items: Sequence[Any], compute: Callable[[Sequence[Any]], list[Any]]
    ) -> list[Any]:
        """One value for each item, stored by the chunk, so that a longer list reuses the work on a shorter one."""
        values = []
        for start in range(0, len(items), CHUNK_TEXTS):
            chunk = items[start : start + CHUNK_TEXTS]
            values += self.get(f"{description}, from text {start + 1}", [inputs, chunk], partial(compute, chunk))
        return values
