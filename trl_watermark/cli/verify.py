"""Check that released weights, their card and a detector belong together."""

__lazy_modules__ = ["trl_watermark.detectors.storage", "trl_watermark.models", "trl_watermark.release.verify"]

from typing import Annotated

from typer import Argument, Option

from trl_watermark.detectors.storage import locate
from trl_watermark.errors import printable
from trl_watermark.models import local_copy
from trl_watermark.release.verify import verify

EXAMPLES = ("trlwm verify release", "trlwm verify OWNER/NAME --detector run/detector")


def run(
    release: Annotated[str, Argument(metavar="DIR", help="A release's folder, its model folder, or its Hub id.")],
    named: Annotated[
        str | None,
        Option("--detector", metavar="DIR", help="A detector's folder or Hub id (DIR/detector, if it exists)."),
    ] = None,
) -> None:
    folder = local_copy(release)
    model = folder / "model" if (folder / "model").is_dir() else folder
    detector = named or (folder / "detector" if (folder / "detector").exists() else None)
    card = verify(model, detector and locate(detector))
    print(f"The model's {len(card.files)} files match the card of {printable(card.released_at)}.")
    if detector:
        print(f"The detector is the card's, {card.detector.id}, and its key matches the commitment.")
    else:
        print("The detector and its key were not checked. Name them with --detector.")
