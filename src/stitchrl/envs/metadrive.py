"""MetaDrive (Li et al. 2022) as an ordinary Gymnasium environment, with no window and no 3D assets."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from typing import Any
from unittest.mock import patch

import gymnasium
import numpy as np
from numpy.typing import NDArray

from stitchrl.envs.telemetry import Telemetry
from stitchrl.errors import StitchError, check_at_least, require

DEFAULTS = {
    "discrete_action": True,
    "start_seed": 0,
    "num_scenarios": 1000,
    "store_map": False,  # kept maps take memory without bound
    "force_destroy": True,  # a reused car carries state over from the episode before
    "log_level": logging.CRITICAL,
}
HELD_OUT_SCENARIOS = 97_001  # far from dividing a million, so that evaluation seeds get different scenarios
NEED_ASSETS = ("use_render", "image_observation")
COLLISIONS = ("crash_vehicle", "crash_object", "crash_building", "crash_human")


class MetaDrive(gymnasium.Env[NDArray[np.float32], Any]):
    """A seed picks one of the `num_scenarios` from `start_seed`, or with `held_out`, one of those after them."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, render_mode: str | None = None, held_out: bool = False, **settings: Any) -> None:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        simulator = require("metadrive.envs.metadrive_env", "metadrive").MetaDriveEnv
        if wanted := [key for key in NEED_ASSETS if settings.get(key)]:
            raise StitchError(f"{wanted[0]} needs MetaDrive's 3D view, and MetaDrive-v0 runs without it.")
        config = DEFAULTS | settings
        check_at_least(0, start_seed=config["start_seed"])
        check_at_least(1, num_scenarios=config["num_scenarios"])
        if held_out:
            config["start_seed"] += config["num_scenarios"]
            config["num_scenarios"] = HELD_OUT_SCENARIOS
        try:
            self.simulator = simulator(config)
        except (KeyError, AssertionError, TypeError, ValueError) as error:
            reason = str(error).partition("Existing keys")[0]
            raise StitchError(f"MetaDrive refuses its settings {settings}: {reason}") from error
        self.render_mode = render_mode
        self.observation_space = self.simulator.observation_space
        self.action_space = self.simulator.action_space
        self.driver: Any = None
        self.started = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[NDArray[np.float32], dict[str, Any]]:
        super().reset(seed=seed)
        if not self.started:
            self._start()
        config = self.simulator.config
        number = int(self.np_random.integers(2**31)) if seed is None else seed
        with mended_ramps():
            observation, info = self.simulator.reset(config["start_seed"] + number % config["num_scenarios"])
        self.driver = None
        return observation, self._report(info)

    def step(self, action: Any) -> tuple[NDArray[np.float32], float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.simulator.step(action)
        return observation, float(reward), bool(terminated), bool(truncated), self._report(info)

    def render(self) -> Any:
        return self.simulator.render(
            mode="topdown",
            window=False,
            screen_size=(400, 400),
            film_size=(4000, 4000),
            scaling=5,
            num_stack=5,
        )

    def close(self) -> None:
        if self.started:
            self.simulator.close()
        self.started = False

    def driver_action(self) -> Any:
        """What the built-in driver would do now."""
        from stitchrl.envs.metadrive_driver import Driver

        self.driver = self.driver or Driver(self.simulator.agent, self.simulator.current_seed)
        controls, config = np.clip(self.driver.act(), -1, 1), self.simulator.config
        if not config["discrete_action"]:
            return controls.astype(np.float32)
        levels = np.array([config["discrete_steering_dim"], config["discrete_throttle_dim"]])
        steering, throttle = np.rint((controls + 1) / 2 * (levels - 1))
        return int(throttle * levels[0] + steering)

    def _start(self) -> None:
        from metadrive.engine.base_engine import BaseEngine
        from metadrive.engine.engine_utils import engine_initialized

        if engine_initialized():
            raise StitchError("MetaDrive allows one environment in each process. Close the other one first.")
        # Physics, lidar and the top-down view need no assets.
        with patch.object(BaseEngine, "try_pull_asset"):
            self.simulator.lazy_init()
        self.started = True

    def _report(self, info: dict[str, Any]) -> dict[str, Any]:
        car, config = self.simulator.agent, self.simulator.config
        arrived = bool(info["arrive_dest"])
        telemetry = Telemetry(
            time=self.simulator.episode_step * config["physics_world_step_size"] * config["decision_repeat"],
            velocity=(float(car.velocity[0]), float(car.velocity[1])),
            progress=1.0 if arrived else float(np.clip(info["route_completion"], 0, 1)),
            collision=any(info[key] for key in COLLISIONS),
            off_road=bool(info["out_of_road"]) and not arrived,  # the road ends at the destination
            arrived=arrived,
        )
        return info | {"driving": telemetry}


@contextmanager
def mended_ramps() -> Iterator[None]:
    """MetaDrive 0.4.3 points every ramp's taper east, which can lay solid lines across the whole road."""
    from metadrive.component.pgblock.ramp import InRampOnStraight, OutRampOnStraight

    def along_the_road(ramp: Any, build: Callable[..., Any], lane: Any, length: float) -> Any:
        taper = build(ramp, lane, length)
        taper.end = taper.start + length * lane.direction
        taper.update_properties()
        return taper

    with ExitStack() as stack:
        for kind in (InRampOnStraight, OutRampOnStraight):
            mended = partialmethod(along_the_road, kind._get_merge_part)
            stack.enter_context(patch.object(kind, "_get_merge_part", mended))
        yield
