"""What a task's observations and actions look like. A dataset has one `Task`, and its policies keep it."""

from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, JsonValue

from stitchrl.errors import StitchError


class Record(BaseModel):
    """A frozen value that is stored as JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Observations(Record):
    shape: tuple[int, ...]
    dtype: Literal["float32", "uint8"] = "float32"  # uint8 is for images

    def encode(self, observations: Any) -> NDArray[Any]:
        """A batch in the user's form -> [B, *shape], checked to be finite."""
        array = np.asarray(observations, dtype=self.dtype)
        if array.shape[1:] != self.shape:
            raise StitchError(f"Observations must have shape (batch, *{self.shape}), not {array.shape}.")
        if not np.isfinite(array).all():
            raise StitchError("An observation is NaN or infinite.")
        return array


class ContinuousActions(Record):
    kind: Literal["continuous"] = "continuous"
    low: tuple[float, ...]  # the least and the greatest logged value of each column
    high: tuple[float, ...]

    @property
    def size(self) -> int:
        return len(self.low)

    def encode(self, actions: Any) -> NDArray[np.float32]:
        """A batch in the user's form -> [B, size]."""
        return np.asarray(actions, dtype=np.float32).reshape(-1, self.size)

    def decode(self, actions: NDArray[Any]) -> NDArray[Any]:
        return actions


class DiscreteActions(Record):
    kind: Literal["discrete"] = "discrete"
    labels: tuple[int, ...] | tuple[float, ...] | tuple[str, ...]  # the logged actions, sorted

    @property
    def size(self) -> int:
        return len(self.labels)

    def encode(self, actions: Any) -> NDArray[np.int64]:
        """Labels [B] -> indices [B]."""
        return np.array([self.labels.index(action) for action in np.ravel(actions).tolist()], dtype=np.int64)

    def decode(self, indices: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(self.labels)[indices]


Actions = ContinuousActions | DiscreteActions


class Environment(Record):
    """The Gymnasium environment that a log came from."""

    id: str
    kwargs: dict[str, JsonValue] = {}
    reference_returns: tuple[float, float] | None = None  # the returns that score 0 and 100


class Task(Record):
    observations: Observations
    actions: Annotated[Actions, Field(discriminator="kind")]
    environment: Environment | None = None
