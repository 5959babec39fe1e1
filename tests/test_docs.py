"""The docs' examples run, and their lists are whole."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from figures import tables

import stitchrl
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


def test_every_method_and_setting_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    names = {name for known in algorithms().values() for name in (known.name, *known.settings.model_fields)}
    assert sorted(name for name in names if not re.search(rf"`{name}[`=]", text)) == []


def test_generated_tables_match_the_committed_results():
    text = tables.PAGE.read_text(encoding="utf-8")
    assert re.findall(r"generated: (\w+)", text) and tables.regenerated(text) == text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", line).lower().replace(" ", "-") for line in headings]
