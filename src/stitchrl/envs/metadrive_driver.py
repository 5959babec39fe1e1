"""The built-in driver for MetaDrive. Importing this needs the simulator."""

from typing import Any

import numpy as np
from metadrive.policy.idm_policy import IDMPolicy
from metadrive.utils.math import wrap_to_pi

LOOK_AHEAD = 4.0  # metres
LARGEST_SWERVE = 0.8  # metres sideways over that distance
STEERING_GAIN = 3.0


class Driver(IDMPolicy):  # type: ignore[misc]
    """MetaDrive's IDM sets the speed. Its own steering, rounded to five levels, touches the solid lines, and it
    sees no crossing traffic. So this one keeps to the middle lane, and brakes for anything close ahead.
    """

    NORMAL_SPEED = 28  # km/h

    def __init__(self, car: Any, seed: int) -> None:
        super().__init__(car, seed)
        self.enable_lane_change = False

    def steering_control(self, target_lane: Any) -> float:
        car = self.control_object
        lanes = car.navigation.current_ref_lanes
        lane = self.routing_target_lane = lanes[(len(lanes) - 1) // 2]
        along, aside = lane.local_coordinates(car.position)
        aim = lane.position(along + LOOK_AHEAD, aside - np.clip(aside, -LARGEST_SWERVE, LARGEST_SWERVE))
        east, north = aim - car.position
        return float(STEERING_GAIN * wrap_to_pi(np.arctan2(north, east) - car.heading_theta))

    def acceleration(self, front_obj: Any, dist_to_front: float) -> float:
        car = self.control_object
        for other in car.lidar.get_surrounding_objects(car):
            ahead, aside = car.convert_to_local_coordinates(other.position, car.position)
            if car.speed > 1 and 3 < ahead < 13 and abs(aside) < 1.7 + ahead / 4:  # a cone, in metres
                return -1.0
        return float(super().acceleration(front_obj, dist_to_front))
