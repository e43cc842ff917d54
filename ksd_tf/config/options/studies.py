"""Options of `tune` and `compare`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from ksd_tf.config.features import DEFAULT_TRIAL_SAMPLE_COUNT, REDUCED_TRIAL_SAMPLE_COUNT
from ksd_tf.config.options import MAX_COUNT
from ksd_tf.config.options.evaluate import ScoringOptions
from ksd_tf.config.training import LossName
from ksd_tf.errors import SettingsError

MAX_SEED_COUNT = 1000
Seed = Annotated[int, Field(ge=0, lt=2**32)]


def _split_items(value: object) -> list[str]:
    """Return the items of 3, 'a,b' or ['a', 'b'] as strings."""
    parts = value if isinstance(value, list | tuple | range) else [value]
    return " ".join(map(str, parts)).replace(",", " ").split()


class TrialOptions(ScoringOptions):
    """The options that `tune` and `compare` share."""

    count: int | None = Field(None, ge=6, le=MAX_COUNT)
    """Samples that each run is scored on. Default: 2,000; 500 if dinov2 is the default."""
    seeds: Annotated[list[Seed], BeforeValidator(_split_items), Field(min_length=1)] = [3]
    """How many seeds each candidate runs on, or a list of seeds."""

    def get_seeds(self, first_seed: int) -> list[int]:
        """Return the listed seeds, or as many as `seeds` counts, starting at `first_seed`."""
        if len(self.seeds) > 1:
            return list(dict.fromkeys(self.seeds))
        if not 1 <= (seed_count := self.seeds[0]) <= MAX_SEED_COUNT:
            raise SettingsError(
                f"seeds must be a count from 1 to {MAX_SEED_COUNT:,}, or a list; got {seed_count}."
            )
        return [(first_seed + i) % 2**32 for i in range(seed_count)]

    def _get_default_count(self, image_count: int, is_reduced: bool) -> int:
        return REDUCED_TRIAL_SAMPLE_COUNT if is_reduced else DEFAULT_TRIAL_SAMPLE_COUNT


class TuneOptions(TrialOptions):
    """The options of `tune`, beside the settings of `train`."""

    trials: int = Field(8, ge=2, le=10_000)
    """Trials in the search, the defaults included."""
    method: Literal["bayesian", "hyperband", "random"] = "bayesian"
    """How trials are proposed."""
    finalists: int = Field(2, ge=1, le=100)
    """Best trials that run again on new seeds, beside the defaults."""


class CompareOptions(TrialOptions):
    """The options of `compare`, beside the settings of `train`."""

    losses: Annotated[list[LossName], BeforeValidator(_split_items), Field(min_length=1)] = [
        "ksd_uniform",
        "mmd_repulsive",
        "hinge",
    ]
    """The losses to compare."""
