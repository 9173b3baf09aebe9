"""Writes docs/reference.md from the code. Run it after changing a flag, a setting or a public name."""

import dataclasses
import inspect
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from typer.main import get_command

import trl_watermark
from trl_watermark.cli.main import build_app
from trl_watermark.detectors.base import BUILT_IN_KINDS, PUBLISHED, PUBLISHED_KINDS, detector_class_for
from trl_watermark.evaluation.suite import Suite
from trl_watermark.runs.recipe import MarkRecipe, Recipe, RewardDefinition, RewardTraining, SupervisedTraining
from trl_watermark.runs.yaml_files import read_yaml
from trl_watermark.training.config import PPOConfig, WatermarkConfig, WatermarkPPOConfig

PAGE = Path(__file__).with_name("reference.md")
INTRODUCTION = """\
# Reference

Every command, setting and public name. The [glossary](glossary.md) explains the words. `python docs/build_reference.py`
writes this page from the code.

[Commands](#commands) · [Settings](#settings) · [Python](#python)"""
# A detector declares only its defaults.
DETECTOR_SETTINGS = {
    "context_size": "Directions of the backbone's state on which a token's score depends.",
    "output_size": "Directions of the output embeddings in which tokens are scored.",
    "constant_share": "The share of the mark that doesn't depend on the context. By default 0.12, and 0.02 "
    "for a chat model.",
    "num_fit_texts": "Texts that the starting model writes for the detector to be fitted on.",
    "learning_rate": "Of the detector's trained part.",
    "form": "`seeded` starts from the key. `published` is the paper's, and starts blank.",
    "imitation_steps": "Steps in which the policy learns to read the code's phase, before PPO.",
    "negatives": "The kinds of unmarked text to learn from. `twin` is the policy's own, with the mark taken out.",
    "max_tokens": "Most tokens of a text that is learned from, or calibrated on.",
    "num_negatives": "Unmarked texts of each kind to learn from.",
    "num_calibration_texts": "Held-out unmarked texts that fix the p-values.",
    "pretraining_steps": "Steps before the policy's first update.",
    "pairs_per_step": "Marked and unmarked pairs in each of the detector's steps.",
    "code": "The bits that sentences spell in turn, with as many 0s as 1s.",
    "lambda_nw": "The weight of unmarked text in the detector's loss.",
}


