"""Export a run's merged weights with a model card and a detector card, to a folder or to the Hub."""

__lazy_modules__ = [
    "trl_watermark.data.readers",
    "trl_watermark.release.export",
    "trl_watermark.release.publish",
    "trl_watermark.runs.folder",
    "trl_watermark.runs.foreign",
    "trl_watermark.runs.opening",
]

import shlex
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Option

from trl_watermark.cli.flags import RunArgument, exclusive, panel
from trl_watermark.data.readers import read_texts
from trl_watermark.errors import WatermarkError, printable
from trl_watermark.evaluation.names import source_names
from trl_watermark.release.export import DEFAULT_OTHER_MODEL, CardOptions
from trl_watermark.release.publish import Destination, plan, publish
from trl_watermark.runs.folder import Run
from trl_watermark.runs.foreign import foreign_subject
from trl_watermark.runs.opening import opened_subject

EXAMPLES = (
    "trlwm release run --to release --contact checks@example.org",
    "trlwm release run --repo OWNER/NAME --dry-run",
    "trlwm release merged-model --detector run --to release",
)

where, cards, figures = panel("Where to"), panel("The cards"), panel("The cards' figures")


def run(
    folder: RunArgument,
    detector: Annotated[
        str | None, Option(metavar="DIR", help="RUN is a model that other tools have changed, and this has its mark.")
    ] = None,
    to_folder: Annotated[
        Path | None, where("--to", metavar="DIR", help="Write DIR/model (public) and DIR/detector (private).")
    ] = None,
    repo: Annotated[str | None, where(metavar="OWNER/NAME", help="Publish the model and its cards on the Hub.")] = None,
    private: Annotated[bool, where("--private", help="Create the model's repository as a private one.")] = False,
    detector_repo: Annotated[
        str | None, where(metavar="OWNER/NAME", help="Also send the detector to this private repository.")
    ] = None,
    publish_detector: Annotated[
        bool, where("--publish-detector", help="Make it public: ANYONE can then forge or strip the mark.")
    ] = False,
    overwrite: Annotated[
        bool, where("--overwrite", help="Replace an earlier model there. A detector is never replaced.")
    ] = False,
    dry_run: Annotated[
        bool, where("--dry-run", help="List each file and where it would go, and change nothing.")
    ] = False,
    name: Annotated[
        str | None, cards(metavar="TEXT", help="The model's name in the cards (the destination's name).")
    ] = None,
    contact: Annotated[str | None, cards(metavar="TEXT", help="How people can get a text checked.")] = None,
    readme: Annotated[
        Path | None,
        cards(metavar="FILE", help="Your README, to add our section to (the model's or the destination's)."),
    ] = None,
    licence: Annotated[
        str | None, cards("--license", metavar="ID", help="A Hub licence id (the starting model's).")
    ] = None,
    texts: Annotated[
        int | None, figures(metavar="N", min=1, help="Texts for each figure (as in the run's own check).")
    ] = None,
    tokens: Annotated[
        int | None, figures(metavar="N", min=1, help="Most tokens in each text (as in the run's own check).")
    ] = None,
    other_model: Annotated[
        str | None, figures(metavar="ID", help="A model whose text must not be flagged (distilbert/distilgpt2).")
    ] = None,
    negatives: Annotated[
        list[str] | None, figures(metavar="FILE", help="More unmarked texts. The card shows its name. May be repeated.")
    ] = None,
    report: Annotated[
        Path | None, figures(metavar="FILE", help="Further figures (RUN/evaluation/report.json, if it exists).")
    ] = None,
) -> None:
    exclusive({"--to": to_folder, "--repo": repo}, required=True)
    to = Destination(
        folder=to_folder,
        repo=repo,
        private=private or None,
        detector_repo=detector_repo,
        publish_detector=publish_detector,
        overwrite=overwrite,
    )
    recipe = Run(folder).recipe() if Run(folder).has_started else None
    options = CardOptions(
        name=name or (to.folder.resolve() if to.folder else Path(str(repo))).name,
        contact=contact,
        licence=licence,
        readme=readme,
        num_texts=texts or (recipe.check_texts if recipe else None) or CardOptions.num_texts,
        num_tokens=tokens or (recipe.check_tokens if recipe else CardOptions.num_tokens),
        other_model=other_model or DEFAULT_OTHER_MODEL,
        negatives={name: list(read_texts(file)) for name, file in source_names(negatives or []).items()},
    )
    model = Run(folder).model if recipe else folder
    opened = nullcontext(foreign_subject(model, detector, report)) if detector else opened_subject(folder, report)
    with opened as subject:
        if to.folder and folder.resolve().is_relative_to((to.folder / "model").resolve()):
            raise WatermarkError(f"Releasing to {to.folder} would replace {folder}. Choose another folder.")
        files = plan(subject, options, to)
        if not dry_run:
            publish(subject, options, to)

    for destination, access in files:
        print(f"{access:8} {printable(destination)}")
    if not to.folder and not to.detector_repo:
        print(f"The detector stays in {subject.detector}. Back it up: a lost key can't be replaced.")
    if not dry_run:
        check = [str(to.folder)] if to.folder else [str(repo), "--detector", str(subject.detector)]
        print(f"Next: {shlex.join(['trlwm', 'verify', *check])}")
