"""Flags that `mark` and `align` share."""

from pathlib import Path
from typing import Annotated

from trl_watermark.cli.flags import panel

watermark, saving = panel("The watermark"), panel("The run")

SameAs = Annotated[
    str | None,
    watermark(
        metavar="RUN",
        help="Continue this run's mark, so that its detector covers the new model too. 'none' adds a new mark "
        "(the mark whose detector lies beside the model, if any).",
    ),
]
KeyFile = Annotated[
    str | None, watermark(metavar="FILE", help="Reuse this key, or create it there (a new key, kept in RUN/detector).")
]
Output = Annotated[Path, saving(metavar="RUN", help="The run's folder.")]
Seed = Annotated[int | None, saving(metavar="N", help="Seeds sampling and data order, never the key.")]
