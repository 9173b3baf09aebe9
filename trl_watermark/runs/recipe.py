"""Recipes and reward definitions: YAML files, shipped or the user's own."""

from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, Self

import yaml
from pydantic import BaseModel, Field, TypeAdapter, ValidationError, model_validator

from trl_watermark.errors import WatermarkError, require_known

MAX_YAML_BYTES = 2**20
MAX_YAML_ALIASES = 8  # Each can double a document's size.
MAX_YAML_DEPTH = 16
PATH_SETTINGS = ("model", "dataset", "human_texts", "detector_backbone")


class Settings(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _require_known(cls, values: Any) -> Any:
        require_known(values if isinstance(values, dict) else (), cls.model_fields)
        return values


class Stage(Settings):
    """What supervised and reward training share."""

    learning_rate: float = Field(gt=0)
    lora_rank: int = Field(default=0, ge=0)
    batch_size: int = Field(default=8, gt=0)
    max_length: int = Field(default=512, gt=0)


class SupervisedTraining(Stage):
    steps: int = Field(gt=0)


class RewardTraining(Stage):
    model: str
    dataset: str
    dataset_config: str | None = None
    epochs: float = Field(default=1, gt=0)
    max_pairs: int | None = Field(default=None, gt=0)


class RewardDefinition(Settings):
    """A trained `model` or how to `train` one, with the options of `RewardModel`."""

    model: str | None = None
    train: RewardTraining | None = None
    label: str | None = None
    sign: Literal[1, -1] = 1
    reads_prompt: bool | None = None
    template: str | None = None

    @classmethod
    def named(cls, name: str) -> Self:
        """A shipped definition, a YAML file, or else a model's Hub id or folder."""
        if name not in shipped("reward_models") and not name.endswith((".yaml", ".yml")):
            return cls(model=name)
        definition = validated(cls, read_yaml(name, "reward_models"), name)
        if (definition.model is None) == (definition.train is None):
            raise WatermarkError(f"{name} must have either `model` or `train`.")
        return definition


class Recipe(BaseModel):
    """What `trlwm align` trains, and on what. Any other key in a recipe file is a `WatermarkPPOConfig` field."""

    model: str
    dataset: str | None = None
    dataset_config: str | None = None
    chat: bool = False
    human_texts: str | None = None
    sft: SupervisedTraining | None = None
    reward_model: str | dict[str, float]
    reward_label: str | None = None
    lora_rank: int = Field(ge=0)
    lora_depth: float = Field(gt=0, le=1)
    load_in_4bit: bool = False
    check_texts: int = Field(ge=16)
    check_tokens: int = Field(ge=1)
    training: dict[str, Any]

    @classmethod
    def resolve(cls, name: str | None, flags: dict[str, Any], training_fields: dict[str, Any]) -> Self:
        """Flags override the recipe, which overrides the default. `training_fields` maps names to their types."""
        settings = read_yaml("default", "recipes") | (read_yaml(name, "recipes") if name else {})
        if flags.get("detector") not in (None, settings.get("detector", "keyed")):
            settings.pop("detector_settings", None)  # They were another kind's.
        settings |= flags
        own_fields = cls.model_fields.keys() - {"training"}
        require_known(settings, own_fields | training_fields.keys())
        # So that resuming and releasing work from any directory.
        settings |= {key: _absolute(settings[key]) for key in PATH_SETTINGS if key in settings}
        settings["reward_model"] = _absolute_rewards(settings["reward_model"])
        if isinstance(settings.get("key_file"), str):
            settings["key_file"] = str(Path(settings["key_file"]).expanduser().resolve())
        training = {k: validated(training_fields[k], v, k) for k, v in settings.items() if k not in own_fields}
        return validated(cls, {k: v for k, v in settings.items() if k in own_fields} | {"training": training}, "recipe")

    @property
    def reward_weights(self) -> dict[str, float]:
        if self.training["alpha"] == 0:
            return {}
        return {self.reward_model: 1.0} if isinstance(self.reward_model, str) else self.reward_model

    def reward_definitions(self) -> dict[str, RewardDefinition]:
        definitions = {name: RewardDefinition.named(name) for name in self.reward_weights}
        for definition in definitions.values():
            definition.label = self.reward_label or definition.label
        return definitions

    def differences(self, other: Self) -> list[str]:
        ours, theirs = (recipe.model_dump(exclude={"training"}) | recipe.training for recipe in (self, other))
        return sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name))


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


def _absolute(value: Any) -> Any:
    is_path = isinstance(value, str) and Path(value).expanduser().exists()
    return str(Path(value).expanduser().resolve()) if is_path else value


def _absolute_rewards(value: Any) -> Any:
    if isinstance(value, dict):
        return {_absolute_rewards(name): weight for name, weight in value.items()}
    return value if value in shipped("reward_models") else _absolute(value)


def validated(kind: Any, value: Any, name: str) -> Any:
    """Check and convert `value`. YAML reads `1e-3` as text, for one."""
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]
        if isinstance(cause := problem.get("ctx", {}).get("error"), WatermarkError):
            raise cause from None
        field = ".".join(map(str, problem["loc"][:2])) if isinstance(value, dict) and problem["loc"] else name
        raise WatermarkError(f"Bad value for {field}: {problem['msg'].lower()}.") from None
