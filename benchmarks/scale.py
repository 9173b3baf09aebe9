"""Time and peak memory of each command, at one size and at ten times that size.

Give it a run on a tiny model: the backbone's cost is linear, and would hide any growth in the rest.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from texts import shuffled_texts

# A process inherits its parent's peak memory, so a small parent stands between this one and the command.
METER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss / 1e6:.2f} GB", end="")
"""


def cost(arguments: list[object]) -> str:
    command = [sys.executable, "-c", METER, sys.executable, "-m", "trl_watermark", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def jobs(run: Path, words: list[str], factor: int, folder: Path) -> Iterator[tuple[str, list[object]]]:
    stream = cycle(words)
    (folder / "document.txt").write_text(" ".join(islice(stream, 100_000 * factor)))
    yield f"detect, {100_000 * factor:,} words", ["detect", run, folder / "document.txt"]
    with (folder / "rows.jsonl").open("w") as rows:
        rows.writelines(json.dumps({"text": " ".join(islice(stream, 24))}) + "\n" for _ in range(10_000 * factor))
    yield f"detect, {10_000 * factor:,} rows", ["detect", run, folder / "rows.jsonl", "--json"]
    (folder / "suite.yaml").write_text(json.dumps({"other_models": [], "texts": 16 * factor}))
    evaluate = ["evaluate", run, "--recipe", folder / "suite.yaml", "--output", folder / "evaluation"]
    yield f"evaluate, {16 * factor} texts", evaluate
    rivals = [f"--baseline={name}" for name in ("exp", "its", "synthid")]
    yield f"adding EXP, ITS and SynthID, {16 * factor} texts", [*evaluate, *rivals]
    release = ["release", run, "--to", folder / "release", "--other-model", run / "detector/backbone"]
    yield f"release, {32 * factor} texts", [*release, "--texts", 32 * factor]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--human", type=Path, required=True, help="books, with a 'text' column")
    args = parser.parse_args()
    words = " ".join(shuffled_texts(args.human)).split()[:2_400_000]
    print(f"start-up: {cost(['detect', args.run, '--text', 'one'])}", flush=True)
    for factor in (1, 10):
        with TemporaryDirectory() as folder:
            for name, arguments in jobs(args.run, words, factor, Path(folder)):
                print(f"{name}: {cost(arguments)}", flush=True)


if __name__ == "__main__":
    main()
