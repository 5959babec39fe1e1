"""The page, as text and in a browser."""

import html
import json
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from tasks import small, valve_log

import stitchrl
from stitchrl import StitchError, demo
from stitchrl.cli import main
from stitchrl.reporting.page import figure
from stitchrl.runs.cutoffs import cut_returns, cutoff_rates

TOKEN = dict(steps=10, members=3, hidden=(4,), target_rate=1, extra_rounds=0, quiet=True)
MARKUP = "<img src=x onerror=\"document.title='ran'\">$\\a{{7*7}}"
BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
# The page itself allows no script, so the probe looks at it from a frame's outside.
PROBE = """<iframe src="page.html" width=WIDTH height=800 onload="
    const page = contentDocument, images = [...page.images];
    document.body.textContent = JSON.stringify({
        title: page.title, text: page.body.innerText, images: images.length,
        broken: images.filter(image => !image.naturalWidth).length,
        overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
        verdict: page.querySelector('h1').getBoundingClientRect().top,
        fetched: contentWindow.performance.getEntriesByType('resource').length,
    })"></iframe>"""


def sections(page):
    found = re.findall(r'<section id="(\w+)">(.*?)</section>', Path(page).read_text(), re.S)
    return {name: " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split()) for name, body in found}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A trained AEM and an untrained EDT on one log, and a run that failed."""
    folder = tmp_path_factory.mktemp("study")
    (data := valve_log("discrete")).save(folder / "log")
    for algo, steps in [("aem", 300), ("edt", 1)]:
        stitchrl.train(folder / "log", algo, steps=steps, out=folder / algo / "0", **small(algo, "discrete"))
    (folder / "failed").mkdir()
    shutil.copy(folder / "aem/0/run.json", folder / "failed")
    return folder, data


def test_a_folder_of_runs_gets_every_section_in_order(study, tmp_path):
    folder, data = study
    page = sections(stitchrl.report(folder, tmp_path / "page.html", episodes=20, **TOKEN))
    assert list(page) == ["verdict", "data", "curves", "scores", "decisions", "settings"]
    assert f"{Path(folder.name, 'aem/0')} is better than the logged policy" in page["verdict"]
    assert "failed has no policy yet" in page["verdict"]
    assert "1,000: 1,000 ended" in page["data"]
    score = stitchrl.evaluate(folder / "aem/0", episodes=20, quiet=True)
    for number in (score.mean_return, *score.interval, data.returns.mean()):
        assert figure(number) in page["scores"]
    assert all(word in page["decisions"] for word in ("History lengths", "Attention", "Disagreement"))
    assert all(fact in page["settings"] for fact in (data.fingerprint, "members=4", "torch 2."))


def test_without_a_log_or_a_simulator_the_page_says_what_is_missing(study, tmp_path):
    run = shutil.copytree(study[0] / "aem/0", tmp_path / "run")
    record = json.loads((run / "log.json").read_text())
    record["source"]["names"] = [str(tmp_path / "gone.csv")]
    (run / "log.json").write_text(json.dumps(record))
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"stage": "tra')
    main(["report", str(run), "--out", str(tmp_path / "page.html"), "--episodes", "0"])
    page = sections(tmp_path / "page.html")
    assert list(page) == ["verdict", "data", "curves", "settings"]
    assert ("No verdict" in page["verdict"], "gone.csv" in page["verdict"]) == (True, True)
    assert "1,000: 1,000 ended" in page["data"]  # the stored audit


def test_runs_of_the_first_release_and_of_several_tasks(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "stored/v1.zip", tmp_path)
    logs = [valve_log(kind, steps=30) for kind in ("discrete", "continuous")]
    stitchrl.train(logs, "edt", steps=1, out=tmp_path / "both", **small("edt", "discrete"))
    runs = [tmp_path / "aem-discrete", tmp_path / "both"]
    page = sections(stitchrl.report(runs, tmp_path / "page.html", episodes=2, quiet=True))
    assert "does not remember where its log is" in page["verdict"]
    assert all(name in page["scores"] for name in ("aem-discrete", "both: ValveContinuous-v0"))


@pytest.mark.parametrize("holdout", [0, 0.5])
def test_one_of_several_tasks_is_judged_on_what_it_held_out(holdout, tmp_path):
    logs = [valve_log(kind) for kind in ("discrete", "continuous")]
    stitchrl.train(logs, "iql", steps=1, out=(run := tmp_path / "both"), holdout=holdout, quiet=True)
    asked = dict(data=logs[1], task="ValveContinuous-v0", episodes=0)
    page = " ".join(sections(stitchrl.report(run, tmp_path / "page.html", **asked, **TOKEN)).values())
    assert ("may have been trained on" in page, "held-out" in page) == (not holdout, bool(holdout))


class Wage(gymnasium.Env):
    """Never ends. Action 1 pays `high` and action 0 pays `low`, with a little noise."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, low, high):
        self.pay = low, high

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        reward = self.pay[action] + self.np_random.normal(0, 0.01)
        return self.np_random.random(1, np.float32), reward, False, False, {}


gymnasium.register("Wage-v0", Wage, max_episode_steps=40, kwargs={"low": 0.5, "high": 1})
gymnasium.register("Fine-v0", Wage, max_episode_steps=5, kwargs={"low": -2, "high": -1})


def wage_log(env, action, lengths):
    random, steps = np.random.default_rng(0), sum(lengths)
    return stitchrl.Dataset.from_arrays(
        observations=random.random((steps, 1)),
        actions=np.full(steps, action),
        rewards=gymnasium.spec(env).kwargs[("low", "high")[action]] + random.normal(0, 0.01, steps),
        timeouts=np.isin(np.arange(1, steps + 1), np.cumsum(lengths)),
        env=env,
    )


@pytest.mark.parametrize("lengths", [[10] * 20, [6, 9, 12, 15] * 10])
@pytest.mark.parametrize(
    ("env", "played", "verdict"), [("Wage-v0", 0, "worse"), ("Fine-v0", 0, "worse"), ("Fine-v0", 1, "better")]
)
def test_a_verdict_compares_equally_long_episodes(env, played, verdict, lengths, tmp_path):
    policy = stitchrl.train(wage_log(env, played, lengths), "bc", steps=1, quiet=True)
    asked = dict(data=wage_log(env, 1 - played, lengths), episodes=5, estimate=False, quiet=True)
    page = sections(stitchrl.report(policy, tmp_path / "page.html", **asked))
    assert f"is {verdict} than the logged policy" in page["verdict"]
    assert "cut off at the same lengths" in page["verdict"]


@pytest.mark.parametrize(("env", "said"), [("Wage-v0", "Inconclusive"), ("Fine-v0", "No verdict")])
def test_a_copy_of_the_logger_is_not_called_better_from_the_stored_record(env, said, tmp_path):
    stitchrl.train(wage_log(env, 1, [6, 9, 12, 15] * 5), "bc", steps=1, out=tmp_path / "run", quiet=True)
    page = sections(stitchrl.report(tmp_path / "run", tmp_path / "page.html", episodes=5, quiet=True))
    assert said in page["verdict"]


def test_returns_are_cut_at_kaplan_meier_rates():
    rates = cutoff_rates([1, 2, 2, 3, 3], [True, False, True, False, True])
    assert rates == pytest.approx({2: 1 / 3, 3: 1})
    assert cut_returns([1, 1, 3, 100, 5], [4, 1], rates) == pytest.approx([1 + 1 + 3 * 2 / 3, 5])


def test_mixed_actions_are_shown_column_by_column(tmp_path):
    random = np.random.default_rng(0)
    data = stitchrl.Dataset.from_arrays(
        observations=random.normal(size=(200, 2)),
        actions={"valve": random.normal(size=200), "cooler": np.tile(["off", "off", "off", "on"], 50)},
        rewards=random.normal(size=200),
        terminals=np.arange(200) % 10 == 9,
    )
    policy = stitchrl.train(data, "bc", steps=1, quiet=True)
    page = sections(stitchrl.report(policy, tmp_path / "page.html", data=data, estimate=False))
    assert all(
        fact in page["data"] for fact in ("1 continuous, 1 discrete", "cooler off 75% on 25%", "valve as")
    )


def test_shuffled_transitions_have_no_return_to_show(tmp_path):
    random = np.random.default_rng(0)
    data = stitchrl.Dataset.from_arrays(
        observations=random.random((200, 1)),
        next_observations=random.random((200, 1)),
        actions=np.arange(200) % 2,
        rewards=random.normal(size=200),
        terminals=np.zeros(200),
        env="Fine-v0",
    )
    policy = stitchrl.train(data, "bc", steps=1, quiet=True)
    page = sections(stitchrl.report(policy, tmp_path / "page.html", data=data, episodes=2, quiet=True))
    assert "shuffled transitions" in page["data"]
    assert ("Returns" in page["data"], "The log" in page["scores"]) == (False, False)


def test_only_a_report_is_replaced(study, tmp_path):
    (page := tmp_path / "index.html").write_text("<p>Mine, about stitchrl</p>")
    with pytest.raises(StitchError, match="is not a report"):
        stitchrl.report(study[0] / "aem/0", page)
    assert page.read_text() == "<p>Mine, about stitchrl</p>"
    page.write_text("<footer>Written by stitchrl 0.3.1.</footer>")
    policy = stitchrl.load_policy(study[0] / "aem/0")
    assert "verdict" in sections(stitchrl.report(policy, page, episodes=0))


def test_a_driver_gets_its_metrics_and_a_clip(tmp_path):
    pytest.importorskip("highway_env")
    settings = {"duration": 2, "vehicles_count": 2}
    log = stitchrl.collect("highway-fast-v0", quality="random", steps=8, env_settings=settings, quiet=True)
    policy = stitchrl.train(log, "bc", steps=1, quiet=True)
    file = stitchrl.report(policy, tmp_path / "page.html", data=log, episodes=2, estimate=False, quiet=True)
    assert all(word in sections(file)["driving"] for word in ("Crash", "Speed, m/s"))
    assert re.search(r'<video [^>]*src="data:video/mp4;base64,[^"]{1000}', file.read_text())


@pytest.fixture(scope="module")
def marked_up(tmp_path_factory):
    """A report in which the run, a column and a label are all named with markup."""
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("markup")
    data = stitchrl.Dataset.from_arrays(
        observations={MARKUP: random.normal(size=200), "still": np.zeros(200)},
        actions=random.choice([MARKUP, "plain"], 200),
        rewards=random.normal(size=200),
        terminals=np.arange(200) % 10 == 9,
    )
    data = replace(data, origin=replace(data.source, columns={MARKUP: "observation"}))
    stitchrl.train(data, "edt", steps=1, out=folder / "run", **small("edt", "discrete"))
    return stitchrl.report({MARKUP: folder / "run"}, folder / "page.html", data=data, **TOKEN)


def test_users_text_is_escaped_and_nothing_is_linked(marked_up):
    page, text = sections(marked_up), marked_up.read_text()
    assert (MARKUP in page["verdict"], page["data"].count(MARKUP) >= 2) == (True, True)
    assert "along logged episodes" in page["decisions"]
    assert ("<img src=x" in text, "<script" in text, "href=" in text) == (False, False, False)
    assert set(re.findall(r'src="(\w+):', text)) == {"data"}


@pytest.mark.skipif(BROWSER is None, reason="there is no Chromium")
@pytest.mark.parametrize("width", [1200, 380])
def test_in_a_browser(marked_up, width, tmp_path):
    (probe := marked_up.with_name(f"probe{width}.html")).write_text(PROBE.replace("WIDTH", str(width)))
    options = ["--headless", "--no-sandbox", "--disable-gpu", "--allow-file-access-from-files", "--dump-dom"]
    options += ["--disable-background-networking", "--no-first-run", f"--user-data-dir={tmp_path}"]
    dom = subprocess.run(
        [BROWSER, *options, probe.as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.S)[1]))
    assert seen["title"].startswith(MARKUP)
    assert seen["text"].count(MARKUP) >= 3
    assert seen["images"] >= 5
    assert (seen["broken"], seen["overflow"], seen["fetched"]) == (0, 0, 0)
    assert seen["verdict"] < 200


def test_the_demos_policies_beat_the_operator_and_get_a_report(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, value in dict(DAYS=80, STEPS=1200, EDT=dict(steps=1), ESTIMATE=dict(steps=5)).items():
        monkeypatch.setattr(demo, name, value)
    main(["demo"])
    out, err = capsys.readouterr()
    returns = {name: float(value) for name, value in re.findall(r"  (\w+) [\w ]*?(-[\d.]+)\n", out)}
    assert (returns["Chosen"] > 0.8 * returns["The"], "better than the logger" in " ".join(err.split())) == (
        True,
        True,
    )
    assert [file.name for file in tmp_path.iterdir()] == ["stitchrl-demo.html"]
    assert "held-out episodes" in " ".join(sections("stitchrl-demo.html")["scores"].split())


@pytest.mark.parametrize(
    ("value", "text"),
    [(0, "0"), (-1234.56, "−1,235"), (0.012345, "0.01235"), (12.0, "12.00"), (1e-9, "1e−09")],
)
def test_figures_keep_four_digits(value, text):
    assert figure(value) == text


@pytest.mark.parametrize(
    ("run", "out", "options", "message"),
    [
        ("log", "page.html", {}, "no trained run"),
        ("nowhere", "page.html", {}, "no policy at"),
        ("aem", "log.csv", {}, "ends in .html"),
        ("aem", "page.html", {"discont": 0.9}, "Did you mean 'discount'"),
        ("aem", "page.html", {"env": "Nowhere-v0", "estimate": False}, "Nowhere"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(study, run, out, options, message, tmp_path):
    with pytest.raises(StitchError, match=message):
        stitchrl.report(study[0] / run, tmp_path / out, **options)
    assert not list(tmp_path.iterdir())
