"""A study's statistics on worked numbers, and its tables."""

import csv
import io
import re
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import mannwhitneyu

from stitchrl import StitchError, study_table
from stitchrl.evaluation.aggregate import bootstrap, probability_of_improvement
from stitchrl.studies.results import StudyResult, read_results, write_results


def results(row, scored=True, **logs):
    """A value of None is a failed seed."""
    same = dict(row=row, method=row, algo="bc", updates=1, episodes=1, data="0", run="runs/a")
    same["reference_returns"] = (0, 100) if scored else None
    return [
        StudyResult(
            log=log,
            seed=seed,
            status="failed" if value is None else "done",
            score=value if scored else None,
            mean_return=value,
            **same,
        )
        for log, values in logs.items()
        for seed, value in enumerate(values)
    ]


def squeezed(text):
    return re.sub("--+", "--", re.sub(" +", " ", text))


def test_the_bootstrap_redraws_runs_within_each_task():
    assert bootstrap([[0, 100]] * 3) == ((50, (50, 50)), (50, (50, 50)))  # tasks are never redrawn
    # Redrawing whole runs would always give 50. Apart, all four draws are 0 one time in 16.
    assert bootstrap([[0, 100], [100, 0]])[0] == (50, (0, 100))
    # The sum is Binomial(6, 1/2): 0 has 1.6% and 1 has 9.4%, so the interval runs from 1 to 5.
    assert bootstrap([[0] * 3, [6] * 3])[0] == (3, (1, 5))
    # One draw in four is 80. Three or four of them have 5.1%, and four 0.4%: the IQM of (0, 80, 80, 80) is 80.
    assert bootstrap([[0], [0], [0], [80]]) == ((20, (0, 60)), (0, (0, 80)))
    assert bootstrap([[1, 2]]) == ((1.5, None), (1.5, None))


def test_probability_of_improvement():
    # In the first task 3 wins and a tie of 4 pairs; in the second, none.
    assert probability_of_improvement([[2, 0], [3, 0]], [[1, 500], [2, 900]]).value == (3.5 / 4 + 0) / 2
    # Against a constant, the share of wins is Binomial(6, 1/2) / 6.
    assert probability_of_improvement([[0] * 3, [2] * 3], [[1] * 3] * 2).interval == pytest.approx(
        (1 / 6, 5 / 6)
    )
    ours, theirs = np.split(np.random.default_rng(0).integers(5, size=(8, 4)), [5])
    expected = mannwhitneyu(ours, theirs).statistic.mean() / 15
    assert probability_of_improvement(ours, theirs).value == pytest.approx(expected)


def test_a_worked_table_from_the_file_alone(tmp_path):
    write_results(tmp_path, results("BC", a=[10, 10], b=[30, 30]) + results("EDT", a=[20, 40], b=[50, 90]))
    table = study_table(tmp_path / "results.jsonl")
    assert squeezed(table.markdown()).splitlines()[:4] == [
        "| Method | Seeds | a | b | Mean | IQM | P(> BC) |",
        "|:--|--:|--:|--:|--:|--:|--:|",
        "| BC | 2 | 10.0 ± 0.0 | 30.0 ± 0.0 | 20.0 [20.0, 20.0] | 20.0 [20.0, 20.0] | – |",
        "| EDT | 2 | 30.0 ± 14.1 | 70.0 ± 28.3 | 50.0 [35.0, 65.0] | 45.0 [35.0, 65.0] | 1.00 [1.00, 1.00] |",
    ]
    line = list(csv.DictReader(io.StringIO(table.csv())))[1]
    assert [float(line[key]) for key in ("b", "b seeds", "iqm", "mean low")] == [70, 2, 45, 35]
    assert r"EDT & 2 & 30.0 $\pm$ 14.1 & " in squeezed(table.latex())
    assert re.findall(r"\\(\w+rule|hline)", table.latex()) == ["toprule", "midrule", "bottomrule"]
    part = study_table(tmp_path, logs=["b"], rows=["EDT", "BC"])
    assert [(row.label, row.mean.value) for row in part.rows] == [("EDT", 70), ("BC", 30)]
    assert part.rows[1].improvement.value == 0


def test_raw_returns_are_ranked_but_never_pooled():
    lines = results("A", False, a=[1, 2], b=[-900, -800]) + results("B", False, a=[3, 4], b=[-990, -950])
    table = study_table(lines)
    assert (table.rows[1].mean, table.rows[1].iqm, table.rows[1].improvement.value) == (None, None, 0.5)
    assert "a (return)" in table.markdown() and "no reference returns" in table.markdown()
    assert study_table(lines, logs=["a"]).rows[1].mean.value == 3.5


def test_a_row_with_a_gap_shows_it_and_is_not_aggregated():
    table = study_table(
        results("A", a=[1, 2], b=[3, 4]) + results("B", a=[9, None], b=[9, 9]) + results("C", a=[5, 6])
    )
    assert table.text()[2:] == [
        ["B", "2", "9.0 (1 of 2 failed)", "9.0 ± 0.0", "–", "–", "–"],
        ["C", "2", "5.5 ± 0.7", "–", "–", "–", "–"],
    ]


def test_labels_stay_text():
    table = study_table(
        results("=1+1|<b>\n[x](y) \\input{z} 5% a_b", **{"@log": [-1.0]}) + results("[1]", a=[1])
    )
    assert r"| =1+1\|\<b> [x]\(y) \\input{z} 5% a\_b |" in squeezed(table.markdown())
    assert r"\textbackslash{}input\{z\} 5\% a\_b &" in squeezed(table.latex()) and "\n {}[1] &" in squeezed(
        table.latex()
    )
    head, line, _ = csv.reader(io.StringIO(table.csv()))
    assert (head[1], line[0][:5], line[1]) == ("'@log", "'=1+1", "-1.0")


def test_bad_results_are_refused(tmp_path):
    write_results(tmp_path, results("A", a=[1]))
    good = (path := tmp_path / "results.jsonl").read_text()
    for text, message in [
        (good + "{", "line 2"),
        (good * 2, "twice"),
        (good.replace('"score":1.0', '"score":null'), "line 1"),
        (good.replace('"format_version":1', '"format_version":2'), "newer"),
    ]:
        path.write_text(text)
        with pytest.raises(StitchError, match=message):
            study_table(path)


def test_version_1_results_open():
    """The committed benchmarks have no `code`, and "" for their only task."""
    lines = read_results(Path(__file__).parents[1] / "benchmarks/quality/studies/small/unseen")
    assert {(line.task, line.code, line.value is None) for line in lines} == {(None, None, False)}


def test_saving_replaces_only_tables_of_ours(tmp_path):
    (tmp_path / "table.md").write_text(  # as version 1 wrote it
        "| Method | Seeds | a |\n|---|--:|--:|\n| A | 1 | 1.0 |\n\nCells give the mean ± the rest.\n", "utf-8"
    )
    for row in "AB":
        study_table(results(row, a=[1])).save(tmp_path)
    (tmp_path / "table.tex").write_text("mine")
    with pytest.raises(StitchError, match=r"table\.tex exists and is not"):
        study_table(results("C", a=[1])).save(tmp_path)
    assert "| B " in (tmp_path / "table.md").read_text("utf-8")
