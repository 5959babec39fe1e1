"""How sure an ensemble was of its last decision."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

RIDGE = 1e-3  # of a feature's mean variance, so that directions which the log never moved in stay finite


class Uncertainty(NamedTuple):
    """For B episodes and K heads."""

    disagreement: NDArray[np.float32]  # [B]
    unfamiliar: NDArray[np.bool_]  # [B]: the disagreement is above the limit that the log set
    attention: NDArray[np.float32]  # [B, K]: each head's weight; even, except in AEM


class Disagreement(nn.Module):
    """The spread of all linear heads that fit the log equally well: features [B, F] -> [B], about 1 on the log.

    That is the features' Mahalanobis distance from the logged ones. The trained heads' own spread will not do:
    they share a trunk and every batch, and can agree best where the log has nothing.
    """

    mean: Tensor
    whitening: Tensor
    fitted = False

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("whitening", torch.zeros(features, features))
        self.register_load_state_dict_pre_hook(_blank_if_from_version_1)  # type: ignore[no-untyped-call]

    def forward(self, features: Tensor) -> Tensor:
        return ((features - self.mean) @ self.whitening).square().mean(1).sqrt()

    def fit(self, features: Tensor) -> None:
        self.fitted = True
        self.mean.copy_(features.mean(0))
        centred = (features - self.mean).double()
        covariance = centred.T @ centred / len(features)
        identity = torch.eye(len(covariance), dtype=torch.float64, device=features.device)
        ridge = RIDGE * covariance.diagonal().mean().clamp(min=1e-6)
        root = torch.linalg.cholesky_ex(covariance + ridge * identity).L
        self.whitening.copy_(torch.linalg.solve_triangular(root, identity, upper=False).T)


def _blank_if_from_version_1(module: Disagreement, stored: dict[str, Tensor], prefix: str, *_: Any) -> None:
    module.fitted = any(name.startswith(prefix) for name in stored)
    if not module.fitted:
        stored.update(module.state_dict(prefix=prefix))
