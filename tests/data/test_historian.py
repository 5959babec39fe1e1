"""One unbroken record, in columns or as (tag, time, value) rows."""

from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from quality.tasks import plant

from stitchrl import StitchError, load
from stitchrl.data.audit import audit

START = datetime(2024, 3, 30)
ROLES = {"actions": "valve", "reward": "-abs(temp - 75)"}


def record(rows=72, minutes=60):
    ramp = np.arange(rows)
    times = [START + timedelta(minutes=minutes * row) for row in range(rows)]
    return pl.DataFrame({"time": times, "temp": 70 + ramp / 8, "valve": 40.5 + ramp * 7 % 11})


def kinds(data):
    return {finding.kind for finding in audit.findings(data)}


def test_the_plant_loads_unedited(tmp_path):
    plant.Plant().write_csv(path := tmp_path / "plant.csv", days=30)
    data = load(path, actions="valve,cooler", reward=plant.REWARD, bad_rows="split")
    audit.check(data)
    assert (data.continuing, data.reward_expression) == (True, plant.REWARD)
    assert [c.name for c in data.task.observations.columns] == [
        "temp",
        "ambient",
        "price",
        "grade",
        "valve_pos",
    ]
    assert set(data.episode(0).actions["cooler"]) <= {"off", "low", "high"}
    times = pl.read_csv(path, infer_schema=False)["timestamp"].str.to_datetime().to_numpy()
    gaps = np.diff(times[data.source.places.numbers - 2]) != np.timedelta64(5, "m")
    assert (np.flatnonzero(gaps) + 1).tolist() == data.offsets[1:-1].tolist()


def test_a_few_whole_numbers_beside_an_amount_are_a_choice(write):
    for mode in (pl.Series([0, 1, 2] * 24), pl.Series([0.0, 1.0, 2.0] * 24)):
        data = load(write(record().with_columns(mode=mode)), actions="valve,mode", reward="-abs(temp)")
        assert data.task.actions.label_counts == (0, 3)


def test_outages_days_and_shifts(write):
    path = write(pl.concat([record()[:30], record()[35:]]))
    assert load(path, **ROLES).lengths.tolist() == [30, 37]
    assert load(path, cut="1d", **ROLES).lengths.tolist() == [24, 6, 13, 24]
    shifts = load(path, cut="12h@06:00", **ROLES)
    assert (shifts.lengths.tolist(), shifts.continuing) == ([6, 12, 12, 7, 12, 12, 6], True)
    for wrong in ("daily", "0d", "8", "8h@six"):
        with pytest.raises(StitchError, match="--cut"):
            load(path, cut=wrong, **ROLES)


def test_days_are_those_of_the_clock_on_the_wall(write):
    table = record().with_columns(pl.col("time").dt.replace_time_zone("Asia/Tokyo"))
    for source in (table, write(table)):
        assert load(source, cut="1d", **ROLES).lengths.tolist() == [24] * 3


def test_a_pandas_index_is_the_time():
    frame = pd.DataFrame(record()[np.r_[:30, 35:72]].to_dict(as_series=False)).set_index("time")
    assert load(frame.rename_axis(None), **ROLES).lengths.tolist() == [30, 37]


def test_weekends_are_no_outages_in_a_daily_log():
    table = record(140, minutes=1440).filter(pl.col("time").dt.weekday() < 7)
    assert load(pl.concat([table[:50], table[60:]]), **ROLES).lengths.tolist() == [50, 60]


def test_units_are_cut_on_request():
    table = pl.concat([record().with_columns(episode=unit)[np.r_[:30, 35:72]] for unit in (1, 2)])
    assert "time_gap" in kinds(load(table, **ROLES))
    data = load(table, cut="outages", **ROLES)
    assert (data.lengths.tolist(), data.continuing) == ([30, 37] * 2, False)


def test_crews_that_take_turns():
    data = load(
        record().with_columns(crew=pl.Series(np.resize(np.repeat(list("ABC"), 8), 72))),
        episode="crew",
        **ROLES,
    )
    assert (data.lengths.tolist(), data.continuing) == ([8] * 9, True)


def test_months_are_put_in_order_of_time(write, tmp_path):
    write(record()[:48], "mar.csv")
    write(record()[48:], "apr.csv")
    data = load(tmp_path, **ROLES)
    assert data.continuing
    assert data.observations.ravel().tolist() == record()["temp"].to_list()


