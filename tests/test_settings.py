from dataclasses import dataclass
from typing import Literal, get_type_hints

import pytest

from trl_watermark.errors import WatermarkError
from trl_watermark.settings import Count, Positive, Settings, Share, validate_fields, validated


class Stage(Settings):
    steps: Count
    rate: Positive | None = None


class Plan(Settings):
    alpha: Share = 0.5
    stage: Stage | None = None
    rewards: str | dict[str, float] = "none"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"alpha": 3}, "Bad value 3 for alpha: .* 1"),
        ({"alpha": True}, "Bad value True for alpha"),
        ({"alpha": float("nan")}, "Bad value nan for alpha"),
        ({"stage": {"steps": 1, "rate": float("inf")}}, "Bad value inf for stage.rate"),
        ({"stage": {"steps": 1.5}}, "Bad value 1.5 for stage.steps"),
        ({"stage": {"steps": 0}}, "Bad value 0 for stage.steps"),
        ({"stage": {}}, "The setting stage.steps is missing"),
        ({"stage": {"step": 1}}, "Unknown setting 'step'. Did you mean 'steps'"),
        ({"rewards": 7}, "Bad value 7 for rewards:"),
        ({"alpha": "x" * 10_000}, r"^.{,200}$"),
    ],
)
def test_a_bad_setting_is_named(values, message):
    with pytest.raises(WatermarkError, match=message):
        validated(Plan, values)


def test_a_number_that_yaml_reads_as_text_is_converted():
    assert validated(Plan, {"stage": {"steps": 2, "rate": "1e-3"}}).stage == Stage(steps=2, rate=0.001)


def test_a_dataclass_checks_its_own_fields_and_leaves_inherited_ones():
    @dataclass
    class Theirs:
        loose: int = 0

    @dataclass
    class Ours(Theirs):
        rate: Positive | None = None
        kind: Literal["a", "b"] = "a"

        def __post_init__(self):
            validate_fields(self, Ours)

    assert vars(Ours(loose="any", rate="1e-3")) == {"loose": "any", "rate": 0.001, "kind": "a"}
    assert get_type_hints(Ours)["rate"] == float | None  # What `HfArgumentParser` reads.
    with pytest.raises(WatermarkError, match="Bad value 'c' for kind"):
        Ours(kind="c")
