"""The reward models of a run."""

from trl_watermark.runs.folder import Run
from trl_watermark.runs.recipe import Recipe
from trl_watermark.training.rewards.models import RewardModel, Rewards


def reward_models(run: Run, recipe: Recipe, trained: bool) -> dict[str, RewardModel]:
    """Those that the run trains, or else those that it names."""
    return {
        name: RewardModel.from_pretrained(
            definition.model or str(run.trained_reward(name)), **definition.model_dump(exclude={"model", "train"})
        )
        for name, definition in recipe.reward_definitions().items()
        if (definition.train is not None) == trained
    }


def rewards_of(run: Run, recipe: Recipe) -> Rewards | None:
    models = reward_models(run, recipe, trained=False) | reward_models(run, recipe, trained=True)
    return Rewards.of(list(models.values()), [recipe.reward_weights[name] for name in models]) if models else None
