"""Reading a YAML file of settings, shipped or the user's own, within limits."""

from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from trl_watermark.errors import WatermarkError

MAX_YAML_BYTES = 2**20
MAX_YAML_ALIASES = 8  # Each can double a document's size.
MAX_YAML_DEPTH = 16


def shipped(package: str) -> list[str]:
    names = (entry.name for entry in files(f"trl_watermark.{package}").iterdir())
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))


def read_yaml(name: str, package: str) -> dict[str, Any]:
    source = files(f"trl_watermark.{package}") / f"{name}.yaml" if name in shipped(package) else Path(name)
    if not source.is_file():
        raise WatermarkError(f"{name!r} is neither a file nor one of {shipped(package)}.")
    with source.open("rb") as stream:
        content = stream.read(MAX_YAML_BYTES + 1)
    try:
        _require_small(name, content)
        settings = yaml.load(content, _StrictLoader)
    except yaml.YAMLError as error:
        raise WatermarkError(f"{name} is not valid YAML in UTF-8 or UTF-16: {' '.join(str(error).split())}") from None
    if not isinstance(settings, dict):
        raise WatermarkError(f"{name} must hold `name: value` lines.")
    return settings


class _StrictLoader(yaml.SafeLoader):
    """Refuses a repeated key, of which YAML would silently keep the last."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _require_small(name: str, content: bytes) -> None:
    if len(content) > MAX_YAML_BYTES:
        raise WatermarkError(f"{name} is larger than the limit of {MAX_YAML_BYTES // 2**20} MiB.")
    depth = aliases = 0
    for event in yaml.parse(content, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        aliases += isinstance(event, yaml.AliasEvent)
        if depth > MAX_YAML_DEPTH or aliases > MAX_YAML_ALIASES:
            raise WatermarkError(f"{name} exceeds the limit of {MAX_YAML_DEPTH} levels or {MAX_YAML_ALIASES} aliases.")
