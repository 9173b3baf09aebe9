"""Turning a folder that the user names into what `evaluate` and `release` work on."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from trl_watermark.detectors.storage import locate
from trl_watermark.errors import WatermarkError
from trl_watermark.evaluation.subject import Subject
from trl_watermark.release.card import Training
from trl_watermark.runs.folder import Run
from trl_watermark.runs.prompts import dataset_name
from trl_watermark.runs.recipe import Recipe
from trl_watermark.runs.rewards import rewards_of
from trl_watermark.training.origin import ORIGIN_FORMAT, ORIGIN_NAME, Origin, public_name, saved_subject
from trl_watermark.training.rewards.models import Rewards


def evaluation_folder(folder: Path) -> Path:
    """Where `evaluate` writes by default. A report quotes samples, so it stays out of a trainer's model folder."""
    return Run(folder).evaluation if Run(folder).has_started else locate(folder) / "evaluation"


@contextmanager
def opened_subject(folder: Path, report: Path | None = None) -> Iterator[Subject]:
    """A run, or a model that a trainer saved. `report` defaults to that of `trlwm evaluate`."""
    if not folder.is_dir():
        raise WatermarkError(f"{folder} doesn't exist.")
    if report is None and (evaluation_folder(folder) / "report.json").exists():
        report = evaluation_folder(folder) / "report.json"
    run = Run(folder)
    with nullcontext(subject_of(run, report)) if run.has_started else saved_subject(folder, report) as subject:
        yield subject


def subject_of(run: Run, report: Path | None = None) -> Subject:
    if not run.has_model:
        raise WatermarkError(f"{run.folder} holds no finished run. Go on with `trlwm align --resume`.")
    recipe = run.recipe()
    rewards = rewards_of(run, recipe) if isinstance(recipe, Recipe) else None
    if isinstance(recipe, Recipe) and not (run.detector / ORIGIN_NAME).exists():
        origin = _origin_of(run, recipe, rewards)
    else:
        origin = ORIGIN_FORMAT.read_as(Origin, run.detector / ORIGIN_NAME)
    name = unmarked = origin.starting_model
    if isinstance(recipe, Recipe) and not origin.training.stages:  # With `sft`, the unmarked model lies in the run.
        name, unmarked = recipe.model, run.starting_model(recipe)
    return Subject(
        model=run.model,
        detector=run.detector,
        starting_model=None if origin.is_backbone else unmarked,
        prompts=run.held_out_prompts(),
        reward=rewards,
        starting_model_name=name,
        training=origin.training,
        report=report,
        template_options=recipe.chat_template_kwargs,
    )


def _origin_of(run: Run, recipe: Recipe, rewards: Rewards | None) -> Origin:
    """What the recipe tells. A run of format 1 stored no more."""
    prompts = run.held_out_prompts()
    training = Training(
        method="PPO",
        base_model=public_name(recipe.model),
        alpha=recipe.alpha,
        reward_model=public_name(rewards.model_name) if rewards and rewards.model_name else None,
        dataset=dataset_name(recipe, prompts),
    )
    return Origin.of(recipe.model, not recipe.training.get("detector_backbone"), training, prompts)
