"""A study's file, what it runs, and what it runs again."""

import json
import re
import shutil
import socket
import tomllib
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from tasks import Valve, valve_log

import stitchrl
from stitchrl.cli import main
from stitchrl.studies import code, plan
from stitchrl.studies.job import work
from stitchrl.studies.plan import StudyPlan
from stitchrl.studies.scoring import SEEN

STUDY = """
seeds = [0, 1]
episodes = 4
settings = { steps = 10, batch_size = 8 }
baseline = "DT, high"

[logs.poor]
data = "$LOGS/poor"
reference_returns = [-1500, 0]

[logs.table]
data = "valve.csv"
env = "ValveContinuous-v0"
episode = "shift"
observations = ["pressure", "noise"]
actions = "opening"
reference_returns = [-1500, 0]

[[methods]]
algo = "bc"
grid = { hidden = [[4], [8]] }

[[methods]]
label = "DT"
algo = "dt"
settings = { width = 16, layers = 1, context = 2 }
variants = [{}, { label = "high", target_return = { poor = 0, table = -5 } }]
"""
ONE_RUN = (
    'seeds = [0]\nepisodes = 1\nlogs.poor.data = "poor"\nmethods = [{ algo = "bc", settings.steps = 1 }]'
)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    (data := valve_log("continuous", steps=300)).save(folder / "poor")
    rows = np.column_stack([np.arange(300) // 3, data.observations, data.actions, data.rewards])
    np.savetxt(
        folder / "valve.csv", rows, "%g", ",", header="shift,pressure,noise,opening,reward", comments=""
    )
    (folder / "study.toml").write_text(STUDY)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOGS", str(folder))
        return stitchrl.study(folder / "study.toml", workers=2)


@pytest.fixture
def file(finished, tmp_path, monkeypatch):
    """A copy of the finished study, elsewhere."""
    folder = shutil.copytree(finished.folder.parent, tmp_path / "moved [1]")
    monkeypatch.setenv("LOGS", str(folder))
    return folder / "study.toml"


def edit(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new, 1))


def test_its_numbers_are_those_of_train_and_evaluate(finished):
    assert [row.label for row in finished.table.rows] == [
        "bc, hidden=[4]",
        "bc, hidden=[8]",
        "DT",
        "DT, high",
    ]
    assert len(finished.results) == 16 and len({line.run for line in finished.results}) == 12
    (line,) = [
        line for line in finished.results if (line.row, line.log, line.seed) == ("DT, high", "poor", 1)
    ]
    policy = stitchrl.train(
        finished.folder.parent / "poor", "dt", seed=1, holdout=0, quiet=True, **line.settings
    )
    expected = stitchrl.evaluate(policy, episodes=4, seed=1, target_return=0, quiet=True).mean_return
    assert (line.mean_return, line.score) == pytest.approx((expected, (expected + 1500) / 15), rel=1e-12)
    assert line.updates == 10 and line.train_seconds is not None
    assert finished.results[-1].acting == {"target_return": -5}


def test_the_results_name_no_machine_and_give_the_tables(finished, tmp_path):
    assert finished.folder.parent.name not in (finished.folder / "results.jsonl").read_text()
    stitchrl.study_table(shutil.copy(finished.folder / "results.jsonl", tmp_path)).save(tmp_path)
    for name in ("table.md", "table.csv", "table.tex"):
        assert (tmp_path / name).read_bytes() == (finished.folder / name).read_bytes()
    assert "P(> DT, high)" in (tmp_path / "table.md").read_text()


@pytest.mark.parametrize(
    ("old", "new", "pending"),
    [
        ('algo = "bc"', 'algo = "bc"\nlabel = "Cloning"', 0),
        ("[-1500, 0]", "[-1000, 0]", 0),
        ('"valve.csv"', '"val*.csv"', 0),
        ("[0, 1]", "[0, 1, 2]", 8),
        ("[8]]", "[9]]", 4),
        ("poor = 0", "poor = 1", 2),
        ("episodes = 4", "episodes = 5", 16),
        ("steps = 10", "steps = 11", 16),
        ('actions = "opening"', 'actions = "opening"\nreward = "reward / 2"', 8),
        ('poor"', 'poor"\nenv_settings = { max_episode_steps = 2 }', 8),
        ('poor"', 'poor"\nholdout = 0.5', 8),
    ],
)
def test_a_change_leaves_only_its_own_results_to_do(file, old, new, pending):
    edit(file, old, new)
    assert [line.result(False).status for line in StudyPlan.of(file).lines].count("pending") == pending


def test_a_changed_log_is_noticed(file):
    plan = StudyPlan.of(file)
    edit(file.with_name("valve.csv"), "\n0,", "\n1000,")
    assert {line.log for line in stitchrl.study(file, check=True).results if line.status != "done"} == {
        "table"
    }
    with pytest.raises(stitchrl.StitchError, match="has changed"):
        plan.lines[-1].run.log.reopen()


def test_additions_run_alone_and_failures_stop_nothing(file, capsys):
    def stamps():
        return {path: path.stat().st_mtime_ns for path in file.parent.rglob("*.safetensors")}

    before = stamps()
    edit(file, "[{}, ", "[{}, { target_return = [-9, -99] }, ")
    edit(file, "[[methods]]", '[[methods]]\nalgo = "iql"\nsettings = { lr = 1e30 }\nseeds = [0]\n[[methods]]')
    with pytest.raises(SystemExit, match="1"):
        main(["study", str(file), "--workers", "1"])
    printed, said = capsys.readouterr()
    printed = re.sub(" +", " ", printed)
    assert "| iql | 1 | 1 of 1 failed | 1 of 1 failed | – | – | – |" in printed
    assert re.search(r"\| DT, target\\_return=-99 \| 2 \| -?\d", printed)
    assert "14 runs, of which 8 are finished" in said and "Traceback" not in said
    assert "diverged" in (file.with_name("study") / "runs/failures.txt").read_text()
    assert before.items() <= stamps().items()


def test_several_tasks_train_one_policy(tmp_path):
    valve_log("continuous", steps=300).save(tmp_path / "valve")
    stitchrl.collect("Pendulum-v1", tmp_path / "swing", quality="random", steps=400, quiet=True)
    (tmp_path / "both.toml").write_text("""
        seeds = [0]
        episodes = 1
        logs.both = { data = { v = "valve", s = "swing" }, reference_returns = { v = [-1500, 0] } }
        methods = [{ algo = "edt", settings = { steps = 3, width = 16 }, variants = [{ history = 1 }] }]
    """)
    done = stitchrl.study(tmp_path / "both.toml")
    assert not done.failures and len({line.run for line in done.results}) == 1
    assert done.table.columns == {"both: v": "score", "both: s": "return"} and done.table.rows[0].mean is None


def test_a_report_covers_the_studys_present_runs(file, tmp_path):
    file.write_text(STUDY.replace("[[4], [8]]", "[[4]]").replace("[0, 1]", "[1]"))
    stitchrl.study(file)
    for given in (file, file.with_name("study")):
        main(["report", str(given), "--out", str(tmp_path / "a.html"), "--episodes", "0", "--no-estimate"])
        page = (tmp_path / "a.html").read_text()
        assert "DT on table, seed 1" in page and "P(&gt; DT, high)" in page
        assert "seed 0" not in page and "hidden=[8]" not in page and "There is no estimate" not in page


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds =", "seeds", "not TOML"),
        ("seeds =", "seed =", "no key 'seed'. Did you mean 'seeds'"),
        ("[0, 1]", "[0, 0]", "seeds: 0 is given twice"),
        ("[0, 1]", "[0, true]", "seeds[1]: should be a valid integer"),
        ('data = "valve.csv"', "", "logs.table: The key 'data' is missing"),
        ("episode = ", "episod = ", "logs.table: There is no key 'episod'"),
        ('"shift"', "3", "logs.table: episode: should be"),
        ("valve.csv", "gone.csv", "logs.table: There is no file"),
        ("$LOGS", "$NOT_SET", "logs.poor: The variable $NOT_SET"),
        ('env = "ValveContinuous-v0"', "", "logs.table: reference_returns and env_settings need a simulator"),
        ('"ValveContinuous-v0"', '"this:Env-v0"', "imports a module"),
        ("[-1500, 0]", "[0, 0]", "logs.poor.reference_returns: 0.0 is given twice"),
        ('"bc"', '"bcc"', "methods[0] on logs.poor: There is no algorithm 'bcc'"),
        ('"bc"', '"bc"\nlogs = ["por"]', "methods[0]: There is no log 'por'"),
        ("width", "widht", "methods[1] on logs.poor: dt has no setting 'widht'"),
        ("[[4], [8]]", "[[4], [0]]", "Bad setting for bc: hidden"),
        ("[{}, ", "[{ history = 1 }, ", "variants: 'history' is not an acting setting of dt"),
        (", table = -5", "", "target_return: There is no value for the log 'table'"),
        ("[{}, ", '[{ label = "high" }, ', "Two variants are called 'DT, high'"),
        ('label = "DT"', 'label = "bc, hidden=[4]"', "methods[1]: Two rows are called"),
        ('"DT, high"', '"DT,high"', "baseline: There is no row"),
    ],
)
def test_mistakes_are_refused_before_any_run(file, old, new, message, capsys):
    edit(file, old, new)
    with pytest.raises(SystemExit, match="2"):
        main(["study", str(file), "--out", str(out := file.with_name("new"))])
    said = capsys.readouterr().err
    assert f"Error: {file}: " in said and message in said and not out.exists()


