"""The estimator's settings."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from stitchrl.models.learning import ModelSettings
from stitchrl.settings import Fraction, parse


class EstimateSettings(ModelSettings):
    discount: Fraction = 1.0
    stretch: PositiveInt | None = None  # the steps that count as one episode of an unbroken record
    target_rate: Annotated[float, Field(gt=0, le=1)] = 0.15  # of the networks that give FQE its features
    extra_rounds: Annotated[int, Field(ge=0, le=100)] = 2  # of FQE, each with ten times the penalty


def check_settings(settings: Mapping[str, Any], owner: str = "estimate") -> EstimateSettings:
    return parse(EstimateSettings, settings, owner)
