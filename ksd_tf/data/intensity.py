"""The intensity window, which maps a dataset's samples to 8 bits if they are deeper."""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from ksd_tf.config.preprocessing import LoadConfig
from ksd_tf.errors import DataError

OVERSHOOT = 0.05  # fraction of a conventional float range by which interpolation may exceed it
OUTLIER_FRACTION = 0.01  # of the files or chunks, at each end


class IntensityRange(NamedTuple):
    """The extreme finite samples of some images. The inner pair ignores isolated pixels."""

    low: float
    high: float
    inner_low: float
    inner_high: float
    is_float: bool


def measure_intensity(images: np.ndarray) -> IntensityRange:
    """Measure (..., H, W, C) samples. The bounds are NaN if no sample is finite."""
    is_float = images.dtype.kind == "f"
    if is_float and not (is_finite := np.isfinite(images)).all():
        images = np.where(is_finite, images, np.nan)
    bounds = [np.fmin.reduce(images, None), np.fmax.reduce(images, None)]
    if min(images.shape[-3:-1]) < 2:
        bounds *= 2
    else:
        # A value that fills no 2 x 2 block is a dead or a hot pixel.
        for combine, select in ((np.maximum, np.fmin), (np.minimum, np.fmax)):
            rows = combine(images[..., 1:, :, :], images[..., :-1, :, :])
            bounds.append(select.reduce(combine(rows[..., 1:, :], rows[..., :-1, :]), None))
    low, high, inner_low, inner_high = map(float, bounds)
    return IntensityRange(low, high, inner_low, inner_high, is_float)


def merge_ranges(ranges: Iterable[IntensityRange]) -> IntensityRange:
    """Return the range that covers all `ranges`."""
    table = np.array(list(ranges), np.float64)
    lows, highs = np.fmin.reduce(table).tolist(), np.fmax.reduce(table).tolist()
    return IntensityRange(lows[0], highs[1], lows[2], highs[3], bool(highs[4]))


def resolve_window(
    config: LoadConfig, ranges: list[IntensityRange], name: object, *, is_array: bool = False
) -> LoadConfig:
    """Return `config` with the window for a dataset.

    Args:
        config: Its window is kept if it is for the dataset's sample type.
        ranges: One for each file or chunk that is not 8-bit.
        name: The dataset's name, for error messages.
        is_array: Floats in arrays follow a convention, and are never stretched to their range.

    Raises:
        DataError: If the range is ambiguous.
    """
    if not ranges:
        return config
    total = merge_ranges(ranges)
    sample_type: Literal["float", "integer"] = "float" if total.is_float else "integer"
    if config.intensity_window and config.intensity_type in (None, sample_type):
        return config.update(intensity_type=sample_type)
    if math.isnan(total.low):
        raise DataError(f"{name} has no finite sample.")
    floats = [item for item in ranges if item.is_float]
    if 0 < len(floats) < len(ranges) and merge_ranges(floats).high <= 1 + OVERSHOOT < total.high:
        raise DataError(
            f"{name} mixes float images up to 1 with integer images up to {total.high:g}, so no "
            "intensity window fits both. Convert them to one type, or set --intensity-window."
        )
    low, high = _find_data_window(total, ranges)
    is_convention = is_array and total.is_float
    bounds = (total.low, total.high) if is_convention else (low, high)
    window = _find_conventional_window(*bounds, total.is_float, is_array)
    if window is None and is_convention:
        raise DataError(
            f"The range of {name} is ambiguous: its floats run from {total.low:g} to "
            f"{total.high:g}; expected [0, 1], [-1, 1] or [0, 255]. Give the values for black and "
            f"white, such as --intensity-window={total.low:g},{total.high:g}."
        )
    return config.update(intensity_window=window or (low, high), intensity_type=sample_type)


def apply_window(samples: np.ndarray, window: tuple[float, float]) -> np.ndarray:
    """Map `window` linearly to uint8, clipping outside it. NaN becomes 0."""
    low, high = window
    with np.errstate(over="ignore"):
        levels = np.subtract(samples, low, dtype=np.promote_types(samples.dtype, np.float32))
        levels *= 255 / (high - low)
    np.fmin(np.fmax(levels, 0, out=levels), 255, out=levels)
    return np.rint(levels, out=levels).astype(np.uint8)


def _find_conventional_window(
    data_low: float, data_high: float, is_float: bool, is_array: bool
) -> tuple[float, float] | None:
    # (low, high, the least fraction of that range which the data must span)
    conventions = [(0, 1, 0.5), (-1, 1, 0.55), (0, 255, 0.5), (0, 65535, 0.9)]
    if is_float and is_array:
        conventions = [(0, 1, 0.0), (-1, 1, 0.0), (0, 255, 0.1)]
    for low, high, coverage in conventions:
        margin = OVERSHOOT * (high - low) if is_float else 0
        is_inside = low - margin <= data_low and data_high <= high + margin
        span = data_high - (0 if high == 255 else data_low)
        if is_inside and span >= coverage * (high - low):
            return low, high
    return None


def _find_data_window(total: IntensityRange, ranges: list[IntensityRange]) -> tuple[float, float]:
    """Return the data's range, without outliers that would more than double it."""
    low, high = total.low, total.high
    table = np.array(ranges, np.float64)
    table = table[np.isfinite(table).all(axis=1)]
    if len(table):
        outlier_count = int(OUTLIER_FRACTION * len(table))
        inner_low = float(np.sort(table[:, 2])[outlier_count])
        inner_high = float(np.sort(table[:, 3])[-1 - outlier_count])
        if (span := inner_high - inner_low) > 0:
            low = inner_low if inner_low - low > span else low
            high = inner_high if high - inner_high > span else high
    if low < high:
        return low, high
    return (min(low, 0), max(high, 0)) if low else (0, 1)