def table(head: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [list(head), ["---" for _ in head], *rows]
    return "\n".join(
        "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in line) + " |" for line in lines
    )


def shown(default: Any) -> str:
    return "" if default is None else f"`{json.dumps(default, ensure_ascii=False)}`"


def commands() -> Iterator[str]:
    for name, command in get_command(build_app()).commands.items():
        rows = []
        for flag in command.params:
            is_option = flag.opts[0].startswith("-")
            words = [" / ".join([*flag.opts, *flag.secondary_opts])] * is_option + [flag.metavar or ""]
            has_default = flag.default not in (None, False, (), [])
            rows.append([f"`{' '.join(words).strip()}`", f"`{flag.default}`" if has_default else "", flag.help or ""])
        yield from (f"### trlwm {name}", command.help, table(["Argument", "Default", "Meaning"], rows))


def settings_table(rows: Iterable[tuple[str, str, str | None]]) -> str:
    rows = list(rows)
    if bare := [name for name, _, meaning in rows if not meaning]:
        raise ValueError(f"These settings need a description: {bare}")
    return table(
        ["Setting", "Default", "Meaning"], [[f"`{name}`", default, meaning] for name, default, meaning in rows]
    )


def model_settings(kind: type[BaseModel], defaults: dict[str, Any] | None = None) -> str:
    optional = {name: field.default for name, field in kind.model_fields.items() if not field.is_required()}
    known = optional | (defaults or {})
    return settings_table(
        (name, shown(known[name]) if name in known else "required", field.description)
        for name, field in kind.model_fields.items()
        if name not in ("command", "training")
    )


def own_fields(kind: type) -> dict[str, dataclasses.Field]:
    return {name: kind.__dataclass_fields__[name] for name in inspect.get_annotations(kind)}


def default_of(field: dataclasses.Field) -> str:
    return shown(field.default_factory() if field.default is dataclasses.MISSING else field.default)


def config_settings(kind: type) -> str:
    return settings_table((name, default_of(f), f.metadata.get("help")) for name, f in own_fields(kind).items())


def settings() -> Iterator[str]:
    yield from ("### Recipes of mark", "For `trlwm mark --recipe FILE`.", model_settings(MarkRecipe))
    yield "### Recipes of align"
    yield (
        "A recipe may also set the fields of `WatermarkConfig` and `WatermarkPPOConfig`. Where the "
        "[default recipe](../recipes/default.yaml) sets one of those, `trlwm align` starts from its value."
    )
    yield model_settings(Recipe, read_yaml("default", "recipes"))
    yield from ("Under `sft`:", model_settings(SupervisedTraining))
    yield from ("### Reward definitions", model_settings(RewardDefinition))
    yield from ("Under `train`:", model_settings(RewardTraining))
    yield from ("### Recipes of evaluate", model_settings(Suite, read_yaml("default", "recipes.evaluate")))
    yield from ("### WatermarkConfig", "The keyword arguments of `add_watermark`.", config_settings(WatermarkConfig))
    yield "### WatermarkPPOConfig"
    yield "Beside the fields of `WatermarkConfig` and `transformers.TrainingArguments`:"
    yield config_settings(WatermarkPPOConfig)
    yield from ("### PPOConfig", inspect.getdoc(PPOConfig))
    yield table(["Setting", "Default"], [[f"`{name}`", default_of(f)] for name, f in own_fields(PPOConfig).items()])
    yield "### Detector settings"
    for kind, form in [*((kind, None) for kind in BUILT_IN_KINDS), *((kind, PUBLISHED) for kind in PUBLISHED_KINDS)]:
        defaults = detector_class_for(kind, form).default_settings
        yield f"Under `detector_settings`, for `detector: {kind}`{f' with `form: {form}`' if form else ''}:"
        yield settings_table((name, shown(value), DETECTOR_SETTINGS.get(name)) for name, value in defaults.items())


def call(name: str, function: Any) -> str:
    """A signature without its annotations."""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return f"`{name}{inspect.Signature([p for p in parameters if p.name not in ('self', 'cls')])}`"


def prose(thing: Any) -> str:
    """A docstring, with its `Args:` as a list."""
    text, _, arguments = inspect.cleandoc(thing.__doc__).partition("Args:\n")
    return (text + re.sub(r"(?m)^    (\*{0,2}\w+):", r"- `\1`:", arguments).replace("\n        ", "\n  ")).strip()


def methods(kind: type) -> Iterator[list[str]]:
    """Those that have a docstring, in the class and in its bases from this package."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("trl_watermark")]
    for name, member in {name: member for base in ours[::-1] for name, member in vars(base).items()}.items():
        is_property = isinstance(member, property)
        is_method = inspect.isfunction(member) or isinstance(member, classmethod)
        if not name.startswith("_") and (is_property or is_method) and member.__doc__:
            yield [f"`{name}`" if is_property else call(name, getattr(kind, name)), inspect.cleandoc(member.__doc__)]


def public_names() -> Iterator[str]:
    yield "Import these from `trl_watermark`. Its three configs are under [Settings](#settings)."
    for name in trl_watermark.__all__:
        thing = getattr(trl_watermark, name)
        if inspect.isclass(thing) and issubclass(thing, WatermarkConfig):
            continue
        yield f"### {name}"
        if thing.__name__ != name:
            yield f"Another name for `{thing.__name__}`."
            continue
        if not (inspect.isclass(thing) and issubclass(thing, Exception)):
            yield call(name, thing)
        yield prose(thing)
        if inspect.isclass(thing) and (rows := list(methods(thing))):
            yield table(["Member", "Meaning"], rows)


def page() -> str:
    parts = [INTRODUCTION, "## Commands", *commands(), "## Settings", *settings(), "## Python", *public_names()]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
