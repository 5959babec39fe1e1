import gzip
import re
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest

import stitchrl
from stitchrl import StitchError, load
from stitchrl.data.tables import delimited


def european(text):
    return text.replace(",", ";").replace(".", ",")


def quoted(text):
    return re.sub(r"[^;\n]+", r'"\g<0>"', text)


SPELLINGS = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "tabs": lambda text: text.replace(",", "\t"),
    "decimal commas": european,
    "quoted decimal commas": lambda text: quoted(european(text)).replace(";", ","),
    "upper case": str.upper,
    "padding": lambda text: text.replace(",", " , "),
    "title": lambda text: "Drives, January\n\n" + text,
    "spreadsheet title": lambda text: "Drives;;;;;;\n;;;;;;\n" + european(text),
    "empty rows": lambda text: text.replace("\n2,0", "\n\n,,,,,,\n  \n2,0") + "\n\n",
    "trailing separators": lambda text: text.replace("\n", ",\n"),
    "no last newline": str.rstrip,
    "other names": lambda text: text.replace("gap", "Abstand ü").replace("speed", "速度"),
    "units": lambda text: text.replace("time", "Time (s)").replace("reward", "Reward [EUR]"),
    "words for flags": lambda text: text.replace(",0\n", ",FALSE\n").replace(",1\n", ",True\n"),
    "blank for false": lambda text: text.replace(",0\n", ",\n"),
    "typographic minus": lambda text: text.replace("-", "−"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


def test_a_clean_table(drives, write):
    data = load(write(drives))
    assert data.lengths.tolist() == [8, 12, 5, 11, 9, 13]
    assert data.terminated.tolist() == [True, False] * 3
    assert data.task.observations.names == ["gap", "speed"]
    np.testing.assert_array_equal(data.observations, drives["gap", "speed"].to_numpy().astype(np.float32))
    np.testing.assert_array_equal(data.actions, drives[["action"]].to_numpy().astype(np.float32))
    assert stitchrl.inspect(data).findings == []


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("block_size", [200, 1 << 20])
def test_spellings_read_as_the_clean_table(spelling, block_size, drives, write, assert_same, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_SIZE", block_size)
    assert_same(load(write(SPELLINGS[spelling](drives.write_csv()))), load(drives))


def test_containers_read_alike(drives, tmp_path, assert_same):
    frame = pd.DataFrame(drives.to_dict(as_series=False))
    drives.write_parquet(tmp_path / "a")
    drives.write_ipc(tmp_path / "b")
    drives.write_ndjson(tmp_path / "c")
    drives.write_json(tmp_path / "d")
    frame.to_csv(tmp_path / "e")
    shuffled = drives.sample(fraction=1, shuffle=True, seed=0)
    for source in [*tmp_path.iterdir(), frame, frame.set_index(["episode", "time"]), drives.lazy(), shuffled]:
        assert_same(load(source), load(drives))


def test_a_file_may_be_an_episode(drives, write, tmp_path, assert_same):
    for (episode,), rows in drives.group_by("episode"):
        write(rows.drop("episode"), f"plain/trip-{episode + 7}.csv")
        write(rows.with_columns(episode=0), f"same-id/trip-{episode}.csv")
    write("not a log", "plain/README.md")
    for source in ("plain", "plain/*.csv", "same-id"):
        assert_same(load(tmp_path / source), load(drives))


def test_episodes_run_on_across_files(drives, write, tmp_path, assert_same):
    for index, rows in enumerate(drives.iter_slices(7)):
        write(rows.select(reversed(rows.columns)) if index else rows, f"part-{index}.csv")
    assert_same(load(tmp_path), load(drives))


def test_files_that_reuse_episode_numbers_stay_apart(drives, write, tmp_path):
    for day in (0, 1):
        write(drives.with_columns(pl.col("time") + 1000 * day), f"day-{day}.csv")
    assert sorted(load(tmp_path).lengths) == sorted([8, 12, 5, 11, 9, 13] * 2)


def test_time_alone_marks_episodes(drives, assert_same):
    assert_same(load(drives.drop("episode")), load(drives))
    assert_same(load(drives.drop("episode").reverse()), load(drives))


@pytest.mark.parametrize(
    ("layout", "options"),
    [("%Y-%m-%dT%H:%M:%S+02:00", {}), ("%d.%m.%Y %H:%M", {}), ("%m/%d/%Y", {"time_format": "%m/%d/%Y"})],
)
def test_timestamps(layout, options, drives, write, assert_same):
    stamps = [(datetime(2023, 12, 27) + timedelta(days=time)).strftime(layout) for time in drives["time"]]
    table = drives.with_columns(time=pl.Series(stamps)).sample(fraction=1, shuffle=True, seed=0)
    assert_same(load(write(table), **options), load(drives))


def test_categories_are_one_hot(drives, write):
    table = drives.with_columns(road=pl.Series(["wet ", "dry"] * 29), gear=pl.Series([3, 10] * 29))
    data = load(write(table), categorical="gear")
    assert data.task.observations.names == ["gap", "speed", "road=dry", "road=wet", "gear=3", "gear=10"]
    assert data.observations[:2, 2:].tolist() == [[0, 1, 1, 0], [1, 0, 0, 1]]
    row = {"gear": 3, "road": "wet", "speed": drives["speed"][0], "gap": drives["gap"][0]}
    np.testing.assert_array_equal(data.task.observations.encode(row), data.observations[:1])


@pytest.mark.parametrize("labels", [(1, 2, 7), ("accelerate", "brake", "hold")])
def test_gapped_and_named_actions(labels, drives, write):
    actions = [labels[step % 3] for step in range(58)]
    data = load(write(drives.with_columns(action=pl.Series(actions))))
    assert data.task.actions.labels == labels
    assert data.task.actions.decode(data.actions).tolist() == actions


def test_array_cells(drives, write, assert_same):
    lists = drives.with_columns(obs=pl.concat_list("gap", "speed"), action=pl.concat_list("action"))
    lists = lists.drop("gap", "speed")
    frame = pd.DataFrame(lists.to_dict(as_series=False))
    arrays = frame.assign(obs=frame["obs"].map(np.array))
    structs = drives.with_columns(obs=pl.struct("gap", "speed")).drop("gap", "speed")
    texts = [write(frame.to_csv(), "lists.csv"), write(arrays.to_csv(), "arrays.csv")]
    for source in [lists, frame, arrays, write(lists.write_ndjson()), *texts, structs]:
        assert_same(load(source), load(drives))
    assert load(structs).task.observations.names == ["gap", "speed"]


def test_next_observations_are_paired_by_name(drives):
    table = drives.with_columns(next_speed=pl.col("speed").shift(-1), next_gap=pl.col("gap").shift(-1))[:-1]
    data = load(table)
    assert data.task.observations.names == ["gap", "speed"]
    np.testing.assert_array_equal(data.final_observations[0], data.observations[8])


@pytest.mark.parametrize(
    "reward",
    ["-abs(GAP - 30) / 2", lambda table: -abs(table["gap"] - 30) / 2, lambda _: -abs(pl.col("gap") - 30) / 2],
)
def test_a_computed_reward(reward, drives, write):
    table = drives.drop("reward").sample(fraction=1, shuffle=True, seed=0)
    for source in (table, write(european(table.write_csv()))):
        np.testing.assert_allclose(
            load(source, reward=reward).rewards, -abs(drives["gap"] - 30) / 2, rtol=1e-6
        )


def test_an_empty_cell_is_refused_or_mended_on_request(drives, write):
    drives[16, "speed"] = None
    path = write(drives)
    with pytest.raises(StitchError, match=r"line 18: 'speed' is empty.*--bad-rows drop"):
        load(path)
    assert load(path, bad_rows="drop").lengths.tolist() == [8, 5, 11, 9, 13]
    assert load(path, bad_rows="split").lengths.tolist() == [8, 8, 3, 5, 11, 9, 13]
    assert stitchrl.inspect(path, bad_rows="drop").rows == 58


def test_line_numbers_count_titles_blanks_and_broken_cells(write):
    text = 'Title\n\nx,note,action,reward\n1,"two\nlines",0.5,1\n\n2,ok,0.5,1\noops,ok,0.5,1\n'
    with pytest.raises(StitchError, match="line 8: 'x' is 'oops'"):
        load(write(text), observations="x")


def test_thousands(write):
    text = 'x,action,reward\n"1,234",0.5,1\n"12,500",0.5,1\n'
    with pytest.raises(StitchError, match=r"line 2.*--decimal"):
        load(write(text))
    assert load(write(text), decimal=".").observations.ravel().tolist() == [1234, 12500]
    text = "x;action;reward\n1.234,5;0,5;1\n1 000;0,5;1\n"
    assert load(write(text)).observations.ravel().tolist() == [1234.5, 1000]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32", "cp1252"])
def test_encodings(encoding, drives, write):
    path = write(drives.rename({"gap": "Lücke °C"}).write_csv().encode(encoding))
    assert load(path).task.observations.names == ["Lücke °C", "speed"]


def test_other_encodings_are_named(drives, write):
    path = write(drives.rename({"gap": "зазор"}).write_csv().encode("cp1251"))
    assert "--encoding" in load(path).source.findings[0].message
    assert load(path, encoding="cp1251").task.observations.names == ["зазор", "speed"]
    for encoding, message in [("utf-8", "another --encoding"), ("klingon", "unknown"), ("hex", "unknown")]:
        with pytest.raises(StitchError, match=message):
            load(path, encoding=encoding)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("x,reward\n1,2\n", {}, "--actions.*found are: x, reward"),
        ("x,action,reward\n", {}, "no rows"),
        ("", {}, "not a log"),
        ("1,2,3\n4,5,6\n", {}, "no header"),
        ("x,action,reward\n1,5,0,5,2,5\n1,5,0,5,2,5\n", {}, "decimal mark"),
        ("x,x,action,reward\n1,2,3,4\n", {}, "more than one column named 'x'"),
        ("x,action,reward\n1,2,3\n1,2,3,4\n1,2,3\n", {}, "line 3: there are 4 cells"),
        ("x,action,reward,done\n1,2,3,0\n1,2,3", {}, "line 3: 'done' is empty"),
        ("x,action,reward\n12 km,2,3\n13 km,2,3\n", {}, "line 2: 'x' is '12 km'"),
        ("x;action;reward\n1.234;0,5;3\n", {}, "line 2: 'x' is '1.234'.*--decimal"),
        ("x,action,reward,terminal\n1,2,3,maybe\n", {}, "line 2: 'terminal' is 'maybe'"),
        ("x,action,reward\n1,go,3\n1,,3\n", {}, "line 3: 'action' is empty"),
        ("x,action,reward\n1,1,3\n1,,3\n", {}, "line 3: 'action' is empty"),
        ("time,x,action,reward\n01/02/2024,1,2,3\n", {}, "line 2.*--time-format"),
        ("x,action,reward\n[1 2],2,3\n[1],2,3\n", {}, "line 3.*2 values"),
        ("x,action,reward\n1,2,3\n", {"observations": "y"}, "no column 'y'"),
        ("x,action,reward\n1,2,3\n", {"reward": "rewrd"}, "Did you mean 'reward'"),
        ("x,action,reward\n1,2,3\n", {"reward": "__import__('os').getcwd()"}, "SQL expression"),
        ("x,action,reward\n0,2,3\n", {"reward": "1 / x"}, "line 2"),
        ("x,action,reward\n1,2,3\n", {"reward": lambda table: [1, 2]}, "one value for each"),
        ('{"x": 1, "action": 1, "reward": 1}\n\n{"x": NaN, "action": 1, "reward": 1}', {}, "line 3: 'x'"),
        ('{"x": 1, "action": 1, "reward": 1}\n{"x": 1, "act', {}, "line 2 is not one whole"),
    ],
)
def test_faults_are_named(text, options, message, write):
    with pytest.raises(StitchError, match=message):
        load(write(text), **options)


