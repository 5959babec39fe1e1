"""Tables as plants and offices export them: cells, containers and the order of rows."""

import bz2
import io
import json
import zipfile
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter

import stitchrl
from stitchrl import StitchError, load
from stitchrl.data.audit import audit


def heater(rows=20, **columns):
    """One episode in which `x` rises."""
    table = pl.DataFrame({"episode": "A", "time": range(rows), "x": np.arange(rows) + 0.5})
    table = table.with_columns(
        action=pl.Series(np.resize(["heat", "idle", "idle"], rows)), reward=-(pl.col("time") % 4)
    )
    return table.with_columns(pl.Series(name, values) for name, values in columns.items())


def with_cells(table, column, rows, cell):
    return table.with_columns(table[column].cast(pl.String).scatter(rows, cell))


def stamps(rows, layout, start=datetime(2024, 3, 10, 6), **step):
    return [(start + row * timedelta(**step)).strftime(layout) for row in range(rows)]


def rises(data):
    return all((np.diff(data.episode(index).observations[:, 0]) > 0).all() for index in range(data.episodes))


def said(data, kind):
    return " ".join(finding.message for finding in audit.findings(data) if finding.kind == kind)


def workbook(**sheets):
    with xlsxwriter.Workbook(file := io.BytesIO(), {"default_date_format": "yyyy-mm-dd hh:mm"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
    return file.getvalue()


def zipped(**members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name.replace("_", "."), content)
    return file.getvalue()


@pytest.mark.parametrize("cell", ["Bad", "I/O Timeout", "#N/A", "#DIV/0!", "Sensor fault 3", "<0.1"])
@pytest.mark.parametrize("column", ["x", "reward"])
def test_status_text_is_a_bad_cell(cell, column, write):
    path = write(with_cells(heater(), column, 7, cell))
    with pytest.raises(StitchError, match=f"line 9: '{column}'.*--bad-rows") as refusal:
        load(path)
    assert "--decimal" not in str(refusal.value)
    assert load(path, bad_rows="split").lengths.tolist() == [7, 12]


@pytest.mark.parametrize("cell", ["Bad", "Warming up", ""])
def test_a_sensor_that_starts_late_is_still_a_number(cell, write):
    path = write(with_cells(heater(1500), "x", range(1100), cell))
    with pytest.raises(StitchError, match=r"line 2: 'x'|--resample"):
        load(path)
    data = load(path, bad_rows="split", reward="CASE WHEN x > 1200 THEN 1 ELSE 0 END")
    assert (data.observations.shape, data.returns.tolist()) == ((400, 1), [300])


def test_a_bad_cell_that_only_the_reward_reads(write):
    path = write(with_cells(heater(flow=np.arange(20.0)), "flow", 7, "Bad"))
    data = load(path, observations="x", reward="CASE WHEN flow > 9 THEN 1 ELSE 0 END", bad_rows="split")
    assert data.lengths.tolist() == [7, 12]


@pytest.mark.parametrize("cell", ["#N/A", "NA", "Bad Input"])
def test_a_missing_action_is_no_label(cell, write):
    path = write(with_cells(heater(), "action", 7, cell))
    with pytest.raises(StitchError, match="line 9: 'action'"):
        load(path)
    data = load(path, bad_rows="split")
    assert (data.task.actions.labels, data.lengths.tolist()) == (("heat", "idle"), [7, 12])


@pytest.mark.parametrize(
    "labels",
    [
        ("10mg", "5mg", "hold"),
        ("4x4", "sedan", "van"),
        ("[A] open", "hold"),
        ("1", "2", "N", "R"),
        ("bad weather", "none"),
    ],
)
def test_labels_that_resemble_other_things(labels, write):
    data = load(write(heater(action=np.resize(labels, 20), body=np.resize(labels, 20))))
    assert data.task.actions.labels == data.task.observations.columns[1].categories == labels


@pytest.mark.parametrize("form", ["${:,.2f}", "EUR {:.2f}", "{:.2f} €", "{:.2f}%"])
def test_prices_are_numbers(form, write):
    prices = 990 + 1.25 * (np.arange(200) * 7 % 200)
    table = heater(200, price=[form.format(price) for price in prices])
    assert load(write(table)).observations[:, 1].tolist() == prices.tolist()
    with pytest.raises(StitchError, match="line 9: 'price' is '£3'"):
        load(write(with_cells(table, "price", 7, "£3")), bad_rows="split")


def test_bad_among_labels_is_a_bad_cell_unless_it_is_a_rating(write):
    for labels, steps in ((["On", "Off"], 19), (["Good", "Fair"], 20)):
        table = with_cells(heater(pump=labels * 10), "pump", 7, "Bad")
        assert load(write(table), bad_rows="split").steps == steps


def test_prices_in_an_unknown_currency_are_no_categories(write):
    with pytest.raises(StitchError, match=r"'kr 0.00'.*in the header"):
        load(write(heater(price=[f"kr {row / 7:.2f}" for row in range(20)])))


def test_thousands_with_a_point(write):
    path = write("rpm;action;reward\n1.111;up;0\n893;down;4\n")
    with pytest.raises(StitchError, match=r"line 2: 'rpm' is '1.111'.*--decimal ,"):
        load(path)
    assert load(path, decimal=",").observations.ravel().tolist() == [1111, 893]


def test_rows_of_units_and_totals(write, assert_same):
    head, body = heater().write_csv().split("\n", 1)
    path = write(f"{head}\n-,s,degC,-,EUR\n,,Avg,,Sum\n{body}Total,,200,,-30\n")
    assert_same(load(path), load(heater()))
    assert stitchrl.inspect(path).other_rows == {"of units": 2, "of totals or notes": 1}


def test_workbooks_and_archives(write, assert_same):
    table = heater(x=np.arange(20) * 1.234567e-12)
    rows, text = [table.columns, *table.rows()], table.write_csv()
    head, *body = text.splitlines(keepends=True)
    for content in [
        workbook(log=rows),
        workbook(log=[[str(cell) for cell in row] for row in rows]),
        workbook(log=[[], ["", "Heater 4"], [], *(["", *row] for row in rows)]),
        workbook(cover=[["Plant", "North"], ["Unit", 4]], jan=rows[:9], feb=rows[:1] + rows[9:]),
        zipped(log_csv=text, readme_md="Heater 4"),
        zipped(a_csv=head + "".join(body[:9]), b_xlsx=workbook(log=rows[:1] + rows[10:])),
        bz2.compress(text.encode()),
    ]:
        assert_same(load(write(content)), load(table))


def test_what_is_not_read_is_named(write):
    rows = [heater().columns, *heater().rows()]
    path = write(workbook(log=rows, other=[["y", "action", "reward"], [1, "a", 2]]))
    assert "other" in said(load(path), "skipped_sheets")
    assert load(path, sheet="other").steps == 1
    assert "b.png" in said(load(write(zipped(a_csv=heater().write_csv(), b_png=""))), "skipped_files")


def test_a_workbook_names_its_own_rows_and_keeps_its_dates(write):
    moments = [datetime(2024, 3, 9, 22) + timedelta(minutes=30 * row) for row in range(9)]
    rows = [
        [m.date(), m.time(), "Bad" if row == 6 else row + 0.5, row % 2, -row % 3]
        for row, m in enumerate(moments)
    ]
    path = write(workbook(log=[[], ["Heater"], ["Date", "Time", "x", "action", "reward"], *rows]))
    with pytest.raises(StitchError, match="row 10: 'x' is 'Bad'"):
        load(path)
    data = load(path, bad_rows="split")
    assert (data.lengths.tolist(), data.continuing) == ([6, 2], True)


def test_a_flag_that_only_a_later_file_has(write, tmp_path):
    write(heater(5), "1.csv")
    write(heater(4, terminal=[0, 0, 0, 1], extra=[1] * 4).with_columns(episode=pl.lit("B")), "2.csv")
    data = load(tmp_path)
    assert data.terminated.tolist() == [False, True]
    assert "extra" in said(data, "unused_columns")


def test_a_table_that_pandas_saved_twice(write):
    frame = pd.DataFrame(heater().to_dict(as_series=False))
    path = write(pd.read_csv(io.StringIO(frame.to_csv())).to_csv())
    assert load(path).task.observations.names == load(path, observations="x").task.observations.names == ["x"]


def test_a_no_break_space_in_an_id(write):
    assert load(write(heater(episode=["north run"] * 19 + ["north\xa0run"]))).episodes == 1


@pytest.mark.parametrize(
    "layout",
    [
        "%d-%b-%y %H:%M:%S", "%Y-%m-%d %I:%M:%S %p", "%m/%d/%Y %I:%M %p", "%d/%m/%Y %H:%M", "%d/%m/%y %H:%M",
        "%b %d, %Y %I:%M %p", "%a, %d %b %Y %H:%M:%S GMT", "%Y-%m-%d %H:%M:%S UTC", "%Y/%m/%d %H:%M:%S,250",
        "%Y-%m-%d %H:%M:%S +0100", "%Y-%m-%dT%H:%M:%SZ", "%Y%m%dT%H%M%S", "%d.%m.%y %H:%M", "%Y-%m-%d %H:%M CET",
    ],
)  # fmt: skip
def test_spellings_of_timestamps(layout, write):
    table = heater(100, time=stamps(100, layout, hours=7, minutes=13)).sample(
        fraction=1, shuffle=True, seed=0
    )
    data = load(write(table))
    assert rises(data)
    assert not said(data, "time_gap")


@pytest.mark.parametrize("form", [" +0{}00", "+0{}:00", " UTC+0{}:00", " GMT+{}", "+0{}"])
def test_offsets_count(form, write):
    clocks = [("01:30", 2), ("02:00", 2), ("02:30", 2), ("02:00", 1), ("02:30", 1), ("03:00", 1)]
    times = [f"2024-10-27 {clock}:00{form.format(offset)}" for clock, offset in clocks]
    assert rises(load(write(heater(6, time=times)[[3, 1, 5, 0, 2, 4]])))


@pytest.mark.parametrize("minutes", [7, 15, 60])
@pytest.mark.parametrize("newest_first", [False, True])
def test_the_hour_that_repeats_in_autumn(minutes, newest_first, write):
    moments = [datetime(2024, 10, 27) + timedelta(minutes=minutes * row) for row in range(60)]
    times = [str(moment - timedelta(hours=moment >= datetime(2024, 10, 27, 3))) for moment in moments]
    one = heater(60, time=times)
    two = pl.concat([one, one.with_columns(episode=pl.lit("B"))]).sort("x", descending=newest_first)
    for table, lengths in ((two, [60, 60]), (one.drop("episode").sort("x", descending=newest_first), [60])):
        data = load(write(table))
        audit.check(data)
        assert (rises(data), data.lengths.tolist()) == (True, lengths)


def test_rows_stay_in_order_across_midnight(write):
    start = datetime(2024, 3, 9, 22)
    dates, hours = (stamps(12, layout, start, minutes=30) for layout in ("%Y-%m-%d", "%H:%M:%S"))
    both = heater(12, Date=dates, Time=hours).drop("time")
    for table, options in [
        (both, {}),
        (both.sample(fraction=1, shuffle=True, seed=0), {"time": "Date,Time"}),
        (both.rename({"Date": "Datum", "Time": "Uhrzeit"}).reverse(), {}),
        (both.drop("Date"), {}),
        (both.drop("Date", "episode"), {}),
        (heater(12, time=(79_200 + 1800 * np.arange(12)) % 86_400), {}),
    ]:
        data = load(write(table), **options)
        assert (rises(data), data.episodes, data.task.observations.names) == (True, 1, ["x"])


@pytest.mark.parametrize("digits", [0, 1, 4])
@pytest.mark.parametrize("dropped", [[], ["time"], ["time", "episode"]])
@pytest.mark.parametrize("drift", [0, -3])
def test_a_temperature_named_t(digits, dropped, drift, write):
    t = (300 + np.random.default_rng(0).normal(drift, 1, 40).cumsum()).round(digits)
    data = load(write(heater(40, t=t).drop(dropped)))
    assert (rises(data), data.episodes, data.task.observations.names) == (True, 1, ["x", "t"])


def test_a_clock_named_t():
    table = pl.concat([heater().with_columns(episode=index) for index in range(3)]).rename({"time": "t"})
    tenths = table.with_columns(pl.col("t") / 10)
    for source in (
        table.drop("episode"),
        tenths.drop("episode"),
        tenths.sample(fraction=1, shuffle=True, seed=0),
    ):
        data = load(source)
        assert (rises(data), data.episodes, data.task.observations.names) == (True, 3, ["x"])


def test_a_recipe_step_is_not_the_clock():
    table = heater(step=np.arange(20) // 5, timestamp=stamps(20, "%F %T", minutes=1)).drop("time")
    assert load(table).source.columns["timestamp"] == "time"


def test_json_has_a_stated_depth(write):
    def nested(depth):
        return '{"obs": ' + '{"a": ' * depth + "1" + "}" * depth + ', "action": 1, "reward": 1}\n'

    assert load(write(nested(31))).steps == 1
    assert load(write(json.dumps({"x": 1, "action": '"' + "[" * 99, "reward": 1}))).steps == 1
    for text in (nested(1) + nested(5000), f"[{nested(1)}, {nested(5000)}]"):
        with pytest.raises(StitchError, match=r"line 2: .*more than 32 deep"):
            load(write(text))


def test_labels_cannot_command_the_terminal(write):
    text = repr(stitchrl.inspect(write(heater(action=["\x1b[31mred", "[bold]go"] * 10))))
    assert "\x1b" not in text
    assert "[bold]go" in text
