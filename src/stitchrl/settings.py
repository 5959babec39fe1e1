"""Settings are frozen, typed records. Unknown keys and bad values are refused by name."""

from collections.abc import Mapping
from numbers import Integral
from types import NoneType
from typing import Annotated, Any, get_args

from pydantic import BeforeValidator, ConfigDict, Field, PositiveInt, ValidationError

from stitchrl.errors import StitchError, choices
from stitchrl.spaces import Record


class Config(Record):
    model_config = ConfigDict(allow_inf_nan=False, validate_default=True)


def _split_widths(value: Any) -> Any:
    if isinstance(value, str):
        return [width for width in value.strip("[]() ").split(",") if width]
    return [value] if isinstance(value, Integral) else value


Widths = Annotated[tuple[PositiveInt, ...], BeforeValidator(_split_widths), Field(min_length=1)]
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
