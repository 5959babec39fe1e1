"""A study's file."""

import math
import os
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from string import Template
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    JsonValue,
    PositiveInt,
    ValidationError,
    model_validator,
)

from stitchrl.data.options import Options
from stitchrl.errors import StitchError, choices
from stitchrl.spaces import Record

LARGEST_FILE = 1_000_000  # bytes
DEEPEST = 16  # tables and lists within each other
LONGEST_NAME = 255  # bytes, as in the usual file systems
MOST_RESULTS = 20_000


def _distinct[T](values: list[T]) -> list[T]:
    seen = set()
    for value in values:
        if (key := repr(value) if isinstance(value, list | dict) else value) in seen:
            raise ValueError(f"{value!r} is given twice")
        seen.add(key)
    return values


type Some[T] = Annotated[list[T], Field(min_length=1), AfterValidator(_distinct)]
Name = Annotated[str, Field(min_length=1)]
Reference = Annotated[Some[FiniteFloat], Field(min_length=2, max_length=2)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Episodes = Annotated[int, Field(ge=1, le=1_000_000)]
Values = dict[str, JsonValue]
LOAD_OPTIONS = [option.name for option in fields(Options) if option.name != "env"]


class Section(Record):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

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
    holdout: float | None = Field(None, ge=0, lt=1)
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
    seeds: Some[Seed] | None = None
    episodes: Episodes | None = None

    def count_rows(self) -> int:
        """Without listing them."""
        variants = ([value for value in each.values() if isinstance(value, list)] for each in self.variants)
        return math.prod(map(len, self.grid.values())) * sum(
            math.prod(map(len, lists)) or 1 for lists in variants
        )


class StudySpec(Section):
    logs: Annotated[dict[Name, LogSpec], Field(min_length=1)]
    methods: Annotated[list[MethodSpec], Field(min_length=1)]
    seeds: Some[Seed] = [0, 1, 2]
    episodes: Episodes = 100
    max_steps: PositiveInt | None = None
    settings: Values = {}
    baseline: Name | None = None
    device: Literal["cpu", "cuda"] = "cpu"
    out: Name | None = None
    estimate: Values = {}

    @model_validator(mode="after")
    def _not_too_large(self) -> Self:
        tasks = {name: len(log.data) if isinstance(log.data, dict) else 1 for name, log in self.logs.items()}
        total = 0
        for place, method in enumerate(self.methods):
            columns = sum(tasks.get(name, 1) for name in method.logs or tasks)
            total += method.count_rows() * columns * len(method.seeds or self.seeds)
            if total > MOST_RESULTS:
                count = f"{total:,}" if total < 10**15 else "far more"
                raise ValueError(
                    f"methods[{place}]: A study may have {MOST_RESULTS:,} results (grid × variants × logs × "
                    f"seeds), and this brings it to {count}. Shrink the grid, or split the study"
                )
        return self


def read_spec(path: Path) -> StudySpec:
    if not path.is_file() or path.suffix.lower() != ".toml":
        raise StitchError(f"There is no study at {path}. Give a .toml file.")
    with error_context(path):
        if path.stat().st_size > LARGEST_FILE:
            raise StitchError(
                f"A study's file may have {LARGEST_FILE:,} bytes. Split it into several studies."
            )
        try:
            _check_nesting(given := tomllib.loads(path.read_text(encoding="utf-8-sig")))
        except RecursionError:
            raise StitchError(f"Tables and lists may be nested {DEEPEST} deep.") from None
        except ValueError as error:
            raise StitchError(f"This is not TOML in UTF-8: {error}.") from None
        try:
            return StudySpec.model_validate(given)
        except ValidationError as error:
            raise StitchError(describe(error, given)) from None


def _check_nesting(value: Any, depth: int = 0) -> None:
    if depth > DEEPEST:
        raise RecursionError  # as the parser does, further down
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            _check_nesting(inner, depth + 1)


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
    if "\0" in text or any(len(os.fsencode(name)) > LONGEST_NAME for name in Path(text).parts):
        raise StitchError(f"{text[:80]!r} is not a path that a file can have.")
    for name in (template := Template(text)).get_identifiers():
        if not os.environ.get(name):
            raise StitchError(f"The variable ${name} in {text!r} is not set. Export it, or write the path.")
    return os.path.expanduser(template.safe_substitute(os.environ))  # noqa: PTH111 (Path would mangle ids)


def output_folder(path: Path, spec: StudySpec) -> Path:
    with error_context(f"{path}: out"):
        return path.parent / (expand(spec.out) if spec.out else path.stem)
