"""Measure a watermarked model on tasks, under attack and against rivals, and write a JSON and an HTML report."""

__lazy_modules__ = [
    "trl_watermark.evaluation.figures",
    "trl_watermark.evaluation.measure",
    "trl_watermark.evaluation.page",
    "trl_watermark.evaluation.study",
    "trl_watermark.evaluation.suite",
    "trl_watermark.runs.opening",
    "trl_watermark.runs.yaml_files",
    "trl_watermark.settings",
]

from pathlib import Path
from typing import Annotated, Literal

from typer import Context

from trl_watermark.cli.flags import RunArgument, given, panel
from trl_watermark.errors import WatermarkError
from trl_watermark.evaluation.figures import table
from trl_watermark.evaluation.measure import problems
from trl_watermark.evaluation.page import write_page
from trl_watermark.evaluation.study import Study
from trl_watermark.evaluation.suite import Suite
from trl_watermark.runs.opening import evaluation_folder, opened_subject
from trl_watermark.runs.yaml_files import read_yaml
from trl_watermark.settings import validated

EXAMPLES = (
    "trlwm evaluate run",
    "trlwm evaluate run --task lambada_openai --judge HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "trlwm evaluate run --prompts news.jsonl --negatives essays.csv",
    "trlwm evaluate run --recipe full",
)

Baseline = Literal["kgw", "gaussmark", "exp", "its", "synthid", "no-ft"]
Sampling = Literal["plain", "chat", "greedy"]

study_flag, sampling, comparing = panel("The study"), panel("Texts"), panel("Attacks and rivals")
harm = panel("What the mark costs")


def run(
    context: Context,
    folder: RunArgument,
    output: Annotated[
        Path | None, study_flag(metavar="DIR", help="For the reports, and for the work so far (RUN/evaluation).")
    ] = None,
    recipe: Annotated[
        str | None, study_flag(metavar="NAME|FILE", help="A YAML file of settings, or a shipped one such as 'full'.")
    ] = None,
    texts: Annotated[int | None, sampling(metavar="N", min=1, help="Texts for each figure (64).")] = None,
    tokens: Annotated[int | None, sampling(metavar="N", min=1, help="Most tokens in each text (128).")] = None,
    full_length: Annotated[bool | None, sampling("--full-length", help="Let no text end before --tokens.")] = None,
    samplings: Annotated[
        list[Sampling] | None,
        sampling("--sampling", metavar="NAME", help="plain, chat or greedy (plain and chat). May be repeated."),
    ] = None,
    lengths: Annotated[
        list[int] | None,
        sampling("--length", metavar="N", min=1, help="Also detect each text's first N tokens. May be repeated."),
    ] = None,
    prompts: Annotated[
        str | None,
        sampling(metavar="ID|FILE", help="Prompts that the model wasn't trained on (the run's held-out ones)."),
    ] = None,
    domains: Annotated[
        list[str] | None, sampling("--domain", metavar="ID|FILE", help="More prompts, reported apart. May be repeated.")
    ] = None,
    negatives: Annotated[
        list[str] | None,
        sampling(metavar="ID|FILE", help="More unmarked texts, reported by file name. May be repeated."),
    ] = None,
    tasks: Annotated[
        list[str] | None,
        harm("--task", metavar="NAME|FILE", help="A task of lm-eval's, or a file of items. May be repeated."),
    ] = None,
    task_items: Annotated[int | None, harm(metavar="N", min=1, help="Only each task's first N items.")] = None,
    judge: Annotated[str | None, harm(metavar="MODEL", help="A larger model, to rate the answers' fluency.")] = None,
    attacks: Annotated[
        list[str] | None,
        comparing("--attack", metavar="KIND:STRENGTH", help="In place of the recipe's. May be repeated."),
    ] = None,
    baselines: Annotated[
        list[Baseline] | None,
        comparing("--baseline", metavar="NAME", help="kgw, gaussmark, exp, its, synthid or no-ft. May be repeated."),
    ] = None,
    finetune_texts: Annotated[
        str | None, comparing(metavar="ID|FILE", help="For the finetune attack (State of the Union addresses).")
    ] = None,
) -> None:
    settings = read_yaml("default", "recipes.evaluate") | read_yaml(recipe or "default", "recipes.evaluate")
    settings |= given(context, "folder", "output", "recipe")
    suite = validated(Suite, settings)
    with opened_subject(folder) as subject:
        output = output or evaluation_folder(folder)
        if any(output.glob("report.*")) and not (output / "cache").is_dir():
            raise WatermarkError(f"{output} holds a report of another kind. Choose another --output.")
        study = Study(subject, suite, output / "cache")
        report, results = study.run()
    report.save(output / "report.json")
    write_page(study, report, results, output / "report.html")
    print(table(report.figures), *problems(report.figures), sep="\n")
    print(f"\nReports, with the rivals' figures: {output / 'report.html'} and {output / 'report.json'}")
