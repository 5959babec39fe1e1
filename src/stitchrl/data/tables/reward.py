"""A reward that is computed from a table's columns."""

from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stitchrl.data.readers import roles
from stitchrl.errors import StitchError, choices

Formula = Callable[[pl.DataFrame], Any]


def parse(reward: str | Formula, columns: list[str], source: str) -> tuple[Formula, list[str]]:
    """A SQL expression or a function -> a function of the table, and the columns that it needs."""
    if callable(reward):
        return reward, columns
    try:
        expression = pl.sql_expr(reward)
    except (pl.exceptions.PolarsError, OSError) as error:
        raise StitchError(
            f'--reward {reward!r} is neither a column nor a SQL expression such as -abs("gap (m)" - 30) - '
            f"power(accel, 2): {str(error).splitlines()[0]}. {choices(reward, columns)}"
        ) from error
    names = {name: roles.find([name], columns, "reward", source)[0] for name in expression.meta.root_names()}
    renamed = [pl.col(column).alias(name) for name, column in names.items()]
    return lambda table: table.with_columns(renamed).with_columns(_=expression)["_"], list(names.values())


def compute(formula: Formula, table: Any, rows: int) -> NDArray[np.float64]:
    try:
        result = formula(table)
        values = np.asarray(table.select(result) if isinstance(result, pl.Expr) else result, dtype=np.float64)
    except Exception as error:
        raise StitchError(
            f"The reward could not be computed from whole columns: {type(error).__name__}: {error}"
        ) from error
    if values.size != rows:
        raise StitchError(
            f"The reward must have one value for each of the {rows:,} rows, not shape {values.shape}."
        )
    return values.ravel()
