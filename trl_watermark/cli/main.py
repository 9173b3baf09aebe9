"""Puts the commands together, and turns errors into one line and an exit status."""

import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

from typer import Exit, Typer
from typer.main import get_command

from trl_watermark.cli import align, detect, evaluate, mark, release, reward, serve, verify
from trl_watermark.cli.help import GroupedCommands, GroupedFlags, examples
from trl_watermark.cli.terminal import own_messages_only
from trl_watermark.errors import WatermarkError, printable

GROUPS = {
    "Make a watermarked model": {"mark": mark, "align": align, "reward": reward},
    "Measure and publish it": {"evaluate": evaluate, "release": release, "verify": verify},
    "Check texts": {"detect": detect, "serve": serve},
}
COMMANDS = {name: module for group in GROUPS.values() for name, module in group.items()}
EXAMPLES = ("trlwm align --alpha 0.5", "trlwm detect run suspect.txt", "trlwm release run --to release")


class Command(GroupedFlags):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Let the unambiguous start of a flag stand for it."""
        flags = {flag[2:] for param in self.get_params(ctx) for flag in (*param.opts, *param.secondary_opts)}

        def spelled_out(start: str) -> str:
            matches = [flag for flag in flags if flag.startswith(start)]
            return matches[0] if len(matches) == 1 and start != "h" else start

        ctx.token_normalize_func = spelled_out
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            with own_messages_only():
                return super().invoke(ctx)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or the flush at exit would fail again.
            raise Exit(141) from None
        except (WatermarkError, OSError) as error:
            print(f"trlwm: error: {printable(str(error))}", file=sys.stderr)
            raise Exit(1) from None
        except KeyboardInterrupt:
            print("trlwm: interrupted.", file=sys.stderr)
            raise Exit(130) from None


def build_app() -> Typer:
    app = Typer(
        help="Watermark a model's weights, and detect its text.",
        epilog=examples(EXAMPLES),
        context_settings={"help_option_names": ["-h", "--help"]},
        cls=GroupedCommands,
        rich_markup_mode=None,
        no_args_is_help=True,
    )
    for title, group in GROUPS.items():
        for name, module in group.items():
            epilog = examples(module.EXAMPLES)
            app.command(name, cls=Command, help=module.__doc__, epilog=epilog, rich_help_panel=title)(module.run)
    return app


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    command = get_command(build_app())
    for completion_flag in command.params:
        completion_flag.default = False  # Typer would load pydantic to check a None, and help would wait for it.
    try:
        return command(argv, prog_name="trlwm")
    except SystemExit as stop:
        if not isinstance(stop.code, int):
            raise
        return stop.code
