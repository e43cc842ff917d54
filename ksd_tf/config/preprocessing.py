"""Settings that determine which images of a dataset are read, and how they are decoded."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field

from ksd_tf.config.base import BaseConfig, Text
from ksd_tf.config.defaults import Values
from ksd_tf.config.image_spec import MAX_SIZE, SIZE_MULTIPLE, ImageSpec
from ksd_tf.errors import SettingsError

# Increment when unchanged files would give other pixels, labels or another validation split, and
# keep the previous behavior for the runs that store the previous number.
DATA_VERSION = 2


def _parse_resolution(value: Any) -> int | str:
    text = str(value).lower().replace(" ", "").replace("\N{MULTIPLICATION SIGN}", "x")
    if re.fullmatch(r"[0-9]{1,4}(x[0-9]{1,4})?", text):
        spec = ImageSpec.from_resolution(text)
        if all(0 < size <= MAX_SIZE and size % SIZE_MULTIPLE == 0 for size in spec[:2]):
            return spec.resolution
    raise SettingsError(
        f"resolution must be N or WIDTHxHEIGHT, in multiples of {SIZE_MULTIPLE} up to {MAX_SIZE}; "
        f"got {text[:40]!r}."
    )


def _format_intensity_window(value: Any) -> str:
    parts = re.split(r"[,:\s]+", value.strip()) if isinstance(value, str) else value
    try:
        low, high = map(float, parts)
    except TypeError, ValueError:
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise SettingsError(
            "intensity_window must be two numbers LOW,HIGH with LOW < HIGH, such as 0,4095."
        )
    return ",".join(repr(bound).removesuffix(".0") for bound in (low, high))


Resolution = Annotated[int | str, BeforeValidator(_parse_resolution)]
Channels = Annotated[
    Literal["auto", 1, 3, 4],
    BeforeValidator(lambda value: int(value) if value in ("1", "3", "4") else value),
]
IntensityWindow = Annotated[str, BeforeValidator(_format_intensity_window)]
ArrayLayout = Literal["NHWC", "NCHW", "NHW", "HWCN", "HWN"]


class SelectionConfig(BaseConfig):
    """Where a dataset's images and labels are. These settings apply to one dataset only."""

    split: Text | None = None
    """The dataset's splits to read, separated by commas, or 'all'. Default: its training split."""
    label_source: Text | None = None
    """A label file's name, 'directories', 'directories:LEVEL' or 'none'. Default: detected."""
    label_column: Text | None = None
    """The column, attribute or array that holds the labels. Default: detected."""
    image_key: Text | None = None
    """The array or Parquet column that holds the images. Default: detected."""
    array_layout: ArrayLayout | None = None
    """The axes of an image array (count, height, width, channels). Default: detected."""


class PreprocessingConfig(SelectionConfig):
    """How a dataset becomes uint8 images of one shape."""

    resolution: Resolution | None = None
    """N or WIDTHxHEIGHT, in multiples of 16 up to 1024. Default: from the data, at most 64."""
    resize_mode: Literal["crop", "pad"] = "crop"
    """How an image of another aspect ratio is fitted: by a center crop, or by padding."""
    crop: float = Field(1.0, ge=0.05, le=1)
    """Fraction of the width and height that is kept, around the center."""
    channels: Channels = "auto"
    """1 (grayscale), 3 (RGB) or 4 (RGBA); auto uses what the images need."""
    intensity_window: IntensityWindow | None = None
    """LOW,HIGH: the values that become black and white, if not 8-bit. Default: from the data."""
    pixel_art: bool | None = None
    """Pad and repeat pixels instead of interpolating. Default: for small images of few colors."""

    def preprocessing(self, resolution: int | str | None = None) -> LoadConfig:
        """Return only the settings that `DatasetSource.load` uses, at `resolution` if given."""
        values = self.model_dump(include=set(LoadConfig.model_fields))
        return LoadConfig.from_dict(values | {"resolution": resolution or self.resolution})


class LoadConfig(PreprocessingConfig):
    """Everything that determines a loaded dataset.

    `ImageDataset.preprocessing` is one with the automatic choices filled in. A run stores it, and
    loading the same files with it gives the same images, labels and validation split.
    """

    data_version: int = Field(DATA_VERSION, ge=1, le=DATA_VERSION)
    """Version of the decoding, labeling and validation split algorithms."""
    intensity_type: Literal["integer", "float"] | None = None
    """The sample type that `intensity_window` is for. None means any."""
    pixel_scale: int | None = Field(None, ge=1)
    """How many times each pixel of pixel art is repeated along each axis."""

    @classmethod
    def from_stored(cls, settings: PreprocessingConfig, stored: Values | None) -> Self:
        """Return the config of a stored run.

        Args:
            settings: The run's settings.
            stored: The dump of its `ImageDataset.preprocessing`, or None for a format 1 run.
        """
        version_1 = {"resolution": settings.resolution, "crop": settings.crop, "data_version": 1}
        return cls.from_dict(stored or version_1)

    @property
    def intensity_range(self) -> tuple[float, float] | None:
        """`intensity_window` as (low, high)."""
        if self.intensity_window is None:
            return None
        low, high = map(float, self.intensity_window.split(","))
        return low, high

    def for_other_dataset(self, selection: SelectionConfig | None = None) -> Self:
        """Return the config that makes another dataset comparable with this config's.

        Args:
            selection: Where that dataset's images and labels are. Default: detected.
        """
        values = (selection or SelectionConfig()).model_dump(
            include=set(SelectionConfig.model_fields)
        )
        # These ranges are storage conventions, so the other dataset may follow a different one.
        if self.intensity_window in ("0,1", "-1,1", "0,255"):
            values |= {"intensity_window": None, "intensity_type": None}
        if self.data_version == 1:
            values |= {"intensity_window": "0,65535", "intensity_type": "integer"}
        return self.update(
            **values, data_version=DATA_VERSION, pixel_art=bool(self.pixel_art), pixel_scale=None
        )