def test_columns_that_only_look_like_a_role(drives):
    table = drives.drop("time").with_columns(
        T=pl.col("speed"), steps=pl.col("gap"), total_reward=1, action_name=1
    )
    data = load(table)
    assert data.task.observations.names == ["gap", "speed", "T", "steps"]
    np.testing.assert_array_equal(data.rewards, load(drives).rewards)
    assert "total_reward, action_name" in data.source.findings[0].message


def test_semicolons_inside_cells_are_not_the_separator(write):
    data = load(write("obs,action,reward\n[1;2;3],0.5,1\n[4;5;6],0.5,1\n"))
    assert data.observations.tolist() == [[1, 2, 3], [4, 5, 6]]


def test_shuffled_transitions_with_an_episode_column(drives):
    table = drives.with_columns(next_gap=pl.col("gap").shift(-1), next_speed=pl.col("speed").shift(-1))[:-1]
    for dropped in ("time", "episode"):
        audit = stitchrl.inspect(table.drop(dropped).sample(fraction=1, shuffle=True, seed=0))
        assert (audit.sequential, audit.episodes, audit.terminated) == (False, 57, 3)
        assert all(finding.severity != "error" for finding in audit.findings)


def test_pandas_types(drives, assert_same):
    table = drives.with_columns(road=pl.Series(["wet", "dry"] * 29))
    frame = pd.DataFrame(table.to_dict(as_series=False))
    frame = frame.astype({"road": "category", "terminal": "boolean", "episode": "string", "gap": "Float64"})
    seconds = frame["time"].astype("datetime64[s]")
    for time in (seconds, seconds.dt.tz_localize("UTC"), seconds - seconds[0]):
        assert_same(load(frame.assign(time=time), reward=lambda rows: rows.reward), load(table))
