"""The docs' examples run, and their lists are whole."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from figures import tables
from tasks import METHODS

import stitchrl
from stitchrl.algos.dqn import QLearning
from stitchrl.catalogue import algorithms

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)


def test_a_method_from_outside_the_package(tmp_path):
    method, script = python_blocks("docs/new-method.md")
    (tmp_path / "awr.py").write_text(method)
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert stitchrl.load_policy(tmp_path / "runs/awr").start().act([[0, 0, 0.1, 1]]).tolist() == [1]

    plugin = tmp_path / "awr-1.dist-info"  # what installing the page's entry point leaves
    plugin.mkdir()
    (plugin / "METADATA").write_text("Name: awr\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text("[stitchrl.methods]\nawr = awr\n")
    stitchrl.collect("Pendulum-v1", tmp_path / "log", quality="random", steps=200)
    command = [sys.executable, "-c", "from stitchrl.cli import main; main()", "train", "log", "--out", "run"]
    subprocess.run([*command, "--algo", "awr", "--steps", "3"], cwd=tmp_path, check=True)
    assert stitchrl.load_policy(tmp_path / "run").origin.algo == "awr"


def section(page, heading=None):
    text = (ROOT / "docs" / page).read_text()
    return (
        re.search(rf"^(#+) {re.escape(heading)}\n(.*?)(?=^#{{1,3}} |\Z)", text, re.M | re.S)[2]
        if heading
        else text
    )


def own_pages(algo, kind):
    """The text that a reader of this method's docs is sent to."""
    sections = {"bc": "BC", "iql": "IQL", "bcq": "BCQ", "qdt": "QDT", "tsbc": "TS+BC"}
    sections |= dict.fromkeys(["cql", "s4rl"], "CQL and S4RL") | dict.fromkeys(
        ["td3bc", "rebrac"], "TD3+BC and ReBRAC"
    )
    pages = {
        "edt": ["edt.md"],
        "dt": ["edt.md"],
        "qdt": ["edt.md"],
        "aac": ["qedt.md"],
        "svg": ["model.md"],
        "qedt": ["qedt.md", "edt.md"],
    }
    if issubclass(algorithms()[algo, kind].method, QLearning):
        pages[algo] = ["aem.md"]
    texts = [
        section("training.md", "Settings of every method"),
        section("methods.md", "Settings, and what is our reading"),
    ]
    texts += [section("methods.md", sections[algo])] if algo in sections else []
    return "".join(texts + [section(page) for page in pages.get(algo, [])])


@pytest.mark.parametrize(("algo", "kind"), METHODS)
def test_every_method_is_listed_and_its_settings_are_on_its_own_pages(algo, kind):
    text, names = own_pages(algo, kind), algorithms()[algo, kind].settings.model_fields
    assert re.search(rf"^\| \[.*`{algo}`", section("methods.md"), re.M)
    assert sorted(name for name in names if not re.search(rf"`{name}[`=]", text)) == []


def test_generated_tables_match_the_committed_results():
    text = tables.PAGE.read_text(encoding="utf-8")
    assert re.findall(r"generated: (\w+)", text) and tables.regenerated(text) == text


def test_the_banks_tables_are_todays_verdicts():
    from quality import bank

    results, text = bank.read(), section("estimate.md")
    assert bank.verdicts(results) in text and bank.choices(results) in text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", line).lower().replace(" ", "-") for line in headings]
