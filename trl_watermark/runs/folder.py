"""A run's folder: what lies where, and who may write there."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from trl_watermark.data.prompts import Prompt
from trl_watermark.detectors.key import require_private_place
from trl_watermark.errors import WatermarkError
from trl_watermark.files import Format
from trl_watermark.runs.recipe import MarkRecipe, Recipe
from trl_watermark.training.lineage import RUN_FORMAT, RUN_NAME
from trl_watermark.training.processes import is_main

PROMPTS_FORMAT = Format("prompts", 1)
LOG_FORMAT = Format("log", 1)


@dataclass(frozen=True)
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
    def settings(self) -> Path:
        return self.folder / RUN_NAME

    @property
    def held_out(self) -> Path:
        return self.folder / "held_out.json"

    @property
    def log(self) -> Path:
        return self.folder / "log.json"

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
        return self.settings.exists()

    @property
    def has_model(self) -> bool:
        """The model is written last and in one step, so this means that training is over."""
        return (self.model / "config.json").exists() and any(self.model.glob("*.safetensors"))

    def recipe(self) -> Recipe | MarkRecipe:
        if RUN_FORMAT.read(self.settings).get("command") == "mark":
            return RUN_FORMAT.read_as(MarkRecipe, self.settings)
        return RUN_FORMAT.read_as(Recipe, self.settings)

    def recipe_to_resume(self, wanted: Recipe, chosen: Collection[str]) -> Recipe:
        """The run's own. `chosen` names the settings of `wanted` that the user gave, which must agree with it."""
        recipe = self.recipe()
        if not isinstance(recipe, Recipe):
            raise WatermarkError(f"{self.folder} holds a finished run of `trlwm mark`, which has nothing to resume.")
        if changed := [name for name in wanted.differences(recipe) if name in chosen]:
            raise WatermarkError(f"--resume can't change the run's settings, and these differ: {changed}.")
        return recipe

    def held_out_prompts(self) -> list[Prompt]:
        return [Prompt(**prompt) for prompt in PROMPTS_FORMAT.read(self.held_out)["prompts"]]

    def start(self, recipe: Recipe | MarkRecipe, held_out: list[Prompt]) -> None:
        RUN_FORMAT.write(self.settings, recipe.model_dump(mode="json"))
        prompts = [{"ids": prompt.ids, "content": prompt.content} for prompt in held_out]
        PROMPTS_FORMAT.write(self.held_out, {"prompts": prompts})

    def starting_model(self, recipe: Recipe) -> str:
        return recipe.model if recipe.sft is None else str(self.fine_tuned)

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """Hold the folder against other processes, having checked that nothing in it would be lost."""
        if resume and not self.has_started:
            raise WatermarkError(f"{self.folder} holds no run to resume.")
        if not resume and is_main():
            require_private_place(self.folder)
        try:
            with FileLock(self.folder / ".lock", timeout=0) if is_main() else nullcontext():
                if not resume and is_main():
                    self._require_vacant()
                yield
        except Timeout:
            raise WatermarkError(f"Another process is working in {self.folder}.") from None

    def _require_vacant(self) -> None:
        if self.has_started:
            advice = (
                ""
                if self.report.exists() or self.recipe().command == "mark"
                else ", or finish it with `trlwm align --resume`"
            )
            raise WatermarkError(f"{self.folder} holds another run. Choose another --output{advice}.")
        folders = (self.model, self.detector, self.checkpoints, self.private_checkpoints, self.fine_tuned)
        for path in (*folders, self.trained_rewards, self.held_out, self.log, self.report):
            if path.exists():
                raise WatermarkError(f"{path} exists, and a run would replace it. Choose another --output.")
