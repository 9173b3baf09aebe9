"""The command line of the benchmarks that run named studies on one run."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

FIRST_TEST_ITEM = 300  # The mark's settings were chosen on the tasks' items before it.


def held_out_items(count: int) -> slice:
    return slice(FIRST_TEST_ITEM, FIRST_TEST_ITEM + count)


def run_studies(
    parser: argparse.ArgumentParser, prepare: Callable[[argparse.Namespace], Any], studies: Sequence[Callable]
) -> None:
    """`parser` has the benchmark's own flags. Each chosen study gets what `prepare` makes of the arguments."""
    by_name = {study.__name__: study for study in studies}
    parser.add_argument("run", type=Path)
    parser.add_argument("studies", nargs="+", choices=by_name)
    parser.add_argument("--tasks", type=Path, required=True, help="items, as `trlwm evaluate --task` takes them")
    parser.add_argument("--items", type=int, default=300, help="of each task")
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--judge", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    args = parser.parse_args()
    prepared = prepare(args)
    for name in args.studies:
        by_name[name](prepared)
