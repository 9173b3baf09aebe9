"""The settings of a run, and how flags, a recipe and the defaults combine into them."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, JsonValue

from trl_watermark.errors import WatermarkError, first_line, require_known
from trl_watermark.runs.yaml_files import read_yaml, shipped
from trl_watermark.settings import Count, CountOrZero, Number, Positive, Settings, Share, Whole, validated

PATH_SETTINGS = ("model", "dataset", "human_texts", "detector_backbone", "same_as")
QUICK_CHECK_TEXTS = 48  # More would take longer than `trlwm mark` takes to fit.

CheckTexts = Annotated[Whole, Field(ge=16)]


class TrainerSettings(Settings):
    """What supervised and reward training share."""

    learning_rate: Positive = Field(description="The optimiser's peak rate.")
    lora_rank: CountOrZero = Field(0, description="0 trains the whole model.")
    batch_size: Count = Field(8, description="Rows in a step.")
    max_length: Count = Field(512, description="Most tokens in a row.")


class SupervisedTraining(TrainerSettings):
    steps: Count = Field(description="Optimiser steps.")


class RewardTraining(TrainerSettings):
    model: str = Field(description="The model to start from.")
    dataset: str = Field(description="Rows with `chosen` and `rejected`.")
    dataset_config: str | None = Field(None, description="A Hub dataset's configuration.")
    epochs: Positive = Field(1, description="Passes over the pairs.")
    max_pairs: Count | None = Field(None, description="Read only the first ones.")


class RewardDefinition(Settings):
    """A trained `model` or how to `train` one, with the options of `RewardModel`."""

    model: str | None = Field(None, description="A sequence classifier's Hub id or folder.")
    train: RewardTraining | None = Field(None, description="In place of `model`: how to train one.")
    label: str | None = Field(None, description="Of a model with several, the label whose log-odds are the reward.")
    sign: Literal[1, -1] = Field(1, description="-1 for a cost model.")
    reads_prompt: bool | None = Field(None, description="Score the prompt too. By default, if there is one output.")
    template: str | None = Field(None, description="The text to score, with `{prompt}` and `{response}`.")

    @classmethod
    def named(cls, name: str) -> Self:
        """A shipped definition, a YAML file, or else a model's Hub id or folder."""
        if name not in shipped("reward_models") and not name.endswith((".yaml", ".yml")):
            return validated(cls, {"model": name})
        definition = validated(cls, read_yaml(name, "reward_models"))
        if (definition.model is None) == (definition.train is None):
            raise WatermarkError(f"{name} must have either `model` or `train`.")
        return definition


class RunSettings(Settings):
    """What `trlwm mark` and `trlwm align` share."""

    model: str = Field(description="Hub id or folder of the starting model.")
    dataset: str | None = Field(None, description="Prompts: a file or a Hub dataset. By default, built-in ones.")
    dataset_config: str | None = Field(None, description="A Hub dataset's configuration.")
    chat_template_kwargs: dict[str, JsonValue] = Field(
        {}, description="For the chat template, such as `{enable_thinking: false}` or `tools`. A row's own come first."
    )
    check_tokens: Count = Field(128, description="Most tokens in each text of the closing check.")


class MarkRecipe(RunSettings):
    """What `trlwm mark` marks, and how."""

    command: Literal["mark"] = "mark"
    check_texts: CheckTexts | None = Field(
        None, description=f"Texts in the closing check and the release check. By default {QUICK_CHECK_TEXTS} and 128."
    )
    chat: bool | None = Field(
        None, description="Put plain prompts through the chat template, as a user's turn. By default, if there is one."
    )
    alpha: Share = Field(0.5, description="Lower makes a stronger mark, at more cost. It must be under 1.")
    same_as: str | None = Field(
        None,
        description="A run whose mark to continue, or `none` for a new mark. By default, the mark whose detector lies "
        "beside the model, if any.",
    )
    key_file: str | None = Field(None, description="A key to reuse, created if it is missing. By default, a new key.")
    detector_settings: dict[str, Any] = Field({}, description="Settings of the keyed detector.")
    device: str | None = Field(
        None, description="`cpu`, `cuda:1` and so on, or `auto` for all GPUs. By default, a GPU if there is one."
    )
    dtype: Literal["float32", "bfloat16"] | None = Field(
        None, description="The type to compute in. By default bfloat16, if the weights are and the hardware has it."
    )
    seed: Annotated[CountOrZero, Field(lt=2**32)] = Field(42, description="Seeds sampling and fitting, never the key.")

    @classmethod
    def resolve(cls, file: str | None, flags: dict[str, Any]) -> Self:
        """Flags override the file."""
        recipe = validated(cls, _with_absolute_paths((read_yaml(file, "recipes") if file else {}) | flags))
        if recipe.alpha == 1:
            raise WatermarkError("An alpha of 1 leaves no watermark. Choose a lower one.")
        if recipe.device is not None and recipe.device != "auto":
            _require_device(recipe.device)
        return recipe


