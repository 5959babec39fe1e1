"""Logs of Gymnasium's environments."""

import numpy as np

import stitchrl


class Gym:
    def __init__(self, env, file=None, trials=50, **collecting):
        """Without a `file`, the log is collected."""
        self.env, self.file, self.trials, self.collecting = env, file, trials, collecting

    def log(self):
        if self.file:
            return stitchrl.load(self.file, env=self.env)
        return stitchrl.collect(self.env, quiet=True, **self.collecting)

    def returns(self, policy):
        return np.array(
            stitchrl.evaluate(policy, self.env, self.trials, seed=1, quiet=True, workers=0).returns
        )
