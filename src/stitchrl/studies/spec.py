"""A study's file."""

import os
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from string import Template
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    JsonValue,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    model_validator,
)

from stitchrl.data.options import Options
from stitchrl.errors import StitchError, choices
from stitchrl.spaces import Record


def _distinct[T](values: list[T]) -> list[T]:
    for place, value in enumerate(values):
        if value in values[:place]:
            raise ValueError(f"{value!r} is given twice")
    return values


type Some[T] = Annotated[list[T], Field(min_length=1), AfterValidator(_distinct)]
Name = Annotated[str, Field(min_length=1)]
Reference = Annotated[Some[FiniteFloat], Field(min_length=2, max_length=2)]
Values = dict[str, JsonValue]
LOAD_OPTIONS = [option.name for option in fields(Options) if option.name != "env"]


class Section(Record):
    model_config = ConfigDict(strict=True)

    @classmethod
    def known(cls) -> list[str]:
        return list(cls.model_fields)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.known():
                raise ValueError(f"There is no key {key!r}. {choices(key, cls.known())}")
        return given


class LogSpec(Section):
    """Its further keys are the options of `load`."""

    model_config = ConfigDict(extra="allow")

    data: Name | Some[Name] | Annotated[dict[Name, Name], Field(min_length=1)]
    env: Name | list[Name] | None = None
    env_settings: Values = {}
    holdout: float = Field(0.0, ge=0, lt=1)
    reference_returns: Reference | dict[str, Reference] | None = None

    @classmethod
    def known(cls) -> list[str]:
        return [*cls.model_fields, *LOAD_OPTIONS]


class MethodSpec(Section):
    algo: Name | None = None
    label: Name | None = None
    preset: Name | None = None
    settings: Values = {}
    grid: dict[str, Some[JsonValue]] = {}
    variants: Some[Values] = [{}]
    logs: Some[str] | None = None
    seeds: Some[NonNegativeInt] | None = None
    episodes: PositiveInt | None = None


class StudySpec(Section):
    logs: Annotated[dict[Name, LogSpec], Field(min_length=1)]
    methods: Annotated[list[MethodSpec], Field(min_length=1)]
    seeds: Some[NonNegativeInt] = [0, 1, 2]
    episodes: PositiveInt = 100
    max_steps: PositiveInt | None = None
    settings: Values = {}
    baseline: Name | None = None
    device: Literal["cpu", "cuda"] = "cpu"
    out: Name | None = None


def read_spec(path: Path) -> StudySpec:
    if not path.is_file() or path.suffix.lower() != ".toml":
        raise StitchError(f"There is no study at {path}. Give a .toml file.")
    with error_context(path):
        try:
            given = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise StitchError(f"This is not TOML in UTF-8: {error}.") from None
        try:
            return StudySpec.model_validate(given)
        except ValidationError as error:
            raise StitchError(describe(error, given)) from None


def describe(error: ValidationError, given: Any) -> str:
    """The first fault, with its key as the file spells it."""
    faults = [(_key(fault["loc"], given), fault) for fault in error.errors()]
    key, first = faults[0]
    if first["type"] == "missing":
        return f"{key}{': ' if key else ''}The key {first['loc'][-1]!r} is missing."
    # A union reports one reason for each of its members.
    reasons = dict.fromkeys(fault["msg"] for own, fault in faults if own == key)
    reason = ", or ".join(text.removeprefix("Value error, ").removeprefix("Input ") for text in reasons)
    return f"{key}{': ' if key else ''}{reason.rstrip('.')}."


def _key(place: tuple[int | str, ...], given: Any) -> str:
    key = ""
    for part in place:  # which also names the members of unions
        if isinstance(given, dict) and part in given:
            key, given = f"{key}.{part}", given[part]
        elif isinstance(given, list) and isinstance(part, int):
            key, given = f"{key}[{part}]", given[part]
    return key.removeprefix(".")


@contextmanager
def error_context(place: object) -> Iterator[None]:
    """Name the file or key that a mistake in the block comes from."""
    try:
        yield
    except StitchError as error:
        raise StitchError(f"{place}: {error}") from None


def expand(text: str) -> str:
    """`~`, `$NAME` and `${NAME}`, as a shell would. `$$` is a dollar sign."""
    for name in (template := Template(text)).get_identifiers():
        if not os.environ.get(name):
            raise StitchError(f"The variable ${name} in {text!r} is not set. Export it, or write the path.")
    return os.path.expanduser(template.safe_substitute(os.environ))  # noqa: PTH111 (Path would mangle ids)


def output_folder(path: Path, spec: StudySpec) -> Path:
    with error_context(f"{path}: out"):
        return path.parent / (expand(spec.out) if spec.out else path.stem)