class Recipe(RunSettings):
    """What `trlwm align` trains, and on what. Any other key in a recipe file is a `WatermarkPPOConfig` field."""

    command: Literal["align"] = "align"
    check_texts: CheckTexts = Field(description="Texts in the closing check and the release check.")
    chat: bool = Field(False, description="Put plain prompts through the chat template, as a user's turn.")
    human_texts: str | None = Field(
        None, description="A file or dataset of human text: a classifier's negatives, and the words that attacks add."
    )
    sft: SupervisedTraining | None = Field(
        None, description="First fine-tune on the dataset's answers. The result is the starting model."
    )
    reward_model: str | dict[str, Number] = Field(
        description="A Hub id, folder, YAML file or shipped name, or several with weights: `{sentiment: 1, safety: 2}`."
    )
    reward_label: str | None = Field(None, description="The label to reward, if the reward model has several.")
    lora_rank: CountOrZero = Field(description="0 for full fine-tuning. Then also set a `learning_rate` near 1e-5.")
    lora_depth: Annotated[Share, Field(gt=0)] = Field(description="The share of layers, from the top, to adapt.")
    load_in_4bit: bool = Field(False, description="Quantised LoRA. The saved model is dequantised.")
    training: dict[str, Any]

    @classmethod
    def resolve(cls, name: str | None, flags: dict[str, Any], training_fields: dict[str, Any]) -> Self:
        """Flags override the recipe, which overrides the default. `training_fields` maps names to their types."""
        settings = read_yaml("default", "recipes") | (read_yaml(name, "recipes") if name else {})
        if flags.get("detector") not in (None, settings.get("detector", "keyed")):
            settings.pop("detector_settings", None)  # They were another kind's.
        settings = _with_absolute_paths(settings | flags)
        own_fields = cls.model_fields.keys() - {"training", "command"}
        require_known(settings, own_fields | training_fields.keys())
        settings["reward_model"] = _absolute_rewards(settings["reward_model"])
        training = {k: validated(training_fields[k], v, k) for k, v in settings.items() if k not in own_fields}
        return validated(cls, {k: v for k, v in settings.items() if k in own_fields} | {"training": training})

    @property
    def alpha(self) -> float:
        return self.training["alpha"]

    @property
    def reward_weights(self) -> dict[str, float]:
        if self.alpha == 0:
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


def _require_device(name: str) -> None:
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # Each backend has its own way to be absent.
        raise WatermarkError(f"The device {name!r} can't be used: {first_line(error)}") from None


def _with_absolute_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """So that resuming and releasing work from any directory."""
    paths = {key: _absolute(settings[key]) for key in PATH_SETTINGS if key in settings}
    if isinstance(settings.get("key_file"), str):
        paths["key_file"] = str(Path(settings["key_file"]).expanduser().resolve())
    return settings | paths


def _absolute(value: Any) -> Any:
    is_path = isinstance(value, str) and Path(value).expanduser().exists()
    return str(Path(value).expanduser().resolve()) if is_path else value


def _absolute_rewards(value: Any) -> Any:
    if isinstance(value, dict):
        return {_absolute_rewards(name): weight for name, weight in value.items()}
    return value if value in shipped("reward_models") else _absolute(value)
