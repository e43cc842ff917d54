"""Options of `sample`."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from ksd_tf.config.base import BaseConfig, Text
from ksd_tf.config.options import MAX_COUNT
from ksd_tf.errors import SettingsError

MAX_DIRECTION_COUNT, MAX_DIRECTION_OFFSET = 32, 100
EXCLUSIVE_OPTIONS = (("seeds", "seed"), ("latents", "seed"), ("latents", "seeds"))


def _join_items(value: object) -> object:
    """Convert a Python caller's list or dict to the text that the command line takes."""
    if isinstance(value, Mapping):
        return ",".join(f"{key}={item}" for key, item in value.items()) or None
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return ",".join(map(str, value))
    return value


Seed = Annotated[int, Field(ge=-(2**63), lt=2**63)]
CommaSeparated = Annotated[Text | None, BeforeValidator(_join_items)]


class SampleOptions(BaseConfig):
    """Which images to generate, how to edit their latents, and where to write them."""

    count: int | None = Field(None, ge=1, le=MAX_COUNT)
    """Number of images, or of a video's keyframes. Default: 64 images, or 8 keyframes."""
    seed: Seed = 0
    """Image i has the seed SEED + i, as in the exports."""
    seeds: CommaSeparated = None
    """A list of seeds and inclusive ranges, such as 3,17,40-49, in place of --seed and --count."""
    latents: Text | None = None
    """A file to use in place of seeds: an .npy, or an .npz with `latents` such as `project`'s."""
    out: Text | None = None
    """A directory for PNG files, an .npz, a .png or .jpg grid, or an .mp4, .gif or .webp video.
    Default: samples/<run name>."""
    label: Text | None = None
    """The class of a conditional run, by name or index. Default: each in turn."""
    truncation: float = Field(1.0, ge=0, le=10)
    """Scale each latent's distance from the mean. Below 1, samples are more typical and less
    varied."""
    variation: float | None = Field(None, gt=0, le=1)
    """Generate --count variations of one seed or latent, this far (0 to 1) toward unrelated
    images. The first is the original."""
    directions: CommaSeparated = None
    """Move along principal directions, as INDEX=STANDARD_DEVIATIONS pairs: 0=2,3=-1.5."""
    mix_seed: Seed | None = None
    """Blend each image with this seed's image of the same class."""
    mix_fraction: float | None = Field(None, ge=0, le=1)
    """The weight of --mix-seed. Default: 0.5, or 1 with --mix-stages."""
    mix_stages: CommaSeparated = None
    """Style mixing: blend only these stages of a style-based generator, such as 2-4. Stage 0 is
    the coarsest."""
    seconds: float | None = Field(None, gt=0)
    """Length of a video. Default: 1 second for each keyframe, and 4 for a single one."""
    fps: int | None = Field(None, ge=1, le=120)
    """Frame rate of a video. Default: 30 for MP4, and 20 for GIF and WebP."""
    scale: int | None = Field(None, ge=1, le=64)
    """Repeat each pixel this many times in each axis. Default: 1, but MP4 is enlarged to at
    least 256 px."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        changed = self.model_dump(exclude_defaults=True)
        for first, second in EXCLUSIVE_OPTIONS:
            if first in changed and second in changed:
                raise SettingsError(f"{first} and {second} cannot be combined.")
        if self.count and (self.seeds or self.latents) and not self.variation:
            raise SettingsError("count can be combined with seeds or latents only for variation.")
        for name in ("mix_fraction", "mix_stages"):
            if name in changed and self.mix_seed is None:
                raise SettingsError(f"{name} requires mix_seed.")
        self.parse_directions()
        self.parse_mix_stages()
        return self

    def parse_directions(self) -> dict[int, float]:
        """Return the offset along each principal direction, by index."""
        offsets: dict[int, float] = {}
        for item in self.directions.split(",") if self.directions else ():
            index, _, offset = item.partition("=")
            try:
                key, value = int(index), float(offset)
            except ValueError:
                key, value = -1, math.nan
            if not (0 <= key < MAX_DIRECTION_COUNT and abs(value) <= MAX_DIRECTION_OFFSET):
                raise SettingsError(
                    f"directions must be INDEX=OFFSET pairs such as 0=2,3=-1.5, with INDEX from 0 "
                    f"to {MAX_DIRECTION_COUNT - 1} and OFFSET within ±{MAX_DIRECTION_OFFSET}; "
                    f"got {item!r}."
                )
            offsets[key] = offsets.get(key, 0) + value
        return offsets

    def parse_mix_stages(self) -> list[int] | None:
        """Return the indices of the stages to blend, or None for the whole latent."""
        return parse_integer_list("mix_stages", self.mix_stages) if self.mix_stages else None


def parse_integer_list(name: str, text: str) -> list[int]:
    """Expand `text` such as "3,17,40-49". Errors name the option `name`."""
    values: list[int] = []
    for item in re.split(r"\s*,\s*", text.strip(" ,")):
        match = re.fullmatch(r"(-?\d{1,19})(?: *- *(-?\d{1,19}))?", item)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (1, 0)
        if not -(2**63) <= first <= last < 2**63:
            raise SettingsError(
                f"{name} must be 64-bit integers and ascending ranges, such as 3,17,40-49; "
                f"got {item[:50]!r}."
            )
        if len(values) + last - first >= MAX_COUNT:
            raise SettingsError(f"{name} must list at most {MAX_COUNT:,} values.")
        values += range(first, last + 1)
    return values
