"""Export a run's merged weights with a model card and a detector card, to a folder or to the Hub."""

import argparse
import shlex
from pathlib import Path

from trl_watermark.cli.terminal import count
from trl_watermark.errors import WatermarkError, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", type=Path, help="the folder that `trlwm align` or a trainer's `save_model` wrote")
    where = parser.add_mutually_exclusive_group(required=True)
    where.add_argument("--to", metavar="DIR", type=Path, help="write DIR/model (public) and DIR/detector (private)")
    where.add_argument("--repo", metavar="OWNER/NAME", help="publish the model and its cards on the Hub")
    add("--private", action="store_true", help="create the model's repository as a private one")
    add("--detector-repo", metavar="OWNER/NAME", help="also send the detector to this private repository")
    add("--publish-detector", action="store_true", help="make it public: ANYONE can then forge or strip the mark")
    add("--overwrite", action="store_true", help="replace an earlier model there; a detector is never replaced")
    add("--dry-run", action="store_true", help="list each file and where it would go, and change nothing")
    add("--name", help="the model's name in the cards (the destination's name)")
    add("--contact", help="how people can get a text checked")
    add("--license", help="a Hub licence id (the starting model's)")
    add("--texts", metavar="N", type=count, help="texts for each figure (as in the run's own check)")
    add("--tokens", metavar="N", type=count, help="most tokens in each text (as in the run's own check)")
    add("--other-model", metavar="ID", help="a model whose text must not be flagged (distilbert/distilgpt2)")
    add("--negatives", metavar="FILE", action="append", default=[], help="more unmarked texts; the card shows its name")
    add("--report", metavar="FILE", type=Path, help="further figures (RUN/evaluation/report.json, if it exists)")


def run(arguments: argparse.Namespace) -> int:
    from trl_watermark.data.readers import read_texts
    from trl_watermark.release.export import DEFAULT_OTHER_MODEL, CardOptions
    from trl_watermark.release.publish import Destination, plan, publish
    from trl_watermark.runs.folder import Run, opened_source

    to = Destination(
        folder=arguments.to,
        repo=arguments.repo,
        private=arguments.private or None,
        detector_repo=arguments.detector_repo,
        publish_detector=arguments.publish_detector,
        overwrite=arguments.overwrite,
    )
    recipe = Run(arguments.run).recipe() if Run(arguments.run).has_started else None
    options = CardOptions(
        name=arguments.name or (to.folder.resolve() if to.folder else Path(arguments.repo)).name,
        contact=arguments.contact,
        licence=arguments.license,
        num_texts=arguments.texts or (recipe.check_texts if recipe else CardOptions.num_texts),
        num_tokens=arguments.tokens or (recipe.check_tokens if recipe else CardOptions.num_tokens),
        other_model=arguments.other_model or DEFAULT_OTHER_MODEL,
        negatives={Path(file).resolve().name: list(read_texts(file)) for file in arguments.negatives},
    )
    with opened_source(arguments.run, arguments.report) as source:
        if to.folder and arguments.run.resolve().is_relative_to((to.folder / "model").resolve()):
            raise WatermarkError(f"Releasing to {to.folder} would replace {arguments.run}. Choose another folder.")
        files = plan(source, to)
        if not arguments.dry_run:
            publish(source, options, to)

    for destination, access in files:
        print(f"{access:8} {printable(destination)}")
    if not to.folder and not to.detector_repo:
        print(f"The detector stays in {source.detector}. Back it up: a lost key can't be replaced.")
    if not arguments.dry_run:
        check = [str(to.folder)] if to.folder else [arguments.repo, "--detector", str(source.detector)]
        print(f"Next: {shlex.join(['trlwm', 'verify', *check])}")
    return 0
