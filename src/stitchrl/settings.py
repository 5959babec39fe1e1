"""Settings are frozen, typed records. Unknown keys and bad values are refused by name."""

from collections.abc import Mapping
from numbers import Integral
from types import NoneType
from typing import Annotated, Any, get_args

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from stitchrl.errors import StitchError, choices
from stitchrl.spaces import Record

LARGEST_NUMBER = 10**9  # of any whole number, such as `steps`
LARGEST = {  # by how the setting's name ends. For a list of widths, of each
    "batch_size": 2**20,
    **dict.fromkeys(("hidden", "width", "features", "bins"), 2**14),
    **dict.fromkeys(("context", "members", "samples", "copies", "neighbours", "backup_steps"), 2**12),
    **dict.fromkeys(("layers", "modes", "chunk", "passes", "frame_stack", "shift"), 2**8),
}
MOST_WEIGHTS = 2 * 10**9  # of one network


class Config(Record):
    model_config = ConfigDict(allow_inf_nan=False, validate_default=True)

    @field_validator("*")
    @classmethod
    def _within_limits(cls, value: Any, info: ValidationInfo) -> Any:
        most = next((LARGEST[end] for end in LARGEST if str(info.field_name).endswith(end)), LARGEST_NUMBER)
        if any(
            isinstance(size, int) and size > most for size in (value if isinstance(value, tuple) else [value])
        ):
            raise ValueError(f"is over the limit of {most:,}")
        return value


def check_weights(count: int) -> None:
    if count > MOST_WEIGHTS:
        raise StitchError(
            f"These settings make a network of {count:,} weights, over the limit of {MOST_WEIGHTS:,}. "
            "Lower its widths, layers or members."
        )


def _split_widths(value: Any) -> Any:
    if isinstance(value, str):
        return [width for width in value.strip("[]() ").split(",") if width]
    return [value] if isinstance(value, Integral) else value


Widths = Annotated[
    tuple[PositiveInt, ...], BeforeValidator(_split_widths), Field(min_length=1, max_length=LARGEST["layers"])
]
Fraction = Annotated[float, Field(ge=0, le=1)]
InnerFraction = Annotated[float, Field(gt=0, lt=1)]


def parse[C: Config](kind: type[C], values: Mapping[str, Any], owner: str) -> C:
    """Build `kind` from values or from their text, as `--set` gives them."""
    for key in values:
        if key not in kind.model_fields:
            raise StitchError(f"{owner} has no setting {key!r}. {choices(key, sorted(kind.model_fields))}")
    optional = {key for key in values if NoneType in get_args(kind.model_fields[key].annotation)}
    unset = {key: None for key in optional if str(values[key]).lower() in ("none", "null")}
    try:
        return kind.model_validate({**values, **unset})
    except ValidationError as error:
        place = error.errors()[0]["loc"][:1]
        # A union reports one reason for each of its members.
        reasons = [fault["msg"] for fault in error.errors() if fault["loc"][:1] == place]
        reason = ", or ".join(text.removeprefix("Value error, ").removeprefix("Input ") for text in reasons)
        where = f"{place[0]}={values.get(str(place[0]))!r} " if place else ""
        raise StitchError(f"Bad setting for {owner}: {where}{reason}.") from None
