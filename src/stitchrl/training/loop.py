"""The one training loop."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

from stitchrl.console import progress_bar, stderr
from stitchrl.device import fast_products
from stitchrl.errors import StitchError
from stitchrl.files import unless_in_use
from stitchrl.storage import CHECKPOINT
from stitchrl.training.checkpoint import (
    Position,
    checkpoint_path,
    checkpoints,
    follow_leader,
    load_checkpoint,
    save_checkpoint,
)
from stitchrl.training.distributed import process_group
from stitchrl.training.method import Learner
from stitchrl.training.metrics import Means, MetricsLog
from stitchrl.training.update import Update

LOG_EVERY = 100  # updates
SAVE_EVERY = 5.0  # seconds
SLOW_SAVE_DELAY = 25.0


def milestones(steps: int) -> set[int]:
    """The updates after which the loop always saves: the last line of metrics in each of the first 3 quarters."""
    return {quarter * steps // 4 // LOG_EVERY * LOG_EVERY for quarter in (1, 2, 3)} - {0}


@dataclass
class Loop:
    """Trains learners one after another. With a folder, each stage resumes from its checkpoint there."""

    folder: Path | None = None
    metrics: MetricsLog | None = None
    quiet: bool = False
    run: str | None = None  # the id by which each checkpoint names its run
    _reached: set[Path | None] = field(default_factory=set)  # the checkpoints of the stages so far

    def fit(self, stage: str, learner: Learner, publish: Callable[[int], None] = lambda step: None) -> None:
        """Train to `learner.settings.steps`. `publish(step)` saves the product, just before each checkpoint."""
        update, steps = Update(learner), learner.settings.steps
        with process_group().sharing_errors():
            step = self._resume(stage, update)
        step = follow_leader(update, step)
        self._reached.add(self._checkpoint(stage))
        if step >= steps:
            publish(step)
            return
        self.forget_later_stages()
        means, timer, marks, stopped = Means(), SaveTimer(), milestones(steps), False

        def save() -> None:
            self._save(stage, update, step, publish)

        with (
            deferred_interrupt() as interrupt,
            progress_bar(stage, step, steps, self.quiet) as show,
            fast_products(),
        ):
            while step < steps and not stopped:
                means.add(update(step))
                step += 1
                show(step)
                at_line = step % LOG_EVERY == 0
                # All processes must stop at one update, and asking at each would make a GPU wait.
                stopped = (at_line or process_group().size == 1) and any(
                    process_group().gather(interrupt.is_set())
                )
                if at_line or stopped or step == steps:
                    self._log(stage, step, means.pop())
                if stopped or step == steps or step in marks:
                    save()
                else:  # only slow updates save between two lines of metrics
                    timer.when_due(save, 0 if at_line else SLOW_SAVE_DELAY)
        update.captured.clear()  # the graphs hold memory on the GPU
        if stopped or interrupt.is_set():
            if self.folder:
                stderr.print(f"Stopped at update {step:,} and saved. The same command carries on from there.")
            raise KeyboardInterrupt

    def starts_afresh(self, stage: str) -> bool:
        """False without a folder: the leading process has it, and the others take its weights."""
        return (path := self._checkpoint(stage)) is not None and not path.exists()

    def forget_later_stages(self) -> None:
        """They stand on the earlier ones, so they start afresh when one of those trains further."""
        if self.folder:
            logged = self.metrics.stages() if self.metrics else None
            for path in set(checkpoints(self.folder, logged)) - self._reached:
                CHECKPOINT.remove(path)

    def _checkpoint(self, stage: str) -> Path | None:
        return self.folder and checkpoint_path(self.folder, stage)

    def _resume(self, stage: str, update: Update) -> int:
        path = self._checkpoint(stage)
        if not (path and path.exists()):
            return 0
        position, steps = load_checkpoint(path, update), update.learner.settings.steps
        if self.metrics:
            self.metrics.size = position["metrics_size"]
        if position["step"] < steps and not self.quiet:
            stderr.print(f"Resuming from update {position['step']:,}.")
        return position["step"]

    def _log(self, stage: str, step: int, means: dict[str, float]) -> None:
        for name, mean in means.items():
            if not math.isfinite(mean):
                raise self._diverged(stage, step, f"the term {name!r} is {mean}")
        if self.metrics and means:
            self.metrics.write(stage, step, means)

    def _save(self, stage: str, update: Update, step: int, publish: Callable[[int], None]) -> None:
        if not torch.stack([weight.isfinite().all() for weight in update.parameters()]).all():
            raise self._diverged(stage, step, "a weight is not finite")
        publish(step)
        if self.folder:
            position = Position(step=step, metrics_size=self.metrics.size if self.metrics else 0)
            with unless_in_use():
                save_checkpoint(self.folder, stage, self.run, update, position)

    def _diverged(self, stage: str, step: int, sign: str) -> StitchError:
        path = self._checkpoint(stage)
        kept = f" The last good checkpoint is kept: {path}." if path and path.exists() else ""
        return StitchError(
            f"Training diverged by update {step:,}: {sign}.{kept} Try a new run with a lower lr."
        )


class SaveTimer:
    """Saves at once, then every few seconds, or more rarely where that keeps saving under 2% of the time."""

    def __init__(self) -> None:
        self._due = time.monotonic()

    def when_due(self, save: Callable[[], None], delay: float = 0) -> None:
        if (began := time.monotonic()) >= self._due + delay:
            save()
            self._due = time.monotonic() + max(SAVE_EVERY, 50 * (time.monotonic() - began))


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Let the present update end after a first Ctrl-C. A second one stops at once."""
    interrupt = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield interrupt
        return

    def defer(*_: object) -> None:
        interrupt.set()
        signal.signal(signal.SIGINT, previous)

    previous = signal.signal(signal.SIGINT, defer)
    try:
        yield interrupt
    finally:
        signal.signal(signal.SIGINT, previous)
