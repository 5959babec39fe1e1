"""ICU-Sepsis (Choudhary et al. 2024): a tabular model of intensive care, whose values are exact."""

import numpy as np

from .simulator import Simulator

DEATH, SURVIVAL = 713, 714


class Sepsis(Simulator):
    horizon, episodes = 500, 10_000

    def __init__(self, data):
        with np.load(data / "icu-sepsis/dynamics.npz") as file:
            self.moves, self.starts = file["tx_mat"], file["d_0"]
            self.clinicians, self.features = file["expert_policy"], file["state_cluster_centers"]

    def draw(self, chances):
        return (chances.cumsum(1)[:, :-1] < self.random.random((len(chances), 1))).sum(1)

    def start(self, batch):
        self.state = self.random.choice(len(self.starts), batch, p=self.starts)
        return self.features[self.state]

    def logger(self, seen):
        return self.draw(self.clinicians[self.state])

    def step(self, actions):
        going = self.state < DEATH
        self.state[going] = self.draw(self.moves[self.state[going], actions[going]])
        return self.features[self.state], 1.0 * (self.state == SURVIVAL), self.state >= DEATH

    def returns(self, policy):
        """The exact chance of survival, for the clinicians or a policy without memory."""
        choices = self.clinicians
        if policy is not None:
            choices = np.eye(choices.shape[1])[policy.start(len(self.features)).act(self.features)]
        moves = np.einsum("sa,sat->st", choices, self.moves)[:DEATH]
        values = np.linalg.solve(np.eye(DEATH) - moves[:, :DEATH], moves[:, SURVIVAL])
        return np.full(2, self.starts[:DEATH] @ values)
