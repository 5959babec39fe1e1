"""Data frames that are already in memory."""

from typing import Any

import polars as pl


def to_polars(frame: Any) -> pl.DataFrame:
    """pandas is converted column by column, because Polars' own conversion needs PyArrow."""
    if isinstance(frame, pl.DataFrame):
        return frame
    if frame.index.names == [None] and frame.index.dtype.kind == "M":
        frame = frame.rename_axis("index")
    keys = [name for name in frame.index.names if name is not None and name not in frame]
    columns = []
    for name, column in (frame.reset_index(keys) if keys else frame).items():
        values = column.to_numpy()
        if values.dtype.kind in "mM":  # Polars has no unit of seconds
            values = values.astype(f"{values.dtype.kind}8[us]")
        if values.dtype == object:
            values = [
                None if empty else _plain(cell) for cell, empty in zip(values, column.isna(), strict=True)
            ]
        columns.append(pl.Series(str(name), values, strict=False))
    return pl.DataFrame(columns)


def _plain(cell: Any) -> Any:
    return cell.tolist() if hasattr(cell, "tolist") else cell
