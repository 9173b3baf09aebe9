"""Accuracy on tasks, through lm-eval: its own by name or YAML file, and files of questions with their answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, StringConstraints

from trl_watermark.data.readers import read_rows
from trl_watermark.errors import WatermarkError, loading
from trl_watermark.evaluation.figures import Figure, accuracy_change, average, tagged
from trl_watermark.evaluation.writer import Writer
from trl_watermark.files import sha256_file
from trl_watermark.settings import CountOrZero, validated

AVERAGE = "average over the tasks"
FEW_SHOT_SEED = 1234  # lm-eval's own. Every model must be shown the same examples.

type Outcomes = Mapping[str, Sequence[float]]  # For each task, 1 for each item that was right.
Text = Annotated[str, StringConstraints(pattern=r"\S")]


@dataclass(frozen=True)
class Task:
    parts: dict[str, Any]  # lm-eval's tasks by name. A group, such as MMLU, has many, and their items are pooled.
    file_hash: str | None  # So that results on an earlier version of a file aren't reused.


class Item(BaseModel):
    """With one choice, it is right if greedy decoding writes that. With more, if `answer` is the likeliest's index."""

    task: Text
    context: Text
    choices: list[Text] = Field(min_length=1)
    answer: CountOrZero


def load_tasks(sources: Sequence[str]) -> dict[str, Task]:
    """Each source is a name that lm-eval knows, a YAML file of its kind, or a file of `Item`s."""
    if sources and find_spec("lm_eval") is None:
        raise WatermarkError("Tasks need lm-eval. Install it with `pip install lm-eval`, or the `tasks` extra.")
    tasks: dict[str, Task] = {}
    for source in dict.fromkeys(sources):
        path = Path(source)
        holds_items = path.is_file() and path.suffix not in (".yaml", ".yml")
        for name, parts in (_from_items(source) if holds_items else _from_lm_eval(source)).items():
            if name in tasks:
                raise WatermarkError(f"Two tasks are named {name!r}. Rename the one in {source}.")
            tasks[name] = Task(parts, sha256_file(path) if path.is_file() else None)
    return tasks


def task_outcomes(writer: Writer, tasks: Mapping[str, Task], items: slice = slice(None)) -> dict[str, list[float]]:
    """`items` picks from each task, or from each task of a group."""
    from lm_eval import evaluate

    from trl_watermark.evaluation.lm_eval_model import WriterLM

    outcomes: dict[str, list[float]] = {}
    for name in tasks:
        parts = tasks[name].parts
        chosen = {part: list(range(len(task.eval_docs))[items]) for part, task in parts.items()}
        if not all(chosen.values()):
            raise WatermarkError(f"The task {name!r} has no item in that range.")
        for task in parts.values():
            task.set_fewshot_seed(FEW_SHOT_SEED)
        logged = evaluate(WriterLM(writer), {"tasks": parts}, samples=chosen, bootstrap_iters=0)["samples"]
        outcomes[name] = [
            float(row[_accuracy_metric(task)])
            for part, task in parts.items()
            for row in logged[part]
            if row["filter"] == logged[part][0]["filter"]
        ]
        if not all(0 <= outcome <= 1 for outcome in outcomes[name]):
            raise WatermarkError(f"The task {name!r} scores its items outside 0 to 1, so it has no accuracy.")
    return outcomes


def task_changes(before: Outcomes, after: Outcomes) -> list[Figure]:
    """Each task's paired change in accuracy, after their average if there are several."""
    changes = tagged((accuracy_change(name, before[name], after[name]) for name in before), topic="tasks")
    return [average(AVERAGE, changes), *changes] if len(changes) > 1 else changes


def _from_lm_eval(source: str) -> dict[str, dict[str, Any]]:
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_defaults=not Path(source).is_file())  # Listing its own takes seconds.
    if source not in manager.all_tasks and not Path(source).is_file():
        raise WatermarkError(f"The task {source!r} is neither a file nor a name that `lm-eval ls tasks` lists.")
    with loading(source):
        parts = manager.load(source)["tasks"]
    for task in parts.values():
        _accuracy_metric(task)
        if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
            raise WatermarkError(f"The task {source!r} runs a model's code or needs images. Run it in lm-eval itself.")
    return {source if source in manager.all_tasks else Path(source).stem: parts}


def _accuracy_metric(task: Any) -> str:
    """The task's first metric that is a mean over items, and better when higher."""
    from lm_eval.api.metrics import mean

    for metric, aggregation in task.aggregation().items():
        if aggregation is mean and task.higher_is_better().get(metric):
            return metric
    raise WatermarkError(f"The task {task.task_name!r} has no accuracy for each item, so it can't be paired.")


def _from_items(path: str) -> dict[str, dict[str, Any]]:
    grouped: dict[str, list[dict[str, Any]]] = {}
    for row in read_rows(path):
        try:
            item = validated(Item, {"task": Path(path).name} | row.fields)
        except WatermarkError as error:
            raise WatermarkError(f"{row.location} isn't a task's item. {error}") from None
        if item.answer >= len(item.choices):
            raise WatermarkError(f"{row.location}: 'answer' counts from 0, and there are {len(item.choices)} choices.")
        grouped.setdefault(item.task, []).append(item.model_dump())
    if not grouped:
        raise WatermarkError(f"{path} holds no item.")
    return {name: {name: _task(name, items)} for name, items in grouped.items()}


def _task(name: str, items: list[dict[str, Any]]) -> Any:
    from datasets import Dataset
    from lm_eval.api.task import ConfigurableTask

    class ItemTask(ConfigurableTask):
        def download(self, *_: Any, **__: Any) -> None:
            self.dataset = {"test": Dataset.from_list(items)}

    config = {
        "task": name,
        "test_split": "test",
        "output_type": "multiple_choice",
        # Functions, since lm-eval would run a string as a template.
        "doc_to_text": itemgetter("context"),
        "doc_to_choice": lambda item: [choice.lstrip(" ") for choice in item["choices"]],
        "doc_to_target": itemgetter("answer"),
        "process_results": _marked_right,
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    return ItemTask(config=config)


def _marked_right(item: Mapping[str, Any], results: Sequence[tuple[float, bool]]) -> dict[str, float]:
    logprobs, are_greedy = zip(*results, strict=True)
    return {"acc": float(are_greedy[0] if len(results) == 1 else logprobs.index(max(logprobs)) == item["answer"])}
