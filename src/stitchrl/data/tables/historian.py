"""A historian's exports: (tag, time, value) rows become columns, and uneven samples go on one grid."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stitchrl.data.options import Options
from stitchrl.data.origin import Finding, Places, count
from stitchrl.data.readers import roles
from stitchrl.data.readers.memory import Budget
from stitchrl.data.tables import cells, clock, margins, plan, store, time_column, timestamps
from stitchrl.data.tables.table import Table, of_frame
from stitchrl.errors import StitchError
from stitchrl.spaces import fold

TAG = re.compile(
    r"(tag|var|point|signal|sensor|variable|item|channel|parameter|metric|field|entity)(_?(name|id|path))?|name|key"
)
VALUE = re.compile(r"((tag|var)_?)?(value|val|reading|wert|state)")
QUALITY = re.compile(r"(data_?|opc_?)?quality(_?detail)?|status")
MOST_TAGS = 10_000


@dataclass
class Samples:
    """One tag's, or one column's, in the order of time."""

    times: NDArray[Any]  # [M]
    rows: NDArray[Any]  # [M]: where they are among all rows


type Tags = dict[str, tuple[pl.Series, NDArray[Any]]]  # each one's column of cells, and its rows in that


def reshapes(table: Table, options: Options) -> bool:
    return bool(options.resample or _tag_and_value(table, options))


def prepare(tables: Sequence[Table], options: Options) -> tuple[Sequence[Table], Options]:
    """One table with a column for each tag and a row for each time. Other tables are left as they are."""
    if not reshapes(tables[0], options):
        return tables, options
    export = TagLog(tables, options, _tag_and_value(tables[0], options))
    options = replace(options, time=export.clock, time_format=None, episode=export.keys or "")
    # Only the columns that will be used decide where the record starts and stops.
    planned = plan.make(export.preview(), options)
    used = [name for name in planned.columns if name in export.tags]
    if not options.resample:
        return [export.tabulate(used, None)], options
    if flags := [name for role in store.FLAGS for name in planned.roles.get(role, [])]:
        raise StitchError(
            f"--resample would lose the flags in {flags[0]!r}. It is for records that have none."
        )
    table = export.tabulate(used, export.times.interval(options.resample, "resample"))
    message = (
        f"The samples were put on a grid of {options.resample}, each column with its last value up to then."
    )
    if "reward" in planned.roles:
        message += " So was the reward, which is right for a rate: those in between are not added."
    table.findings.append(Finding("resampled", message, "warning" if "reward" in planned.roles else "note"))
    return [table], options


class TagLog:
    """All the rows of some tables, as the samples of each tag. Without `long`, each column is a tag."""

    def __init__(self, tables: Sequence[Table], options: Options, long: list[str]) -> None:
        self.first = tables[0]
        found = _keys(self.first, options, long)
        self.frame, self.places = _gather(tables)
        self.findings = [finding for table in tables for finding in table.findings]
        self.keys, self.clock, self.is_long = found.get("episode", []), " ".join(found["time"]), bool(long)
        parser = replace(plan.parser_of(self.first, options), places=self.places)
        self.times = timestamps.read([self.frame[name] for name in found["time"]], parser)
        ids = [parser.ids(self.frame[name]) for name in self.keys]
        self.episodes = _codes(ids) if ids else np.zeros(self.frame.height, dtype=np.uint32)
        rest = [name for name in self.frame.columns if name not in (*self.keys, *found["time"], *long)]
        if long:
            ids.append(names := parser.ids(self.frame[long[0]], "tag"))
            self.tags = self._pivot(names, long[1], rest)
        else:
            filled = {name: _filled(self.frame[name]) for name in rest}
            self.tags = {name: (self.frame[name], rows) for name, rows in filled.items() if len(rows)}
        if clash := [name for name in self.tags if name in (*self.keys, self.clock)]:
            raise StitchError(
                f"{self.places.name} has both a tag and a column named {clash[0]!r}. Rename one."
            )
        self.moments = clock.unwind(self.times, _codes(ids) if ids else None)

    def preview(self) -> Table:
        """Enough to tell each column's role and kind."""
        columns = {
            name: column.gather(np.resize(rows[:99], 99)) for name, (column, rows) in self.tags.items()
        }
        return self._table(
            columns | {name: pl.zeros(99, eager=True) for name in (*self.keys, self.clock)}, np.arange(99)
        )

    def tabulate(self, used: list[str], step: Any) -> Table:
        """A row for each multiple of `step`, or without one for each time that has a sample."""
        budget, grids, lookups = Budget(self.places.name), [], []
        for samples in self._by_episode():
            if absent := [name for name in used if name not in samples]:
                place = self.places(next(iter(samples.values())).rows[0])
                self.findings.append(
                    Finding("absent_tag", f"The episode at {place} has no {absent[0]!r}, and is left out.")
                )
                continue
            wanted = {name: samples[name] for name in used}
            if self.is_long:
                self._refuse_repeats(wanted)
            grid = np.unique(np.concatenate([own.times for own in wanted.values()]))
            if step:
                self._note_silences(wanted, grid)
                grid = _grid(list(wanted.values()), grid, step)
            elif len(grid) * len(used) > 1.25 * sum(len(own.rows) for own in wanted.values()):
                raise StitchError(
                    f"The tags of {self.places.name} are not sampled at the same times. Put them on one grid "
                    "with --resample, such as --resample 5m."
                )
            budget.take(40 * len(grid) * len(self.tags))
            grids.append(grid)
            lookups.append({name: _look_up(samples.get(name), grid, hold=bool(step)) for name in self.tags})
        if not sum(map(len, grids)):
            raise StitchError(
                f"{self.places.name} has no time at which all of {', '.join(used[:20])} are known."
            )
        picks = {name: pl.Series(np.concatenate([rows[name] for rows in lookups])) for name in self.tags}
        latest = np.max([picks[name].to_numpy() for name in used], axis=0)  # the row that messages point to
        columns = {name: self.frame[name].gather(latest) for name in self.keys}
        stamps = pl.Series(np.concatenate(grids))
        columns[self.clock] = stamps if self.times.kind == "numbers" else stamps.cast(pl.Datetime("us"))
        columns |= {name: self.tags[name][0].gather(rows.set(rows < 0, None)) for name, rows in picks.items()}
        return self._table(columns, self.places.numbers[latest])

    def _table(self, columns: dict[str, pl.Series], numbers: NDArray[Any]) -> Table:
        table = of_frame(pl.DataFrame(columns), self.places.name, self.first.format, numbers)
        table.decimal, table.findings, table.sources = self.first.decimal, self.findings, self.places.sources
        return table

    def _pivot(self, names: pl.Series, value: str, rest: list[str]) -> Tags:
        values = self.frame[value]
        for name in [name for name in rest if QUALITY.fullmatch(fold(name))]:
            if (bad := cells.is_bad_quality(self.frame[name])).any():
                values = values.cast(pl.String).set(bad, cells.BAD_QUALITY)
                rest.remove(name)
        groups = names.to_frame("tag").with_row_index().group_by("tag", maintain_order=True).agg("index")
        if groups.height > MOST_TAGS:
            raise StitchError(
                f"{self.places.name} has {groups.height:,} tags, and the limit is {MOST_TAGS:,}."
            )
        message = (
            f"{count(len(names), 'row')} of tags and values were pivoted to {count(groups.height, 'column')}."
        )
        unused = f" These columns are not used: {', '.join(rest)}." if rest else ""
        self.findings.append(Finding("pivoted", message + unused, "note"))
        return {tag: (values, rows.to_numpy()) for tag, rows in zip(*groups, strict=True)}

    def _by_episode(self) -> list[dict[str, Samples]]:
        found: dict[int, dict[str, Samples]] = {}
        for name, (_, rows) in self.tags.items():
            rows = rows[np.lexsort((self.moments[rows], self.episodes[rows]))]
            for piece in np.split(rows, 1 + np.flatnonzero(np.diff(self.episodes[rows]))):
                found.setdefault(int(self.episodes[piece[0]]), {})[name] = Samples(self.moments[piece], piece)
        return list(found.values())

    def _refuse_repeats(self, samples: dict[str, Samples]) -> None:
        """A historian may write two values at a step change, but not at most times."""
        for name, own in samples.items():
            values, twice = self.tags[name][0], np.flatnonzero(np.diff(own.times) == 0)
            differ = values.gather(own.rows[twice]).ne_missing(values.gather(own.rows[twice + 1]))
            if differ.sum() > len(own.rows) / 4:
                first = twice[differ.arg_true()[0]]
                raise StitchError(
                    f"{self.places(*own.rows[first : first + 2])}: {name!r} has two values at one time. Name "
                    "all the columns that tell the units apart with --episode."
                )

    def _note_silences(self, samples: dict[str, Samples], moments: NDArray[Any]) -> None:
        """A tag that stops while the others go on may be steady, or dead."""
        for name, own in samples.items():
            if len(moments) > 20 and own.times[0] > moments[len(moments) // 5]:
                message = (
                    f"{name!r} has its first sample at {self.places(own.rows[0])}, so the record starts only "
                    "there. To keep what came before, leave it out of the --observations."
                )
                self.findings.append(Finding("silent_tag", message))
            passed = np.diff(np.searchsorted(moments, own.times), append=len(moments))  # other tags' samples
            if len(passed) > 20 and passed.max() > 30 * np.quantile(passed, 0.9):
                message = (
                    f"{name!r} has no sample for long after {self.places(own.rows[passed.argmax()])}, and its "
                    "value there is held. If the sensor was down, add a row that says Bad."
                )
                self.findings.append(Finding("silent_tag", message))


def _tag_and_value(table: Table, options: Options) -> list[str]:
    """Those that the user names, or those with the usual names in a table that has no column of actions."""
    columns = table.sample.columns
    if options.pivot is not None:
        names = roles.find(options.pivot, columns, "pivot", table.name)
        if len(names) not in (0, 2):
            raise StitchError(
                "--pivot names two columns, the tags' and the values', as in --pivot tag,value."
            )
        return names
    tags, values = ([name for name in columns if usual.fullmatch(fold(name))] for usual in (TAG, VALUE))
    if not (tags and values):
        return []
    try:
        actions = (
            roles.find(options.actions, columns, "", "")
            if options.actions
            else roles.usual("actions", columns)
        )
    except StitchError:
        actions = []
    tags.sort(key=lambda name: (fold(name) in ("name", "key"), fold(name).endswith("id")))
    return [] if actions else [tags[0], min(values, key=lambda name: fold(name) == "state")]


def _keys(table: Table, options: Options, long: list[str]) -> roles.Roles:
    """The columns of the time and the episode."""
    found = roles.assign(
        table.sample.columns, Options(episode=options.episode, time=options.time), table.name
    )
    # Each tag has its own order of time.
    series = {"episode": found.get("episode", []) + long[:1]} if long or "episode" in found else {}
    if options.time is None:
        time_column.choose(series, table, replace(options, observations=None), plan.parser_of(table, options))
        found["time"] = series.get("time", [])
    if not found.get("time"):
        what = "A table of tags and values" if long else "--resample"
        raise StitchError(f"{what} needs a time, and {table.name} has no such column. Name it with --time.")
    return found


def _gather(tables: Sequence[Table]) -> tuple[pl.DataFrame, Places]:
    frames, places, budget = [], [], Budget(tables[0].name)
    for table in tables:
        blocks = []
        for block in table.blocks(()):
            blocks.append(margins.trim(block, table))
            budget.take(3 * int(block.frame.estimated_size()))
        frames += [block.frame for block in blocks]
        places.append(table.places(np.concatenate([block.numbers for block in blocks])))
    return pl.concat(frames, how="diagonal_relaxed", rechunk=True), Places.join(places)


def _codes(columns: list[pl.Series]) -> NDArray[Any]:
    """A number for each combination of their values."""
    return pl.select(pl.concat_str(columns, separator="\0").rank("dense")).to_series().to_numpy()


def _filled(column: pl.Series) -> NDArray[Any]:
    filled = (
        column.fill_nan(None)
        if column.dtype.is_float()
        else cells.text(column)
        if cells.is_text(column)
        else column
    )
    return filled.is_not_null().arg_true().to_numpy()


def _look_up(samples: Samples | None, grid: NDArray[Any], hold: bool) -> NDArray[np.int64]:
    """The row of the sample at each time, or with `hold` of the last one up to then. -1 where there is none."""
    if samples is None:
        return np.full(len(grid), -1)
    index = np.searchsorted(samples.times, grid, side="right") - 1
    known = (index >= 0) & (hold | (samples.times[index] == grid))
    return np.where(known, samples.rows[index].astype(np.int64), -1)


def _grid(tags: list[Samples], moments: NDArray[Any], step: Any) -> NDArray[Any]:
    """Multiples of `step`, from when every tag is known, without the spells in which all are silent."""
    patience = [3 * clock.long_gap(np.diff(tag.times)) for tag in tags]
    breaks = np.flatnonzero(np.diff(moments) > max(2 * step, min(patience)))
    starts, ends = moments[np.append(0, breaks + 1)], moments[np.append(breaks, -1)]
    ready = np.maximum(starts, max(tag.times[0] for tag in tags))
    for tag, wait in zip(tags, patience, strict=True):  # a value from before an outage is stale if one is due
        following = tag.times[np.searchsorted(tag.times, starts).clip(max=len(tag.times) - 1)]
        is_due = following - starts <= min(wait / 3, 10 * min(patience))
        ready = np.where(is_due, np.maximum(ready, following), ready)
    first, last = (-(-ready // step)).astype(np.int64), (ends // step).astype(np.int64)
    if (rows := int((last - first + 1).clip(min=0).sum())) > 100 * len(moments) + 100_000:
        raise StitchError(
            f"--resample would make {rows:,} rows of {len(moments):,}. Choose a longer interval."
        )
    return np.concatenate([np.arange(a, b + 1) for a, b in zip(first, last, strict=True)]) * step
