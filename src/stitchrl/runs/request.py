"""What a caller asks to be trained, and the method and settings that this comes to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stitchrl.catalogue import Algorithm, choose
from stitchrl.data.dataset import Dataset
from stitchrl.training.method import Settings


@dataclass(frozen=True)
class Request:
    """None, like a setting that is left out, asks for the default."""

    algo: str | None = None
    preset: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    steps: int | None = None
    seed: int = 0

    def as_recorded(self) -> dict[str, Any]:
        settings = {key: str(value) for key, value in self.settings.items()}
        return {"algo": self.algo, "preset": self.preset, "settings": settings}

    def resolve(
        self, logs: Sequence[Dataset], earlier: Mapping[str, Any] | None = None, processes: int = 1
    ) -> tuple[Algorithm, Settings]:
        """A request that repeats the `earlier` run's gets its settings, though the defaults may have changed."""
        algo, settings = self.algo, dict(self.settings)
        if earlier and earlier.get("request") == self.as_recorded():
            algo, settings, processes = earlier["identity"]["algo"], dict(earlier["settings"]), 1
        elif earlier:
            settings["steps"] = earlier["settings"]["steps"]
        if self.steps is not None:
            settings["steps"] = self.steps
        algorithm = choose(algo, logs, self.preset)
        resolved = algorithm.resolve(self.preset, settings, logs)
        # A run records its whole batch, so that any number of processes can resume it.
        return algorithm, resolved.model_copy(update={"batch_size": processes * resolved.batch_size})
