"""A run's folder."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from trl_watermark.data.corpus import CORPUS_NAME
from trl_watermark.data.prompts import Prompt
from trl_watermark.detectors.key import require_private_place
from trl_watermark.detectors.storage import locate
from trl_watermark.errors import WatermarkError
from trl_watermark.files import Format
from trl_watermark.release.card import Training
from trl_watermark.release.export import Source
from trl_watermark.runs.recipe import Recipe
from trl_watermark.training.config import WatermarkConfig, WatermarkPPOConfig
from trl_watermark.training.origin import public_dataset, public_name, saved_source
from trl_watermark.training.processes import is_main
from trl_watermark.training.rewards.models import RewardModel, Rewards

RUN_FORMAT = Format("run", 1)
PROMPTS_FORMAT = Format("prompts", 1)
LOG_FORMAT = Format("log", 1)
# `trlwm align` decides these itself, and a token must never be stored.
NOT_FOR_RECIPES = ("output_dir", "disable_tqdm", "push_to_hub", "hub_token", "reward_weights")


@dataclasses.dataclass(frozen=True)
class Run:
    """The files of one run. Only `model` is fit to publish."""

    folder: Path

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def detector(self) -> Path:
        return self.folder / "detector"

    @property
    def checkpoints(self) -> Path:
        return self.folder / "checkpoints"

    @property
    def private_checkpoints(self) -> Path:
        return self.folder / "checkpoints-detector"

    @property
    def report(self) -> Path:
        return self.folder / "report.json"

    @property
    def fine_tuned(self) -> Path:
        return self.folder / "sft"

    @property
    def evaluation(self) -> Path:
        return self.folder / "evaluation"

    @property
    def trained_rewards(self) -> Path:
        return self.folder / "rewards"

    def trained_reward(self, name: str) -> Path:
        return self.trained_rewards / Path(name).stem

    @property
    def has_started(self) -> bool:
        return (self.folder / "run.json").exists()

    def recipe(self) -> Recipe:
        return RUN_FORMAT.read_as(Recipe, self.folder / "run.json")

    def held_out_prompts(self) -> list[Prompt]:
        return [Prompt(**prompt) for prompt in PROMPTS_FORMAT.read(self.folder / "held_out.json")["prompts"]]

    def start(self, recipe: Recipe, held_out: list[Prompt]) -> None:
        prompts = [{"ids": prompt.ids, "content": prompt.content} for prompt in held_out]
        PROMPTS_FORMAT.write(self.folder / "held_out.json", {"prompts": prompts})
        RUN_FORMAT.write(self.folder / "run.json", recipe.model_dump(mode="json"))

    def starting_model(self, recipe: Recipe) -> str:
        return recipe.model if recipe.sft is None else str(self.fine_tuned)

    def reward_models(self, recipe: Recipe, trained: bool) -> dict[str, RewardModel]:
        """Those that this run trains, or else those that it names."""
        return {
            name: RewardModel.from_pretrained(
                definition.model or str(self.trained_reward(name)), **definition.model_dump(exclude={"model", "train"})
            )
            for name, definition in recipe.reward_definitions().items()
            if (definition.train is not None) == trained
        }

    def rewards(self, recipe: Recipe) -> Rewards | None:
        models = self.reward_models(recipe, trained=False) | self.reward_models(recipe, trained=True)
        return Rewards.of(list(models.values()), [recipe.reward_weights[name] for name in models]) if models else None

    def source(self, report: Path | None) -> Source:
        if not self.model.exists():
            raise WatermarkError(f"{self.folder} holds no finished run. Go on with `trlwm align --resume`.")
        recipe = self.recipe()
        rewards = self.rewards(recipe)
        training = Training(
            base_model=public_name(recipe.model),
            alpha=recipe.training["alpha"],
            reward_model=public_name(rewards.model_name) if rewards and rewards.model_name else None,
            dataset=public_dataset(recipe.dataset) if recipe.dataset else CORPUS_NAME,
        )
        starting = self.starting_model(recipe) if recipe.training.get("detector_backbone") else None
        return Source(
            self.model, self.detector, starting, self.held_out_prompts(), rewards, recipe.model, training, report
        )

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """Hold the folder against other processes, having checked that nothing in it would be lost."""
        if resume and not self.has_started:
            raise WatermarkError(f"{self.folder} holds no run to resume.")
        if not resume and is_main():
            require_private_place(self.folder)
            ours = (
                self.model,
                self.detector,
                self.checkpoints,
                self.fine_tuned,
                self.trained_rewards,
                self.folder / "run.json",
                self.report,
            )
            if any(path.exists() for path in ours):
                raise WatermarkError(f"{self.folder} holds another run. Choose another --output, or add --resume.")
        try:
            with FileLock(self.folder / ".lock", timeout=0) if is_main() else nullcontext():
                yield
        except Timeout:
            raise WatermarkError(f"Another process is training in {self.folder}.") from None


def training_fields() -> dict[str, Any]:
    """The config fields that a recipe may set, with their types where those are plain."""
    own = WatermarkConfig.__annotations__ | WatermarkPPOConfig.__annotations__
    plain = (bool, int, float, str, int | None, float | None, bool | None)
    return {
        field.name: own.get(field.name, field.type if field.type in plain else Any)
        for field in dataclasses.fields(WatermarkPPOConfig)
        if field.init and field.name not in NOT_FOR_RECIPES
    }


def evaluation_folder(folder: Path) -> Path:
    """Where `evaluate` writes by default. A report quotes samples, so it stays out of a trainer's model folder."""
    return Run(folder).evaluation if Run(folder).has_started else locate(folder) / "evaluation"


@contextmanager
def opened_source(folder: Path, report: Path | None = None) -> Iterator[Source]:
    """A run of `trlwm align`, or a model that a trainer saved. `report` defaults to that of `trlwm evaluate`."""
    if not folder.is_dir():
        raise WatermarkError(f"{folder} doesn't exist.")
    if report is None and (evaluation_folder(folder) / "report.json").exists():
        report = evaluation_folder(folder) / "report.json"
    with nullcontext(Run(folder).source(report)) if Run(folder).has_started else saved_source(folder, report) as source:
        yield source
