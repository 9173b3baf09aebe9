"""How settings are checked: declare each one's type and bounds, and a bad value is a `WatermarkError` that names it."""

import inspect
import reprlib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from trl_watermark.errors import WatermarkError, require_known


def _no_truth_value(value: Any) -> Any:
    """YAML reads `alpha: yes` as True, which would pass for 1."""
    if isinstance(value, bool):
        raise PydanticCustomError("number_type", "Input should be a number")
    return value


# Plain aliases, not `type` statements: `HfArgumentParser` must see `float` and `int` through them.
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_no_truth_value)]
Share = Annotated[Number, Field(ge=0, le=1)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Whole = Annotated[int, BeforeValidator(_no_truth_value)]
Count = Annotated[Whole, Field(gt=0)]
CountOrZero = Annotated[Whole, Field(ge=0)]


class Settings(BaseModel):
    """A group of settings, to build with `validated`. A misspelt name is refused, with the nearest one."""

    @model_validator(mode="before")
    @classmethod
    def _require_known(cls, values: Any) -> Any:
        require_known(values if isinstance(values, dict) else (), cls.model_fields)
        return values


def validated(kind: Any, value: Any, name: str = "") -> Any:
    """`value` as a `kind`: any type that pydantic knows. YAML reads `1e-3` as text, for one, and this converts it."""
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]
        if isinstance(cause := problem.get("ctx", {}).get("error"), WatermarkError):
            raise cause from None
        path = [name] * bool(name) + _keys_along(problem["loc"], value)
        if problem["type"] == "missing":
            raise WatermarkError(f"The setting {'.'.join([*path, str(problem['loc'][-1])])} is missing.") from None
        expectation = problem["msg"][0].lower() + problem["msg"][1:]
        place = ".".join(path) or "the settings"
        raise WatermarkError(f"Bad value {reprlib.repr(problem['input'])} for {place}: {expectation}.") from None


def validate_fields(instance: object, owner: type) -> None:
    """Check and convert, in place, the dataclass fields that `owner` itself declares. For a `__post_init__`."""
    for name, kind in inspect.get_annotations(owner).items():
        setattr(instance, name, validated(kind, getattr(instance, name), name))


def _keys_along(location: Iterable[int | str], value: Any) -> list[str]:
    """The part of an error's location that the user wrote. Pydantic adds the names of a union's members."""
    keys = []
    for step in location:
        if isinstance(value, Mapping) and step in value:
            keys.append(str(step))
            value = value[step]
    return keys
