"""The error that users can act on, and the wording of its messages."""

__lazy_modules__ = ["httpx2", "huggingface_hub.errors"]

import difflib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from httpx2 import TransportError
from huggingface_hub.errors import GatedRepoError, OfflineModeIsEnabled, RepositoryNotFoundError


class WatermarkError(ValueError):
    """Bad input or an unsafe request. The message names the cause, and `trlwm` prints it without a traceback."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote inside a one-line message."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)


def printable(text: str) -> str:
    """Escape control codes, so that a user's text can't drive the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def require_known(names: Iterable[object], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            similar = difflib.get_close_matches(str(name).lower(), known, n=1)
            raise WatermarkError(f"Unknown setting {name!r}." + (f" Did you mean {similar[0]!r}?" if similar else ""))


@contextmanager
def loading(name: object) -> Iterator[None]:
    """Turn a failed download, an unreadable folder or a missing optional library into one clear line."""
    try:
        yield
    except WatermarkError:
        raise
    except (OSError, ValueError, ImportError) as error:
        raise WatermarkError(f"Can't load {str(name)!r}: {_hub_cause(error) or first_line(error)}") from error


def _hub_cause(error: BaseException | None) -> str | None:
    """The libraries wrap the Hub's errors in their own, which each word the cause differently or lose it."""
    while error is not None:
        if isinstance(error, GatedRepoError):
            return "it is gated. Ask for access on its Hub page, and run `hf auth login`."
        if isinstance(error, RepositoryNotFoundError):
            return "it is neither here nor on the Hub. Check its spelling, or if it is private run `hf auth login`."
        if isinstance(error, TransportError | OfflineModeIsEnabled):
            return "the Hub can't be reached, and there is no copy in the cache."
        error = error.__cause__ or error.__context__
    return None
