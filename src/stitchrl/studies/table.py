"""A study's table, from its results alone."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stitchrl.errors import StitchError, choices
from stitchrl.evaluation.aggregate import Figure, bootstrap, probability_of_improvement
from stitchrl.outputs import Output
from stitchrl.studies import formats
from stitchrl.studies.results import Measure, StudyResult, read_results


def _table_file(pattern: str) -> Output:
    """The whole file must fit, since a table with someone's notes added is theirs."""
    return Output("a study's table", lambda path: re.fullmatch(pattern, path.read_text(encoding="utf-8")))


_FILES = {
    "table.md": _table_file(r"\| Method +\| +Seeds \|.*\n(\|.*\n)+\nCells give the mean ± .*\n"),
    "table.csv": _table_file(
        r"method,(?>.*,mean,mean low,mean high,iqm,iqm low,iqm high,).*\n([^,\n]*,.*\n)+"
    ),
    "table.tex": _table_file(r"% Cells give the mean ± (?s:.*)\\end\{tabular\}\n"),
}


def check_tables(folder: Path) -> None:
    """Refuse a folder in which a table would replace someone else's file."""
    for name, kind in _FILES.items():
        kind.check(folder / name)


class Cell(NamedTuple):
    values: list[float]  # of the seeds that finished
    seeds: int
    failed: int
    inconclusive: int  # of the estimates
    warned: int

    @property
    def mean(self) -> float | None:
        return fmean(self.values) if self.values else None

    @property
    def deviation(self) -> float | None:
        return stdev(self.values) if len(self.values) > 1 else None


class Row(NamedTuple):
    label: str
    cells: dict[str, Cell]  # by column
    mean: Figure | None
    iqm: Figure | None
    improvement: Figure | None  # the probability that one of its runs beats one of the baseline's


@dataclass(frozen=True)
class StudyTable:
    columns: dict[str, Measure]
    rows: list[Row]
    baseline: str

    def markdown(self) -> str:
        return formats.markdown(self.text(), self.notes())

    def latex(self) -> str:
        return formats.latex(self.text(), self.notes())

    def csv(self) -> str:
        """Unrounded, with a column for each number."""
        head = ["method"]
        for column in self._headings():
            head += [column, *(f"{column} {part}" for part in ("sd", "seeds done", "seeds"))]
        for name in ("mean", "iqm", f"P(> {self.baseline})"):
            head += [name, f"{name} low", f"{name} high"]
        lines: list[Sequence[str | float | None]] = [head]
        for row in self.rows:
            line: list[str | float | None] = [row.label]
            for cell in map(row.cells.get, self.columns):
                line += [cell.mean, cell.deviation, len(cell.values), cell.seeds] if cell else [None] * 4
            for figure in (row.mean, row.iqm, row.improvement):
                line += [figure.value, *(figure.interval or (None, None))] if figure else [None] * 3
            lines.append(line)
        return formats.csv(lines)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write table.md, table.csv and table.tex."""
        check_tables(home := Path(folder).expanduser())
        for (name, kind), text in zip(
            _FILES.items(), (self.markdown(), self.csv(), self.latex()), strict=True
        ):
            kind.write(home / name, text.encode())

    def text(self) -> list[list[str]]:
        """The heading and the rows, rounded but not escaped."""
        lines = [["Method", "Seeds", *self._headings(), "Mean", "IQM", f"P(> {self.baseline})"]]
        places = {column: self._places(column) for column in self.columns}
        pooled = max(places.values())
        for row in self.rows:
            seeds = "/".join(map(str, dict.fromkeys(cell.seeds for cell in row.cells.values())))
            cells = [_cell(row.cells.get(column), places[column]) for column in self.columns]
            figures = [_figure(row.mean, pooled), _figure(row.iqm, pooled), _figure(row.improvement, 2)]
            lines.append([row.label, seeds, *cells, *figures])
        return lines

    def notes(self) -> list[str]:
        notes = [
            "Cells give the mean ± the standard deviation over seeds, as normalised scores unless marked as "
            "returns. Brackets give 95% stratified bootstrap intervals."
        ]
        if "gain" in self.columns.values():
            notes.append("A gain is over the logger, as estimated on held-out episodes, with no simulator.")
        if any(cell.warned for row in self.rows for cell in row.cells.values()):
            notes.append("The results file has the runs' warnings.")
        if not _poolable(self.columns):
            notes.append("There is no mean or IQM, because some logs have no reference returns.")
        if any(_matrix(row.cells, self.columns) is None for row in self.rows):
            notes.append(
                "A row is aggregated only if it has the same number of seeds, all finished, on every log."
            )
        return notes

    def _headings(self) -> list[str]:
        return [
            name if measure == "score" else f"{name} ({measure})" for name, measure in self.columns.items()
        ]

    def _places(self, column: str) -> int:
        """One decimal, or more where the column's returns are too small for three digits to show."""
        values = [
            abs(value) for row in self.rows if column in row.cells for value in row.cells[column].values
        ]
        if self.columns[column] == "score" or not any(values):
            return 1
        return max(1, 2 - int(np.floor(np.log10(max(values)))))