def test_trips_and_trials_are_no_record(write, tmp_path):
    for trip in range(3):
        write(record()[24 * trip :][:9], f"trips/{trip}.csv")
        write(record().with_columns(time=pl.int_range(72)), f"trials/{trip}.csv")
    for folder in ("trips", "trials"):
        data = load(tmp_path / folder, **ROLES)
        assert (data.episodes, data.continuing) == (3, False)


def test_late_rows_are_put_in_place(assert_same):
    assert_same(load(record()[np.r_[:9, 12:40, 9:12, 40:72]], **ROLES), load(record(), **ROLES))


def test_a_long_export_is_pivoted(write, assert_same):
    long = record().unpivot(index="time", variable_name="TagName", value_name="Value")
    other = long.rename({"TagName": "a", "Value": "b"})
    for source, options in ((write(long), {}), (long.sort("time"), {}), (other, {"pivot": "a,b"})):
        assert_same(load(source, **ROLES, **options), load(record(), **ROLES))
    assert_same(
        load(long, actions="valve", reward=lambda table: -abs(table["temp"] - 75)), load(record(), **ROLES)
    )
    with pytest.raises(StitchError, match=r"--actions.*temp, valve"):
        load(long)
    with pytest.raises(StitchError, match="--pivot"):
        load(other, **ROLES)


@pytest.mark.parametrize(("good", "bad"), [("Good", "Bad"), (192, 24)])
def test_a_value_of_bad_quality_is_a_bad_cell(good, bad, write):
    long = record().unpivot(index="time").with_columns(quality=pl.Series([good] * 9 + [bad] + [good] * 134))
    with pytest.raises(StitchError, match="'temp' is 'Bad Quality'"):
        load(write(long), **ROLES)
    assert load(long, bad_rows="split", **ROLES).lengths.tolist() == [9, 62]


def test_units_in_one_export_must_be_told_apart():
    long = record().unpivot(index="time")
    both = pl.concat([long.with_columns(pl.col("value") + unit, unit=unit) for unit in (0, 1)])
    with pytest.raises(StitchError, match=r"two values at one time.*--episode"):
        load(both, **ROLES)
    assert load(both, episode="unit", **ROLES).returns.size == 2


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shape", ["long", "wide", "unix"])
def test_resampling_takes_the_last_value_up_to_each_time(seed, shape, write):
    rng, samples = np.random.default_rng(seed), {}
    for tag, pace in (("temp", 100), ("flow", 400), ("valve", 900)):
        seconds = rng.integers(pace // 2, pace, 40_000 // pace).cumsum()
        samples[tag] = list(zip(seconds.tolist(), rng.uniform(60, 80, len(seconds)).round(2), strict=True))
    rows = [(START + timedelta(seconds=at), tag, value) for tag, own in samples.items() for at, value in own]
    table = pl.DataFrame(rows, schema=["time", "tag", "value"], orient="row").sort("time")
    table = table.pivot("tag", index="time") if shape == "wide" else table
    path = write(table.with_columns(pl.col("time").dt.epoch("ms")) if shape == "unix" else table)
    with pytest.raises(StitchError, match="--resample"):
        load(path, **ROLES)

    data = load(path, resample="5m", observations="temp,flow", **ROLES)
    first, last = max(own[0][0] for own in samples.values()), max(own[-1][0] for own in samples.values())
    grid = [at for at in range(0, last + 1, 300) if at >= first]
    expected = [[[v for at, v in own if at <= now][-1] for own in samples.values()] for now in grid]
    np.testing.assert_allclose(np.hstack([data.observations, data.actions]), expected, rtol=1e-6)
    assert (data.episodes, data.continuing) == (1, True)


def test_resampling_holds_no_value_through_an_outage():
    table = record(600, minutes=1)[np.r_[:200, 400:600]]
    data = load(table, resample="5m", **ROLES)
    assert data.lengths.tolist() == [40, 40]
    assert data.observations.ravel().tolist() == table["temp"][::5].to_list()


def test_a_tag_that_falls_silent_is_named():
    long = record(600, minutes=1).unpivot(index="time")[np.r_[:200, 400:1200]]
    assert "silent_tag" in kinds(load(long, resample="5m", **ROLES))


def test_what_cannot_be_resampled():
    for table, resample, message in [
        (record().drop("time"), "5m", "--time"),
        (record(), "1ms", "longer interval"),
        (record().with_columns(terminal=0), "5m", "flags"),
        (record().with_columns(time=pl.int_range(72)), "5m", "own unit"),
    ]:
        with pytest.raises(StitchError, match=message):
            load(table, resample=resample, **ROLES)
