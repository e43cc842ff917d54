"""The search space. The oracle picks a position from 0 to 1 in each dimension."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ksd_tf.config.defaults import Values
from ksd_tf.config.extensions import ARCHITECTURES, LOSSES
from ksd_tf.config.names import require_known
from ksd_tf.config.preprocessing import PreprocessingConfig
from ksd_tf.config.settings import Settings
from ksd_tf.config.training import TrainingConfig
from ksd_tf.errors import SettingsError

type Dimension = Range | list[Any]
# These define the task, the data or the features, so trials must agree on them to be comparable.
UNSEARCHABLE = {"dataset", "loss", "preset", "seed", "hold_out", "conditional", "fine_tune"}
UNSEARCHABLE |= {"feature_discriminator", *PreprocessingConfig.model_fields}
MIN_BOUND_RATIO = 1.05  # of b_u to b_l


@dataclass(frozen=True)
class Range:
    """An interval of numbers, logarithmic if `log`. The field names are stored."""

    low: float
    high: float
    log: bool

    def get_value(self, position: float) -> float:
        """Return the value at `position` in [0, 1], as an integer or to 3 significant digits."""
        if self.log:
            value = self.low * (self.high / self.low) ** position
        else:
            value = self.low + position * (self.high - self.low)
        value = round(value) if isinstance(self.low, int) else float(f"{value:.3g}")
        return min(max(value, self.low), self.high)


@dataclass(frozen=True)
class Space:
    """The searched settings' `dimensions`, and the `defaults` of all other settings."""

    dimensions: dict[str, Dimension]
    defaults: Settings

    def get_settings(self, positions: Mapping[str, float]) -> Values:
        """Return the settings at `positions`, each in [0, 1]. They have b_l < b_u."""
        settings: Values = {}
        for name, dimension in sorted(self.dimensions.items()):  # b_l comes before b_u
            if name == "b_l":
                dimension = _restrict(dimension, high=self.get_limits("b_u")[1] / MIN_BOUND_RATIO)
            elif name == "b_u":
                b_l = settings.get("b_l", self.defaults.b_l)
                dimension = _restrict(dimension, low=b_l * MIN_BOUND_RATIO)
            if isinstance(dimension, Range):
                settings[name] = dimension.get_value(positions[name])
            else:
                index = int(positions[name] * len(dimension))
                settings[name] = dimension[min(index, len(dimension) - 1)]
        return settings

    def get_limits(self, name: str) -> tuple[float, float]:
        """Return the least and the greatest value that the numeric setting `name` can take."""
        values = self.dimensions.get(name, [getattr(self.defaults, name)])
        return (
            (values.low, values.high) if isinstance(values, Range) else (min(values), max(values))
        )

    def get_identity(self) -> Values:
        """Return this space's entries in a study's identity. Their keys are stored."""
        return {
            f"the range of {name}": asdict(values) if isinstance(values, Range) else values
            for name, values in self.dimensions.items()
        }


def build_space(requested: Any, overrides: Values, defaults: Settings) -> Space:
    """Return the space of the loss, the architecture and the user.

    Args:
        requested: The user's `space`, which replaces or adds dimensions.
        overrides: The settings that the user fixed, which are not searched.
        defaults: The settings of a run that varies nothing.
    """
    if not isinstance(requested, dict):
        raise SettingsError("space must map each setting to {min: …, max: …} or a list of values.")
    requested = {str(name).lower().replace("-", "_"): value for name, value in requested.items()}
    if conflicts := sorted(requested.keys() & overrides.keys()):
        raise SettingsError(f"{conflicts[0]} both has a value and is in space. Remove one.")
    loss = LOSSES[defaults.loss]
    descriptions = loss.search_space | ARCHITECTURES[defaults.architecture].search_space | requested
    dimensions = {
        name: _parse_dimension(name, description)
        for name, description in descriptions.items()
        if name not in loss.ignored_settings and name not in overrides
    }
    if not dimensions:
        raise SettingsError(
            f"Nothing is left to search for {defaults.loss}. Add settings such as generator_rate "
            "under `space:` in a --config file."
        )
    space = Space(dimensions, defaults)
    searches_bounds = dimensions.keys() & {"b_l", "b_u"}
    if (
        searches_bounds
        and space.get_limits("b_l")[0] * MIN_BOUND_RATIO > space.get_limits("b_u")[1]
    ):
        raise SettingsError("No b_l in the search space is less than a b_u. Widen their ranges.")
    return space


def _parse_dimension(name: str, description: Any) -> Dimension:
    require_known(
        "searchable setting", name, sorted(TrainingConfig.model_fields.keys() - UNSEARCHABLE)
    )

    def validate_value(value: Any) -> Any:
        return Settings.from_dict({name: value}).model_dump(include={name})[name]

    match description:
        case [_, *_]:
            return [validate_value(value) for value in description]
        case {"min": low, "max": high, **others} if others.keys() <= {"log"}:
            low, high = validate_value(low), validate_value(high)
            if {type(low), type(high)} <= {int, float} and low < high:
                log = others.get("log", low > 0)
                if log is False or (log is True and low > 0):
                    return Range(low, high, log)
    raise SettingsError(
        f"space: {name} must be a list of values, or numbers as {{min: …, max: …}} with min less "
        "than max. An optional `log: true` needs a positive min."
    )


def _restrict(dimension: Dimension, low: float = 0.0, high: float = math.inf) -> Dimension:
    if isinstance(dimension, list):
        return [value for value in dimension if low <= value <= high] or [max(dimension)]
    high = min(dimension.high, high)
    return Range(min(max(dimension.low, low), high), high, dimension.log)
