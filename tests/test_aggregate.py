"""Normalised scores and their aggregates."""

from fractions import Fraction

import numpy as np
import pytest
from atari_files import PAPER_GAMES

from stitchrl import StitchError
from stitchrl.envs.atari import REFERENCE_SCORES
from stitchrl.evaluation.aggregate import aggregate, iqm, normalised

# Table 5 of the EDT paper (Wu, Wang and Hamaya 2023): human, random, EDT, DT and IQL.
TABLE_5 = """
Asterix           8503.3      210  12089.6   7731.0    994.6
Assault            742.0    222.4   1849.2   1260.0    964.3
BankHeist          753.1     14.2      5.0      9.3     21.3
BeamRider        16926.5    363.9   6469.9   4864.6   3865.3
Breakout            30.5      1.7    220.1    180.8     70.9
Centipede        12017.0   2090.9   2164.0   2290.4   2940.4
ChopperCommand    7387.8      811   3491.6   2774.8    331.7
Enduro             860.5        0    823.6    557.1    877.8
FishingDerby       -38.7    -91.7     -1.7    -43.3     30.6
Freeway             29.6        0     26.0     13.5     37.8
Frostbite         4334.7     65.2   1837.6   1558.1    488.5
Gravitar          3351.4      173     70.5    119.8    -37.1
NameThisGame      8049.0   2292.3   7529.4   5939.7   3954.3
Phoenix           7242.0    761.4   4280.5   3369.6   1893.1
Qbert            13455.0    163.9  11739.8   7978.4  11035.5
Seaquest         42054.0     68.4   4410.9   2628.3    756.7
TimePilot         5229.2   3568.0   2737.7   3036.7   2311.3
VideoPinball     17667.9        0    875.7    476.0        0
WizardOfWor       4756.5    563.5    222.2    384.8    498.2
Zaxxon            9173.3     32.5    233.4    141.7     -6.5
"""
ROWS = {game: list(map(Fraction, row)) for game, *row in map(str.split, TABLE_5.strip().splitlines())}


def test_reference_scores_are_the_papers():
    assert sorted(ROWS) == sorted(PAPER_GAMES)
    for game, (human, random, *_) in ROWS.items():  # the paper drops the decimals of Phoenix and Seaquest
        assert REFERENCE_SCORES[game] == pytest.approx((random, human), rel=1e-4)


@pytest.mark.parametrize("column", [2, 3, 4], ids=["EDT", "DT", "IQL"])
def test_table_5_against_exact_arithmetic(column):
    exact = sorted(100 * (row[column] - row[1]) / (row[0] - row[1]) for row in ROWS.values())
    ours = aggregate([normalised(float(row[column]), REFERENCE_SCORES[game]) for game, row in ROWS.items()])
    assert ours == pytest.approx((sum(exact) / 20, sum(exact[5:15]) / 10), abs=1e-3)


def test_the_iqm_rounds_its_quarters_down():
    assert [iqm(scores) for scores in ([5], [0, 1, 8], [[90, 1], [2, -9]], [0, 1, 2, 3, 4, 10, 99])] == [
        5,
        3,
        1.5,
        4,
    ]


def test_a_missing_score_is_refused():
    for scores in ([], [1, 2, 3, None], [1, 2, 3, np.inf]):
        with pytest.raises(StitchError, match="every task"):
            aggregate(scores)
    with pytest.raises(StitchError, match="must differ"):
        normalised(1, (2, 2))
