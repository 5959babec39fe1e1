"""Learning from images: a method sees an encoder's features as its observations."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor

from stitchrl.data.dataset import Dataset
from stitchrl.device import seeded
from stitchrl.nets.augment import augment
from stitchrl.policy.vision import VisionConfig
from stitchrl.training.method import Learner, Method, Phase, Sync
from stitchrl.training.replay import Batch
from stitchrl.training.windows import Window, even_weights

PREFETCH = 4  # batches whose frames are being read while an update runs


class PixelSettings(VisionConfig):
    shift: NonNegativeInt = 0  # pixels. It slows learning more than a run of minutes can afford
    rotation: NonNegativeFloat = 0.0  # degrees


class FromPixels(Learner):
    """The method's first phase trains the encoder. Later phases and all targets use its features as they are."""

    draws: Tensor
    first_seed: Tensor

    def __init__(self, method: Method, data: Dataset) -> None:
        super().__init__(method.replay, method.settings)
        assert isinstance(method.settings, PixelSettings) and method.replay.scaling.vision
        self.method, self.vision, self.pixels = method, method.replay.scaling.vision, method.settings
        self.frames, self.offsets = data.observations, data.offsets
        self.first_rows = data.offsets[:-1] + np.arange(data.episodes)  # the replay has final rows too
        # Batch n has a seed of its own, so that a resumed run draws ahead what an unbroken one did.
        self.register_buffer("first_seed", torch.randint(2**31, ()))
        self.register_buffer("draws", torch.zeros((), dtype=torch.int64))
        self.readers = ThreadPoolExecutor(PREFETCH)
        self.ahead: deque[tuple[Batch | Window, Future[Tensor]]] = deque()

    def sample(self) -> Batch | Window:
        batch, frames = self.fetch()
        foregrounds = frames.to(self.replay.device) - self.vision.background
        features = self.encode(augment(foregrounds, self.pixels.shift, self.pixels.rotation), batch)
        if isinstance(batch, Batch):
            return batch._replace(observations=features[0], next_observations=features[1])
        followed = batch.valid.roll(-1, 1)
        followed[:, -1] = False
        return batch._replace(
            observations=features[0], next_observations=features[1], next_weights=even_weights(followed)
        )

    def fetch(self) -> tuple[Batch | Window, Tensor]:
        """The next batch, with its frames as in `read`."""
        while len(self.ahead) <= PREFETCH:
            with seeded(int(self.first_seed + self.draws) + len(self.ahead), self.replay.device):
                batch = self.method.sample()
            rows, steps = (
                (batch.rows, 2) if isinstance(batch, Batch) else (batch.rows[:, 0], batch.rows.shape[1])
            )
            self.ahead.append((batch, self.readers.submit(self.read, rows.cpu(), steps)))
        self.draws += 1
        batch, frames = self.ahead.popleft()
        return batch, frames.result()

    def read(self, rows: Tensor, steps: int) -> Tensor:
        """The frames of `steps` stacks from each of the rows [B] on, once each: [B, S - 1 + steps, C, H, W]."""
        episodes = np.searchsorted(self.first_rows, rows.numpy(), side="right")[:, None] - 1
        wanted = rows.numpy()[:, None] - episodes + np.arange(1 - self.pixels.frame_stack, steps)
        known = wanted.clip(self.offsets[episodes], self.offsets[episodes + 1] - 1)
        frames = np.asarray(self.frames[known])
        frames[known != wanted] = 0
        return self.vision.planes(torch.from_numpy(frames))

    def encode(self, frames: Tensor, batch: Batch | Window) -> tuple[Tensor, Tensor]:
        """-> the features of the observations, and without a gradient, those of the next ones."""
        if isinstance(batch, Batch):
            with torch.no_grad():
                following = (
                    self.vision.encode(frames[:, 1:]) if self.method.looks_ahead else batch.next_observations
                )
            return self.vision.encode(frames[:, :-1]), following
        stacks = frames.unfold(1, self.pixels.frame_stack, 1).movedim(-1, 2)  # [B, T, S, C, H, W]
        features = self.vision.encode(stacks.flatten(0, 1)).unflatten(0, stacks.shape[:2])
        return features, features.detach().roll(-1, 1)

    def observe(self, rows: Tensor) -> Tensor:
        training = self.vision.training
        features = self.vision.eval()(self.read(rows.cpu(), 1).to(rows.device))  # as when acting
        self.vision.train(training)
        return features

    def phases(self) -> list[Phase]:
        first, *later = self.method.phases()

        def detached(phase: Phase) -> Phase:
            def loss(batch: Any, *handed: Any) -> Any:
                return phase.loss(batch._replace(observations=batch.observations.detach()), *handed)

            return replace(phase, loss=loss)

        return [replace(first, trains=[*first.trains, self.vision]), *map(detached, later)]

    def syncs(self) -> list[Sync]:
        return self.method.syncs()
