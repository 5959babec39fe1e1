"""The default `train`, which chooses among candidates."""

import json

import numpy as np
import pytest
import torch
from tasks import same_weights, valve_log

import stitchrl
from stitchrl import StitchError
from stitchrl.selection import candidates
from stitchrl.training.update import Update


def luck(steps=600):
    """No action matters, so a policy can only memorise which ones were lucky."""
    random = np.random.default_rng(0)
    return stitchrl.Dataset.from_arrays(
        observations=random.normal(size=(steps, 6)),
        actions=random.integers(3, size=steps),
        rewards=random.normal(size=steps),
        terminals=np.ones(steps, bool),
    )


def choice(folder):
    return json.loads((folder / "choice.json").read_text())


def test_a_gain_is_found_published_and_explained(tmp_path, capsys):
    data = valve_log("discrete")
    policy = stitchrl.train(data, steps=900, out=tmp_path)
    said, record = " ".join(capsys.readouterr().err.split()), choice(tmp_path)
    assert f"Chose {record['candidate']} ({policy.origin.algo}), which is better than the logger" in said
    true = stitchrl.evaluate(tmp_path, episodes=300, quiet=True).mean_return - data.returns.mean()
    low, high = record["estimate"]["policies"][0]["gain_interval"]
    assert 0 < low < true < high
    tried = {path.name: stitchrl.load_policy(path) for path in (tmp_path / "candidates").iterdir()}
    assert set(tried) == {"clone", "model", "best-episodes", "critic"}
    assert same_weights(policy, tried[record["candidate"]])
    assert policy.origin.chosen_among == 4
    assert (
        policy.origin.algo
        in stitchrl.report(tmp_path, tmp_path / "page.html", estimate=False, episodes=0).read_text()
    )


def test_memorised_luck_is_not_published_and_a_killed_choice_resumes(tmp_path, monkeypatch, capsys):
    whole = stitchrl.train(luck(), steps=120, out=tmp_path / "whole")
    assert "No candidate is shown to beat the logger. Chose the clone" in " ".join(
        capsys.readouterr().err.split()
    )
    assert (whole.origin.algo, choice(tmp_path / "whole")["candidate"]) == ("bc", "clone")

    def dying(self, step, update=Update.forward):
        if type(self.learner).__name__ == "AEM" and step == 110:
            raise SystemExit
        return update(self, step)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Update, "forward", dying)
        stitchrl.train(luck(), steps=120, out=tmp_path / "broken", quiet=True)
    with pytest.raises(StitchError, match="no policy yet"):
        stitchrl.load_policy(tmp_path / "broken")
    assert same_weights(whole, stitchrl.train(luck(), out=tmp_path / "broken", quiet=True))
    assert choice(tmp_path / "broken") == choice(tmp_path / "whole")

    monkeypatch.setattr(Update, "forward", None)  # a finished run trains nothing
    assert same_weights(whole, stitchrl.train(luck(), out=tmp_path / "whole", quiet=True))
    with pytest.raises(StitchError, match="holds another run"):
        stitchrl.train(luck(), "bc", out=tmp_path / "whole", quiet=True)


def test_the_critic_trains_on_a_spare_core(tmp_path, monkeypatch):
    monkeypatch.setattr(candidates, "WORTH_A_PROCESS", 1)
    monkeypatch.setattr(candidates, "usable_cores", lambda: 2)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    data = luck(100)
    stitchrl.train(data, steps=5, out=tmp_path, quiet=True)
    alone = stitchrl.train(data, "aem", steps=5, quiet=True)
    assert same_weights(alone, stitchrl.load_policy(tmp_path / "candidates/critic"))


def test_a_log_too_small_for_a_verdict_gets_the_clone_and_no_claim(capsys, tmp_path):
    stitchrl.train(luck(20), steps=5, out=tmp_path, quiet=True)
    assert [stitchrl.train(luck(20), steps=steps, out=tmp_path).origin.steps for steps in (None, 8)] == [5, 8]
    assert stitchrl.load_policy(tmp_path).origin.algo == "bc"
    assert "not known whether it matches the logger" in " ".join(capsys.readouterr().err.split())


def test_a_setting_asks_for_the_one_method_that_suits():
    assert stitchrl.train(luck(), steps=1, discount=0.5, quiet=True).origin.algo == "aem"
