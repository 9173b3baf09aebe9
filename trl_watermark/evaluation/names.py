"""What reports and cards call things. A name never holds a local path, and no two share one."""

from collections.abc import Iterable, Sequence
from pathlib import Path

OURS = "this model"
STARTING_MODEL = "starting model"
HUMAN = "human speeches"
OTHER_MODEL = "another model"


def numbered(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """A name that is taken, or comes again, gets a number."""
    used, result = set(taken), []
    for name in names:
        unique, number = name, 1
        while unique in used:
            number += 1
            unique = f"{name} ({number})"
        used.add(unique)
        result.append(unique)
    return result


def source_names(sources: Sequence[str | Path]) -> dict[str, str]:
    """From a name for each file or dataset to the source as it was given."""
    distinct = list(dict.fromkeys(map(str, sources)))
    names = numbered((Path(source).name or source for source in distinct), (STARTING_MODEL, HUMAN, OTHER_MODEL))
    return dict(zip(names, distinct, strict=True))


def model_name(role: str, model: str) -> str:
    return role if Path(model).exists() else f"{role}, {model}"
