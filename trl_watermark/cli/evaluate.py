"""Measure a watermarked model against attacks and rival watermarks, and write a JSON and an HTML report."""

import argparse
from pathlib import Path

from trl_watermark.cli.terminal import count
from trl_watermark.errors import WatermarkError, require_known

SETTINGS = (
    "texts",
    "tokens",
    "full_length",
    "prompts",
    "domains",
    "negatives",
    "attacks",
    "baselines",
    "finetune_texts",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", type=Path, help="the folder that `trlwm align` or a trainer's `save_model` wrote")
    add("--output", metavar="DIR", type=Path, help="for the reports, and for the work so far (RUN/evaluation)")
    add("--recipe", metavar="NAME|FILE", help="a YAML file of settings, or a shipped one such as 'full'")
    add("--texts", metavar="N", type=count, help="texts for each figure (64)")
    add("--tokens", metavar="N", type=count, help="most tokens in each text (128)")
    add("--full-length", action="store_true", default=None, help="let no text end before --tokens")
    add("--prompts", metavar="ID|FILE", help="prompts that the model wasn't trained on (the run's held-out ones)")
    add("--domain", dest="domains", metavar="ID|FILE", action="append", help="more prompts, reported apart")
    add("--negatives", metavar="ID|FILE", action="append", help="more unmarked texts, reported by file name")
    add("--attack", dest="attacks", metavar="KIND:STRENGTH", action="append", help="in place of the recipe's")
    add("--baseline", dest="baselines", action="append", choices=("kgw", "exp", "its", "synthid", "no-ft"))
    add("--finetune-texts", metavar="ID|FILE", help="for the finetune attack (State of the Union addresses)")


def run(arguments: argparse.Namespace) -> int:
    from trl_watermark.evaluation.figures import table
    from trl_watermark.evaluation.measure import problems
    from trl_watermark.evaluation.page import write_page
    from trl_watermark.evaluation.study import Study
    from trl_watermark.evaluation.suite import Suite
    from trl_watermark.runs.folder import evaluation_folder, opened_source
    from trl_watermark.runs.recipe import read_yaml, validated

    settings = read_yaml("default", "recipes.evaluate") | read_yaml(arguments.recipe or "default", "recipes.evaluate")
    settings |= {name: getattr(arguments, name) for name in SETTINGS if getattr(arguments, name) is not None}
    require_known(settings, Suite.model_fields)
    suite = validated(Suite, settings, "recipe")
    with opened_source(arguments.run) as source:
        output = arguments.output or evaluation_folder(arguments.run)
        if any(output.glob("report.*")) and not (output / "cache").is_dir():
            raise WatermarkError(f"{output} holds a report of another kind. Choose another --output.")
        study = Study(source, suite, output / "cache")
        report, results = study.run()
    report.save(output / "report.json")
    write_page(study, results, output / "report.html")
    print(table(report.figures), *problems(report.figures), sep="\n")
    print(f"\nReports, with the rivals' figures: {output / 'report.html'} and {output / 'report.json'}")
    return 0
