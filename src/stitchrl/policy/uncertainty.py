"""How sure an ensemble was of its last decision."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Uncertainty(NamedTuple):
    """For B episodes and K heads."""

    disagreement: NDArray[np.float32]  # [B]
    unfamiliar: NDArray[np.bool_]  # [B]: the disagreement is above the limit that the log set
    attention: NDArray[np.float32]  # [B, K]: each head's weight; even, except in AEM
