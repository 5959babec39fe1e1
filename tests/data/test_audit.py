import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

import stitchrl
from stitchrl import StitchError, load
from stitchrl.cli import main
from stitchrl.data.audit import audit
from stitchrl.data.readers.rows import last_rows


def findings(source, **options):
    return {finding.kind: finding for finding in stitchrl.inspect(source, **options).findings}


@pytest.mark.parametrize(
    ("column", "value"), [("gap", 1e30), ("gap", -9999), ("action", 9999), ("reward", 1e30)]
)
def test_an_absurd_value_stops_training(column, value, drives, write):
    drives[30, column] = value
    path = write(drives)
    with pytest.raises(StitchError, match=f"line 32: '{column}'.*--bad-rows.*--allow extreme_value"):
        audit.check(load(path))
    assert load(path, bad_rows="split").steps == 57
    assert findings(path, allow="extreme_value")["extreme_value"].severity == "warning"


def test_large_values_that_are_meant_do_not(drives):
    table = drives.with_columns(pl.col("gap") * 1e6, sparse=1e4 * (pl.col("time") == 3))
    assert findings(table.with_columns(pl.col("reward") * 1000)) == {}
    crashes = table.with_columns(pl.col("reward") - 5000 * pl.col("terminal"))
    assert all(finding.severity != "error" for finding in findings(crashes).values())


def test_constant_columns_and_missing_flags(drives):
    found = findings(drives.drop("terminal").with_columns(lanes=3, reward=0))
    assert "'lanes'" in found["constant_column"].message
    assert "truncated" in found["no_flags"].message
    assert "constant_reward" in found


def test_repeated_rows(drives, write, assert_same):
    doubled = pl.concat([drives[:11], drives[10:]])
    assert "line 13: episode 1, time 2 is repeated" in findings(write(doubled))["repeated_row"].message
    assert_same(load(doubled), load(drives))
    assert "row 11" in findings(doubled.drop("time"))["repeated_row"].message
    doubled[11, "gap"] = 33.0
    assert findings(doubled)["repeated_row"].severity == "error"
    assert "repeated_episodes" in findings([drives, drives])


def test_missing_rows_are_noticed(drives, write):
    assert "line 12" in findings(write(pl.concat([drives[:10], drives[11:]])))["time_gap"].message


def test_flags_that_disagree_with_the_episodes(drives, write):
    late = write(drives.with_columns(pl.col("terminal").shift(fill_value=0)))
    with pytest.raises(StitchError, match="line 10, line 27, line 47"):
        audit.check(load(late))
    assert load(late, terminal="").episodes == 6


def test_flags_out_of_step_with_the_observations():
    rng = np.random.default_rng(0)
    observations = np.concatenate(
        [rng.normal(size=(40, 3)).cumsum(axis=0) + 100 * rng.normal(size=3) for _ in range(9)]
    )
    log = {"observations": observations, "actions": rng.normal(size=360), "rewards": rng.normal(size=360)}
    flags = last_rows([40] * 9)
    assert findings(log | {"timeouts": flags}) == {}
    assert findings(log | {"timeouts": np.roll(flags, 1)})["flags_out_of_step"].severity == "error"
    flags[119] = False
    assert "row 120" in findings(log | {"timeouts": flags})["unflagged_jump"].message


def test_labels_that_differ_only_in_spelling(drives):
    table = drives.with_columns(action=pl.Series(["hold", "brake"] * 28 + ["Hold", "brake"]))
    with pytest.raises(StitchError, match="'Hold' and 'hold'"):
        audit.check(load(table))


def test_the_anonymous_form_holds_no_row_or_folder(drives, write, tmp_path):
    drives[30, "gap"] = -98765
    table = pl.concat([drives[:11], drives[10:]]).with_columns(episode=pl.format("patient-{}", "episode"))
    whole = stitchrl.inspect(write(table))
    for secret in ("patient-1", "98765", tmp_path.name):
        assert secret in json.dumps(whole.as_dict())
        assert secret not in json.dumps(whole.anonymous().as_dict())
    assert [one.kind for one in whole.anonymous().findings] == [one.kind for one in whole.findings]


def test_mixed_actions(drives):
    result = stitchrl.inspect(drives.with_columns(mode=pl.Series(["on", "off"] * 29)), actions="action,mode")
    assert result.actions["action"].max == pytest.approx(drives["action"].max())
    assert (result.actions["mode=off"], result.actions["mode=on"], result.action_kind) == (29, 29, "mixed")


def test_the_command(drives, write, capsys):
    path = write(drives.drop("reward").rename({"gap": "[bold]gap", "episode": "trip"}).write_csv() + "\n")
    arguments = ["inspect", str(path), "--episode", "trip", "--reward", "-abs(speed)", "--continuous"]
    main([*arguments, "--json"])
    result = json.loads(capsys.readouterr().out)
    expected = {"episodes": 6, "steps": 58, "rows": 59, "terminated": 3, "truncated": 3, "findings": []}
    assert result.items() >= (expected | {"observation_shape": [2], "action_kind": "continuous"}).items()
    assert result["mean_return"] == pytest.approx(-drives["speed"].sum() / 6)
    assert sum(result["returns"]["histogram"]) == 6
    main(arguments)
    text = capsys.readouterr().out
    assert "[bold]gap, speed → observations" in text
    assert "59 = 58 steps + 1 empty" in text
    assert "3 terminated + 3 truncated" in repr(stitchrl.inspect(drives))
    with pytest.raises(SystemExit, match="2"):
        main(["inspect", str(path), "--actions", "pedal"])
    assert "no column 'pedal'" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["--help", "inspect"])
def test_pytorch_is_not_imported(command, drives, write):
    script = "import sys; from stitchrl.cli import main; main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    arguments = [command, write(drives), "--env", "Pendulum-v1"] if command == "inspect" else [command]
    assert subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True).returncode == 0
