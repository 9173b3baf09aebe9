"""What a release takes over from the starting model and its publisher. `save_pretrained` writes none of it."""

import logging
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from trl_watermark.errors import WatermarkError
from trl_watermark.models import PROCESSOR_FILES, companion_files
from trl_watermark.release.readme import Readme

logger = logging.getLogger(__name__)

README = "README.md"
LEGAL_FILES = tuple(
    f"{stem}{ending}"
    for word in ("license", "licence", "notice", "copying", "use_policy")
    for stem in (word.upper(), word.title(), word)
    for ending in ("", ".txt", ".md", "-*")
)
CLASH_PREFIX = "STARTING_MODEL_"
PUBLISHERS_FILES = (README, *LEGAL_FILES, f"{CLASH_PREFIX}*")


@dataclass(frozen=True)
class Inheritance:
    files: dict[str, Path]
    readme: Readme
    licence: dict[str, str]  # As Hub metadata.


def inherit(model: Path, starting_model: str, destination: Path | None, readme: str | Path | None) -> Inheritance:
    """The publisher's own files come first: those beside `model`, and then those that `destination` holds now."""
    starting = _starting_files(starting_model)
    files = _matching(destination, LEGAL_FILES) | _matching(model, LEGAL_FILES)
    for name, path in _matching(starting, LEGAL_FILES).items():
        is_taken = name in files and files[name].read_bytes() != path.read_bytes()
        files[CLASH_PREFIX + name if is_taken else name] = path
    files |= {name: path for name, path in _matching(starting, PROCESSOR_FILES).items() if not (model / name).exists()}
    own = Readme.load(Path(readme)) if readme else _publishers_readme(model, destination)
    return Inheritance(files, own, own.licence or _stated_licence(starting))


def is_publishers_file(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in PUBLISHERS_FILES)


def _matching(folder: Path | None, patterns: tuple[str, ...]) -> dict[str, Path]:
    paths = sorted(folder.iterdir()) if folder and folder.is_dir() else []
    return {path.name: path for path in paths if path.is_file() and any(fnmatchcase(path.name, p) for p in patterns)}


def _starting_files(name: str) -> Path | None:
    try:
        return companion_files(name, [README, *LEGAL_FILES, *PROCESSOR_FILES]) if name else None
    except WatermarkError as error:
        logger.warning("The release will lack the starting model's LICENSE and NOTICE, if it has any. %s", error)
        return None


def _publishers_readme(model: Path, destination: Path | None) -> Readme:
    if (model / README).exists():
        if not (readme := Readme.load(model / README)).is_generated:
            return readme
        logger.info("%s is a trainer's own, and is left out. --readme keeps it.", model / README)
    return Readme.load(destination / README) if destination and (destination / README).exists() else Readme({}, "")


def _stated_licence(starting: Path | None) -> dict[str, str]:
    try:
        return Readme.load(starting / README).licence if starting else {}
    except (OSError, WatermarkError):
        return {}
