"""The last look at what is about to become public."""

import base64
import mmap
from collections.abc import Iterable
from pathlib import Path

from trl_watermark.detectors.key import Key
from trl_watermark.errors import WatermarkError

VOCABULARY_NAMES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "tekken.json")


def require_no_leak(folder: Path, key: Key, token: str | None, local_paths: Iterable[Path]) -> None:
    hexadecimal = key.secret.hex().encode()
    encodings = [key.secret, hexadecimal, hexadecimal.upper(), base64.b64encode(key.secret).rstrip(b"=")]
    secrets = dict.fromkeys(encodings, "the key") | ({token.encode(): "your Hub token"} if token else {})
    # A path of one part, such as "/data", also occurs in ordinary text.
    paths = {str(path).encode(): "a local path" for path in map(Path.resolve, local_paths) if len(path.parts) > 2}
    for file in folder.rglob("*"):
        if not file.is_file() or not file.stat().st_size:
            continue
        with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
            for needle, what in (secrets if file.name in VOCABULARY_NAMES else secrets | paths).items():
                if content.find(needle) >= 0:
                    raise WatermarkError(f"Not released: {file.relative_to(folder)} contains {what}.")
