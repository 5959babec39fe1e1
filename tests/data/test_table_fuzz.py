"""Seeded changes to tables and expressions. STITCHRL_FUZZ_SECONDS makes each test run for that long."""

import itertools
import os
import random
import time
from collections import Counter

import polars as pl
import pytest

import stitchrl
from stitchrl import StitchError

CELLS = [
    "", "Bad", "#N/A", "nan", "inf", "-1e400", "1e30", "-999", "9" * 30, "1,5", '"1,234"', "1.111", "$3", "(3)",
    "[1 2]", "[]", "[[1],[2,3]]", "true", "é", "\0", '"', '"a\nb"', "01/02/03", "31/12/9999 23:59", "24:61:00",
    "2024-10-27 02:00:00", "2024-03-10T06:00+99", "0", "-1", "0.5", "time", "t", "action", "Total", "*", "^a.*$",
    "next_x", "terminal", "episode", "tag", "x Quality", "propensity", "{", "null", "a" * 300,
]  # fmt: skip
OPTIONS = [
    {"bad_rows": "split"}, {"bad_rows": "drop"}, {"resample": "5m"}, {"resample": "2"}, {"cut": "1h@00:30"},
    {"time": ""}, {"episode": ""}, {"discrete": True}, {"discrete": False}, {"decimal": ","}, {"one_step": True},
    {"reward": "-abs(x)"}, {"categorical": "x"}, {"actions": "action,x"}, {"time_format": "%H:%M"},
    {"observations": "x"}, {"encoding": "utf-16"},
]  # fmt: skip
WORDS = [
    "x", '"a b"', "mode", "'on'", "1", "0", "1e999", "9" * 25, "-", "+", "*", "/", "%", ">", "=", "||", "::", ",",
    "(", ")", "[", "]", "abs(", "power(", "round(", "log(", "sum(", "lag(", "coalesce(", "CASE", "WHEN", "THEN",
    "ELSE", "END", "CAST(", "AS", "INT", "AND", "NOT", "IN", "IS", "NULL", "OVER", "SELECT", "FROM", "'", "\\",
]  # fmt: skip


def seeds(short):
    if seconds := float(os.environ.get("STITCHRL_FUZZ_SECONDS", 0)):
        end = time.monotonic() + seconds
        return itertools.takewhile(lambda _: time.monotonic() < end, itertools.count())
    return range(short)


def outcome(source, seed, **options):
    """A refusal must be one of ours, not a parser's own failure that was only given our type."""
    try:
        repr(stitchrl.inspect(source, **options))
    except StitchError as error:
        assert "is damaged, cut short" not in str(error), f"seed {seed}, {options}"
        return "refused"
    return "read"


def some_table(rng):
    size = rng.choice([1, 2, 7, 60])
    clock = rng.choice(["{0}", "2024-10-27 {1:02}:{2:02}:00", "{1}:{2:02}:00", "13/10/2024 {1}:{2:02}"])
    times = [clock.format(row, *divmod(7 * row, 60)) for row in range(size)]
    if rng.random() < 0.25:
        rows = [[tag, at, f"{rng.random():.2f}"] for at in times for tag in ("x", "action", "reward")]
        return [["tag", "time", "value"], *rows]
    rows = [
        [
            at,
            f"{row / 4}",
            rng.choice("ab"),
            f"{rng.randrange(3)}",
            f"{rng.random():.2f}",
            f"{row // 9}",
            f"{row % 9 // 8}",
        ]
        for row, at in enumerate(times)
    ]
    width = rng.choice([5, 6, 7])
    return [row[:width] for row in [["time", "x", "grade", "action", "reward", "episode", "done"], *rows]]


def change(rows, rng):
    row, other = rng.choice(rows), rng.randrange(len(rows))
    column, cell = rng.randrange(len(rows[0])), rng.choice(CELLS)
    match rng.randrange(6):
        case 0 | 1:
            row[column : column + 1] = [cell]
        case 2:
            rows[0][column] = cell
        case 3:
            for row in rows[1:]:
                row[column : column + 1] = [cell]
        case 4:
            rows.insert(other, row[:])
        case _:
            rows[1:] = rng.sample(rows[1:], len(rows) - 1)


def test_tables(write):
    outcomes = Counter()
    for seed in seeds(60):
        rows = some_table(rng := random.Random(seed))
        for _ in range(rng.randrange(4)):
            change(rows, rng)
        if rng.random() < 0.2:
            cells = [[cell if cell[:1] in "[0123456789" else f'"{cell}"' for cell in row] for row in rows[1:]]
            lines = [
                ", ".join(
                    f'"{name}": {f"{cell!r}".replace("'", '"') if ":" in cell else cell}'
                    for name, cell in zip(rows[0], row, strict=False)
                )
                for row in cells
            ]
            text = "".join(f"{{{line}}}\n" for line in lines)
        else:
            text = "\n".join(map(rng.choice(",;\t").join, rows))
        text = text[: rng.randrange(len(text))] if rng.random() < 0.1 else text
        options = {
            name: value for one in rng.sample(OPTIONS, rng.randrange(3)) for name, value in one.items()
        }
        outcomes[outcome(write(text), seed, **options)] += 1
    assert min(outcomes["read"], outcomes["refused"]) > outcomes.total() / 10


def some_expression(rng, depth):
    if not depth:
        return rng.choice(WORDS[:8])
    form = rng.choice(
        [
            "{} - {}",
            "{} * {}",
            "{} / {}",
            "({} > {})",
            "power({}, {})",
            "round({}, {})",
            "CASE WHEN {} > 1 THEN {} END",
        ]
    )
    return form.format(some_expression(rng, depth - 1), some_expression(rng, rng.randrange(depth)))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_expressions():
    table, outcomes = (
        pl.DataFrame({"x": [1.5, 0, -2], "a b": [1, 2, 3], "mode": ["on", "off", "on"], "action": 0.5}),
        Counter(),
    )
    for seed in seeds(100):
        words = some_expression(rng := random.Random(seed), rng.randrange(3)).split(" ")
        for _ in range(rng.randrange(3)):
            start = rng.randrange(len(words) + 1)
            words[start : start + rng.randrange(2)] = [rng.choice(WORDS)] * rng.choice([1, 1, 1, 15, 400])
        outcomes[outcome(table, seed, reward=" ".join(words))] += 1
    assert min(outcomes["read"], outcomes["refused"]) > outcomes.total() / 20
