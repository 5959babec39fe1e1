"""A multi-task policy's scores."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from stitchrl.evaluation.aggregate import aggregate

if TYPE_CHECKING:
    from stitchrl.evaluation.evaluate import Evaluation


@dataclass(frozen=True)
class MultiTaskEvaluation:
    tasks: dict[str, Evaluation]
    normalized_score: float | None  # the mean over the tasks; None unless each has reference returns
    normalized_iqm: float | None

    @staticmethod
    def of(tasks: dict[str, Evaluation]) -> MultiTaskEvaluation:
        scores = [task.normalized_score for task in tasks.values() if task.normalized_score is not None]
        mean, iqm = aggregate(scores) if len(scores) == len(tasks) else (None, None)
        return MultiTaskEvaluation(tasks, mean, iqm)

    def as_dict(self) -> dict[str, Any]:
        return vars(self) | {"tasks": {name: task.as_dict() for name, task in self.tasks.items()}}

    def __str__(self) -> str:
        parts = [f"{name}: {task}" for name, task in self.tasks.items()]
        if self.normalized_score is not None:
            parts.append(
                f"Normalised over the tasks: mean {self.normalized_score:.5g}, IQM {self.normalized_iqm:.5g}"
            )
        return "\n\n".join(parts)
