"""The `trlwm` command.

A command is a module with a docstring, `EXAMPLES` and a `run` function, listed in `main.COMMANDS`. It names its heavy
imports in `__lazy_modules__`, so that help and a mistaken flag don't wait for torch.
"""