@pytest.mark.parametrize("name", ["table.md", "table.csv", "table.tex", "results.jsonl", "runs/failures.txt"])
def test_it_replaces_no_file_of_anyone_elses(file, name, tmp_path):
    (tmp_path / "mine/runs").mkdir(parents=True)
    for folder in (tmp_path / "mine", file.with_name("study")):  # the second holds a study, with notes added
        with (folder / name).open("a") as mine:
            mine.write("My notes\n")
        before = {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
        with pytest.raises(stitchrl.StitchError, match=f"{name} exists and is not"):
            stitchrl.study(file, out=folder)
        assert {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")} == before


def test_other_code_reuses_nothing_and_destroys_nothing(file, tmp_path, monkeypatch):
    def pending():
        code.package_digest.cache_clear()
        try:
            return sum(not run.finished for run in StudyPlan.of(file).runs.values())
        finally:
            code.package_digest.cache_clear()

    folder = file.with_name("study")
    with monkeypatch.context() as patch:
        patch.setitem(
            gymnasium.registry,
            (spec := gymnasium.spec("ValveContinuous-v0")).id,
            replace(spec, max_episode_steps=2),
        )
        assert pending() == 12
    with monkeypatch.context() as patch:
        patch.setattr(code, "source_digest", lambda _: "")  # a moved package is the same code
        digest = code.package_digest()
        patch.setattr(
            code,
            "PACKAGE",
            shutil.copytree(code.PACKAGE, tmp_path / "copy", ignore=lambda *_: ["__pycache__"]),
        )
        assert code.package_digest.__wrapped__() == digest
        with (tmp_path / "copy/training/loop.py").open("a") as source:
            source.write("MENDED = True\n")
        changed = code.package_digest.__wrapped__()
        assert changed != digest

    earlier, policies = (folder / "results.jsonl").read_text(), set(folder.rglob("policy.safetensors"))
    (folder / "results.previous.jsonl").write_text("mine")
    monkeypatch.setattr(plan, "package_digest", lambda: changed)
    assert pending() == 12
    file.write_text(ONE_RUN)
    stitchrl.study(file, workers=1)
    assert (folder / "results.previous-2.jsonl").read_text() == earlier
    assert (folder / "results.previous.jsonl").read_text() == "mine"
    assert policies < set(folder.rglob("policy.safetensors"))


def test_a_method_from_outside_has_its_files_fingerprint(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "outside.py").write_text("class Parent: pass")
    child = type("Child", (__import__("outside").Parent,), {})
    before = code.source_digest(child)
    (tmp_path / "outside.py").write_text("class Parent: rate = 2")
    assert code.source_digest(child) != before


def test_a_worker_with_other_code_refuses_the_run(file, tmp_path):
    run = next(iter(StudyPlan.of(file).runs.values()))
    work(replace(run.job, package="other"), run.log.reopen(), tmp_path / "run", errors := [])
    assert "other code" in errors[0] and not (tmp_path / "run").exists()


def test_a_log_with_no_simulator_is_estimated_and_warnings_are_shown(file, capsys):
    file.write_text("""
        seeds = [1]
        episodes = 1
        estimate = { steps = 10, members = 3, hidden = [4], extra_rounds = 0 }
        logs.table = { data = "valve.csv", episode = "shift", actions = "opening" }
        logs.poor.data = "poor"
        methods = [{ algo = "bc", settings = { steps = 5, hidden = [4] } }]
    """)

    def talkative(**settings):
        from stitchrl.console import stderr

        stderr.print("Warning: The valve sticks.")
        return Valve(**settings)

    with pytest.MonkeyPatch.context() as patch:
        spec = gymnasium.spec("ValveContinuous-v0")
        patch.setitem(gymnasium.registry, spec.id, replace(spec, entry_point=talkative))
        done = stitchrl.study(file, workers=1)
        assert not done.failures and done.warnings["bc on poor, seed 1"] == ["Warning: The valve sticks."]
        assert "bc on poor, seed 1: Warning: The valve sticks." in capsys.readouterr().err
        assert stitchrl.study(file, check=True).warnings == done.warnings

    estimated, _ = done.results
    expected = stitchrl.estimate(
        done.folder / estimated.run, seed=1, quiet=True, **tomllib.loads(file.read_text())["estimate"]
    )
    assert json.loads((done.folder / estimated.run / "log.json").read_text())["holdout"] == 0.2
    assert estimated.warnings == ([] if expected.held_out else [SEEN])
    assert estimated.gain == pytest.approx(expected.policies[0].gain)
    head, row = stitchrl.study_table(done.folder).text()
    assert head[2:4] == ["table (gain)", "poor (return)"] and "(1 of 1 warned)" in row[3] and row[4] == "–"


def test_it_starts_no_cluster(file, tmp_path):
    pytest.importorskip("ray")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for address in ("local", "", f"127.0.0.1:{unused.getsockname()[1]}"):
            with pytest.raises(stitchrl.StitchError, match="no Ray cluster to join"):
                stitchrl.study(file, out=tmp_path / "new", ray=address)


def test_the_manuals_example_is_a_valid_study(tmp_path, monkeypatch):
    pytest.importorskip("mujoco")
    example = re.findall(
        r"```toml\n(.*?)```", (Path(__file__).parents[1] / "docs/study.md").read_text(), re.S
    )[0]
    (tmp_path / "study.toml").write_text(example)
    monkeypatch.setenv("DATA", str(tmp_path))
    for name, env in [("hopper", "Hopper-v4"), ("walker2d", "Walker2d-v4")]:
        stitchrl.collect(env, tmp_path / name, quality="random", steps=100, quiet=True)
    assert len(stitchrl.study(tmp_path / "study.toml", check=True).table.rows) == 10


def test_results_whose_runs_are_gone_are_kept(file):
    earlier = (file.with_suffix("") / "results.jsonl").read_text()
    shutil.rmtree(file.with_suffix("") / "runs")
    file.write_text(ONE_RUN)
    done = stitchrl.study(file, workers=1)
    assert len(done.results) == 1
    assert (done.folder / "results.previous.jsonl").read_text() == earlier
