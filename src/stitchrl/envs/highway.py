"""highway-env (Leurent 2018), with telemetry, its traffic's driver for the ego car, and frames without a window."""

import os
from typing import Any, SupportsFloat

import gymnasium

from stitchrl.envs.telemetry import Telemetry
from stitchrl.errors import StitchError, choices

OWN = "highway_env."
BRAKING, SPEEDING_UP = -1.0, 0.5  # m/s² that IDM must ask for, before the target speed is changed


def check_config(spec: gymnasium.envs.registration.EnvSpec, config: Any) -> None:
    """highway-env ignores a misspelt setting."""
    simulator: Any = gymnasium.envs.registration.load_env_creator(str(spec.entry_point))
    known = simulator.default_config()
    if not isinstance(config, dict | None):
        raise StitchError(f"highway-env's config is a dict of settings, not {config!r}.")
    for key in config or {}:
        if key not in known:
            raise StitchError(f"{spec.id} has no setting {key!r}. {choices(key, known)}")


def refuse_imports(config: Any) -> None:
    """highway-env imports whatever module `other_vehicles_type` names, and a file may have named it."""
    if isinstance(config, dict) and not str(config.get("other_vehicles_type", OWN)).startswith(OWN):
        raise StitchError(
            "other_vehicles_type must be one of highway-env's own. For yours, give a function that makes the "
            "environment."
        )


class Highway(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self.simulator: Any = env.unwrapped
        config = env.get_wrapper_attr("config")
        self.metadata = env.metadata | {"render_fps": config["policy_frequency"]}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, self._report(info, terminated=False)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, self._report(info, terminated)

    def render(self) -> Any:
        if os.environ.get("SDL_VIDEODRIVER") == "dummy":  # under which highway-env draws nothing
            os.environ["SDL_VIDEODRIVER"] = "offscreen"
        return self.env.render()

    def driver_action(self) -> int:
        """What the other cars' driver would do now: MOBIL chooses the lane, and IDM the speed."""
        from highway_env.vehicle.behavior import IDMVehicle

        car, actions = self.simulator.vehicle, getattr(self.simulator.action_type, "actions_indexes", None)
        if actions is None:
            raise StitchError("highway-env's built-in driver needs the action type DiscreteMetaAction.")
        driver, cars = IDMVehicle.create_from(car), car.road.vehicles
        driver.target_speed, driver.timer = max(car.target_speeds), 2 * driver.LANE_CHANGE_DELAY
        place = cars.index(car)
        cars[place] = driver  # or it would take the ego car for a neighbour
        try:
            driver.act()
        finally:
            cars[place] = car
        turn, acceleration = (
            driver.target_lane_index[2] - car.target_lane_index[2],
            driver.action["acceleration"],
        )
        wishes = {
            "LANE_LEFT": turn < 0,
            "LANE_RIGHT": turn > 0,
            "SLOWER": acceleration < BRAKING,
            "FASTER": acceleration > SPEEDING_UP,
            "IDLE": True,
        }
        return next(actions[name] for name, wished in wishes.items() if wished and name in actions)

    def _report(self, info: dict[str, Any], terminated: bool) -> dict[str, Any]:
        simulator, car = self.simulator, self.simulator.vehicle
        elapsed = min(1.0, simulator.time / simulator.config.get("duration", float("inf")))
        # Most of the roads have no destination: the task is to last until the end.
        reached = (
            simulator.has_arrived(car) if hasattr(simulator, "has_arrived") else terminated or elapsed == 1
        )
        arrived = bool(info.get("is_success", reached) and car.on_road and not car.crashed)
        telemetry = Telemetry(
            time=float(simulator.time),
            velocity=(float(car.velocity[0]), float(car.velocity[1])),
            progress=1.0 if arrived else elapsed,
            collision=bool(car.crashed),
            off_road=not car.on_road,
            arrived=arrived,
        )
        return info | {"driving": telemetry}
