"""Flags and flag checks that several commands share."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Context, Option


def panel(title: str) -> partial[Any]:
    """An `Option` that the help lists under `title`."""
    return partial(Option, rich_help_panel=title)


def given(context: Context, *besides: str) -> dict[str, Any]:
    """The flags that the user typed, by parameter name, to lay over a recipe."""
    return {name: value for name, value in context.params.items() if value is not None and name not in besides}


def exclusive(flags: dict[str, object], required: bool = False) -> None:
    """Refuse more than one of `flags`, and if `required`, none."""
    count = sum(map(bool, flags.values()))
    if count > 1 or (required and not count):
        raise BadParameter(f"give {'exactly' if required else 'at most'} one of them.", param_hint=" / ".join(flags))


RunArgument = Annotated[
    Path,
    Argument(metavar="RUN", readable=False, help="The folder that trlwm align or a trainer's save_model wrote."),
]
DetectorArgument = Annotated[
    str, Argument(metavar="RUN|DETECTOR", help="A run's folder, or a detector's folder or Hub id.")
]
_verdict = panel("The verdict")
Also = Annotated[list[str] | None, _verdict(metavar="DETECTOR", help="Another release to check. May be repeated.")]
Fpr = Annotated[float, _verdict(metavar="SHARE", gt=0, lt=1, help="The share of unmarked texts that may be flagged.")]
