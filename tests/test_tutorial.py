"""The tutorial, run as it is written."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from stitchrl.cli import main

PAGE = (Path(__file__).parents[1] / "docs/tutorial.md").read_text()


def test_from_a_csv_to_a_verdict_to_a_deployed_policy(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, script in re.findall(r"```python\n# (\S+)\n(.*?)```", PAGE, re.S):
        Path(name).write_text(script)
    Path("torch.py").write_text("raise ImportError('the deployed policy must not need PyTorch')")

    printed = {}
    for line in "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.S)).replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line)
        if program == "stitchrl":
            main(arguments)
            printed[arguments[0]] = capsys.readouterr().out
        else:
            printed[arguments[0]] = subprocess.check_output([sys.executable, *arguments], text=True)

    assert printed["estimate"].startswith("runs/heater: BETTER")
    assert "73 held-out episodes" in printed["estimate"]
    assert "runs/heater is better than the logged policy" in Path("heater.html").read_text()
    operator, policy = map(float, re.findall(r"([\d.]+) degrees", printed["control.py"]))
    assert policy < operator / 2