def study_table(
    results: str | os.PathLike[str] | Sequence[StudyResult],
    *,
    rows: Sequence[str] | None = None,
    logs: Sequence[str] | None = None,
    baseline: str | None = None,
) -> StudyTable:
    """A study's table. It needs neither the logs nor the runs, and the same results give the same table.

    Args:
        results: A results file, the folder that holds it, or `Study.results`.
        rows: The rows to show, in this order. By default, all.
        logs: The logs to show and aggregate over. By default, all.
        baseline: The row that the others are compared with. By default the study's, or else the first.
    """
    lines = read_results(Path(results).expanduser()) if isinstance(results, str | os.PathLike) else results
    lines = _pick(_pick(lines, "log", logs), "row", rows)
    columns = {line.column: line.measure for line in lines}
    grouped: dict[str, dict[str, dict[int, StudyResult]]] = {}
    for line in lines:
        seeds = grouped.setdefault(line.row, {}).setdefault(line.column, {})
        if seeds.setdefault(line.seed, line) is not line:
            raise StitchError(f"The results have {line.row} on {line.column}, seed {line.seed}, twice.")
        if line.measure != columns[line.column]:
            raise StitchError(
                f"The results on {line.column} mix a {line.measure} with a {columns[line.column]}."
            )
    baseline = baseline or next((line.row for line in lines if line.baseline), lines[0].row)
    if baseline not in grouped:
        raise StitchError(f"There is no row {baseline!r}. {choices(baseline, grouped)}")

    cells = {row: {name: _gather(seeds) for name, seeds in own.items()} for row, own in grouped.items()}
    theirs, made = _matrix(cells[baseline], columns), []
    for row, own in cells.items():
        mean = iqm = improvement = None
        if (ours := _matrix(own, columns)) is not None:
            if _poolable(columns):
                mean, iqm = bootstrap(ours)
            if theirs is not None and row != baseline:  # by ranks within each task, so it needs no scale
                improvement = probability_of_improvement(ours, theirs)
        made.append(Row(row, own, mean, iqm, improvement))
    return StudyTable(columns, made, baseline)


def _pick(lines: Sequence[StudyResult], key: str, names: Sequence[str] | None) -> Sequence[StudyResult]:
    known = dict.fromkeys(getattr(line, key) for line in lines)
    names = [names] if isinstance(names, str) else list(dict.fromkeys(names or ()))
    for name in names:
        if name not in known:
            raise StitchError(f"There is no {key} {name!r}. {choices(name, known)}")
    return [line for name in names for line in lines if getattr(line, key) == name] or lines


def _gather(seeds: dict[int, StudyResult]) -> Cell:
    lines = [seeds[seed] for seed in sorted(seeds)]
    values = [line.value for line in lines if line.value is not None]
    failed = sum(line.status == "failed" for line in lines)
    inconclusive = sum(line.verdict == "inconclusive" for line in lines)
    return Cell(values, len(lines), failed, inconclusive, sum(bool(line.warnings) for line in lines))


def _poolable(columns: dict[str, Measure]) -> bool:
    return set(columns.values()) == {"score"} or len(columns) == 1


def _matrix(cells: dict[str, Cell], columns: dict[str, Measure]) -> NDArray[np.float64] | None:
    """[runs, tasks], unless any is missing."""
    counts = {count for cell in cells.values() for count in (cell.seeds, len(cell.values))}
    if len(cells) < len(columns) or len(counts) > 1:
        return None
    return np.array([cells[column].values for column in columns]).T


def _cell(cell: Cell | None, places: int) -> str:
    if cell is None:
        return "–"
    parts = [f"{number:z.{places}f}" for number in (cell.mean, cell.deviation) if number is not None]
    gaps = {"failed": cell.failed, "pending": cell.seeds - len(cell.values) - cell.failed}
    gaps |= {"inconclusive": cell.inconclusive, "warned": cell.warned}
    gap = ", ".join(f"{count} of {cell.seeds} {word}" for word, count in gaps.items() if count)
    return " ± ".join(parts) + (f" ({gap})" if gap else "") if parts else gap


def _figure(figure: Figure | None, places: int) -> str:
    if figure is None:
        return "–"
    ends = ", ".join(f"{end:z.{places}f}" for end in figure.interval or ())
    return f"{figure.value:z.{places}f}" + (f" [{ends}]" if ends else "")
