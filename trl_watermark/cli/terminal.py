"""What reaches the terminal while a command runs: this package's messages, and no library's warnings."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def own_messages_only() -> Iterator[None]:
    """Enter before the libraries are imported, which is when they read their variables."""
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logger, handler = logging.getLogger("trl_watermark"), logging.StreamHandler(sys.stderr)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    try:
        with warnings.catch_warnings():
            if not sys.warnoptions:  # PYTHONWARNINGS=default brings them all back.
                _silence_libraries()
            yield
    finally:
        logger.removeHandler(handler)


def _silence_libraries() -> None:
    # Not a filter, which the filters that libraries add on import would outrank.
    warnings.showwarning = lambda *warning, **details: None
    for variable in ("TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY", "DATASETS_VERBOSITY"):
        os.environ.setdefault(variable, "error")
    os.environ.setdefault("TORCH_LOGS", "-all")
    if logging.lastResort:  # It prints for the libraries that have no handler of their own.
        logging.lastResort.setLevel(logging.ERROR)
