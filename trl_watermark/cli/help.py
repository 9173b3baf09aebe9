"""Grouped help with examples, as plain text. Typer groups only through Rich, which triples the time to show it."""

from collections.abc import Iterable
from typing import Any

from typer.core import TyperCommand, TyperGroup


def examples(lines: Iterable[str]) -> str:
    return "\n".join(["\b", "Examples:", *(f"  {line}" for line in lines)])  # "\b" keeps the lines from being joined.


def _write_sections(formatter: Any, rows: Iterable[tuple[str, tuple[str, str]]]) -> None:
    sections: dict[str, list[tuple[str, str]]] = {}
    for title, row in rows:
        sections.setdefault(title, []).append(row)
    for title, section in sections.items():
        with formatter.section(title):
            formatter.write_dl(section)


class GroupedFlags(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows = [
            (getattr(param, "rich_help_panel", None) or f"{param.param_type_name.title()}s", row)
            for param in self.get_params(ctx)
            if (row := param.get_help_record(ctx))
        ]
        _write_sections(formatter, rows)


class GroupedCommands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        commands: dict[str, Any] = dict(self.commands)
        _write_sections(formatter, [(each.rich_help_panel, (name, each.help)) for name, each in commands.items()])
