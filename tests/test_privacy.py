"""What is passed on holds nothing of a log's rows or of this machine, and a label is only ever text."""

import json
import shutil

import numpy as np
import pytest

import stitchrl
from stitchrl.cli import main


@pytest.fixture
def customers(tmp_path):
    """A folder with a table whose ids and odd cells must stay in it."""
    random = np.random.default_rng(0)
    rows = ["episode,time,balance,agent,action,reward,terminal"]
    for customer in range(40):
        for time in range(5):
            balance = 77123.5 if (customer, time) == (9, 2) else random.normal()
            flag, agent = int(time > 3), ("ACCT-7", "acct-7")[customer % 2]
            rows.append(
                f"ACCT-{customer},{time},{balance},{agent},{random.integers(2)},{random.normal()},{flag}"
            )
    (folder := tmp_path / "logs").mkdir()
    (folder / "calls.csv").write_text("\n".join(rows))
    return folder


def test_the_logs_record_and_the_report_hold_no_id_cell_or_folder(customers, tmp_path):
    log = customers / "calls.csv"
    options = dict(allow=["extreme_value", "similar_labels"])
    told = repr(stitchrl.inspect(log, **options))
    assert ("ACCT-7" in told, "77123" in told) == (True, True)
    stitchrl.train(stitchrl.load(log, **options), "bc", steps=1, out=(run := tmp_path / "runs/a"))
    (tmp_path / "runs/failed").mkdir()
    shutil.copy(run / "run.json", tmp_path / "runs/failed")
    record = json.loads((run / "run.json").read_text())
    record["settings"]["pretrained"] = str(tmp_path / "gpt2")
    (run / "run.json").write_text(json.dumps(record))

    texts = [json.dumps(json.loads((run / "log.json").read_text())["audit"])]
    for runs, data in [(run, stitchrl.load(log, **options)), (run.parent, None)]:
        texts.append(stitchrl.report(runs, tmp_path / "page.html", data=data, estimate=False).read_text())
        log.write_text(log.read_text().replace("77123.5", "ACCT-7"))  # now an error quotes a cell
    for text in texts:
        assert "calls.csv" in text
        assert [secret for secret in ("ACCT-7", "77123", tmp_path.name) if secret in text] == []


def test_no_command_passes_a_labels_escape_codes_on(tmp_path, monkeypatch, capsys):
    code = "\x1b]0;x\x07\x9b2J\u202e"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NO_COLOR", "1")
    random, log, run = np.random.default_rng(0), f"log{code}.csv", f"run{code}"
    rows = [
        f"{row // 5},{random.normal()},{random.choice([f'a{code}b', 'c'])},{row % 3}" for row in range(100)
    ]
    (tmp_path / log).write_text("\n".join([f"episode,x{code}y,action,reward", *rows]), encoding="utf-8")
    quick = ["--set", "steps=2", "--set", "members=3", "--set", "extra_rounds=0", "--discount", "0.1"]
    for arguments in (
        ["inspect", log],
        ["inspect", log, "--json"],
        ["train", log, "--out", run, "--algo", "bc", "--steps", "1"],
        ["estimate", run, *quick],
        ["report", run, "--out", f"{code}.html", "--no-estimate"],
    ):
        main(arguments)
        assert not set("".join(capsys.readouterr())) & set("\x1b\x07\x9b\u202e"), arguments[0]
    assert not set((tmp_path / f"{code}.html").read_text()) & set("\x1b\x07\x9b\u202e")
    for arguments in (["inspect", log, "--actions", code], ["inspect", log, f"--{code}"], [code]):
        with pytest.raises(SystemExit, match="2"):
            main(arguments)
        assert not set("".join(capsys.readouterr())) & set("\x1b\x07\x9b\u202e"), arguments
