"""Logs of Gymnasium's environments."""

import numpy as np

import stitchrl


def cautious_driver(observation):
    """For highway-env: slow down behind a near car in the same lane, and otherwise speed up."""
    present, ahead, across = np.reshape(observation, (-1, 5))[1:, :3].T
    return 4 if (present * (ahead > 0) * (ahead < 0.15) * (abs(across) < 0.1)).any() else 3


class Gym:
    has_logger = False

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
