"""Conversion of image arrays of any layout and sample type to a dataset, in bounded memory."""

from collections.abc import Iterator, Sequence
from itertools import chain
from math import prod
from typing import Any, Protocol

import numpy as np

from ksd_tf.config.preprocessing import LoadConfig
from ksd_tf.data import limits, preprocessing
from ksd_tf.data.arrays import create_dataset, write_temporary_memmap
from ksd_tf.data.image_dataset import ImageDataset, get_chunk_size
from ksd_tf.data.intensity import IntensityRange, apply_window, measure_intensity, resolve_window
from ksd_tf.data.preprocessing import ImageProbe, Resizer
from ksd_tf.errors import DataError
from ksd_tf.image_grid import convert_channels
from ksd_tf.progress import iterate_slices

CHANNEL_COUNTS = (1, 3, 4)
MAX_STORAGE_CHUNK_BYTES = 2**28


class Array(Protocol):
    """A NumPy array, or an array in a file that is read by slicing."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    def __getitem__(self, index: Any, /) -> Any: ...


class ImageArray:
    """An image array that is read as (n, H, W, C) chunks.

    Args:
        array: Images of any numeric type.
        layout: Its axes, such as "NCHW", or None to detect them.
        name: A description for error messages.

    Raises:
        DataError: If the layout is ambiguous, or is not one of images.
    """

    def __init__(self, array: Array, layout: str | None, name: str) -> None:
        self.array, self.name = array, name
        shape = array.shape
        if array.dtype.kind not in "buif" or len(shape) not in (3, 4) or not prod(shape):
            raise DataError(
                f"{name} is {array.dtype} of shape {shape}; expected numbers of shape "
                "(count, height, width), with an optional axis of 1, 3 or 4 channels."
            )
        self.layout = layout or _detect_layout(shape, name)
        sizes = dict(zip(self.layout, shape, strict=False))
        self.channels = sizes.get("C", 1)
        if len(shape) != len(self.layout) or self.channels not in CHANNEL_COUNTS:
            raise DataError(
                f"{name} has shape {shape}, which is not {self.layout} with 1, 3 or 4 channels."
            )
        self.count, self.height, self.width = sizes["N"], sizes["H"], sizes["W"]
        if self.height * self.width > limits.MAX_PIXELS:
            raise DataError(f"{name} has shape {shape}: {limits.describe_pixel_limit()} an image.")

    def read(self, part: slice) -> np.ndarray:
        chunk = np.asarray(self.array[(slice(None),) * self.layout.index("N") + (part,)])
        chunk = chunk.transpose([self.layout.index(axis) for axis in "NHWC" if axis in self.layout])
        return chunk if "C" in self.layout else chunk[..., None]

    def iterate_chunks(self, task: str) -> Iterator[np.ndarray]:
        image_bytes = self.height * self.width * self.channels * self.array.dtype.itemsize
        size = get_chunk_size((image_bytes,))
        # HDF5 decompresses a whole storage chunk for any read of a part of it.
        if storage_shape := getattr(self.array, "chunks", None):
            step = storage_shape[self.layout.index("N")]
            if step * image_bytes <= MAX_STORAGE_CHUNK_BYTES:
                size = max(size // step, 1) * step
        return map(self.read, iterate_slices(self.count, size, task))

    def probe_images(self) -> list[ImageProbe]:
        if max(self.width, self.height) > preprocessing.MAX_PIXEL_ART_SIZE:
            return [ImageProbe(self.width, self.height)]
        return list(map(preprocessing.probe_image, self.read(slice(preprocessing.PROBE_COUNT))))


def load_image_arrays(
    arrays: Sequence[ImageArray], config: LoadConfig, **fields: Any
) -> ImageDataset:
    """Concatenate `arrays` into a dataset, with `fields` as further fields of `ImageDataset`."""
    if preprocessing.needs_probes(config):
        probes = [probe for array in arrays for probe in array.probe_images()]
        config = preprocessing.resolve_geometry(config, probes)
    resizer = Resizer.from_config(config)
    ranges = [_measure_array(array) for array in arrays]
    config = resolve_window(config, list(chain(*ranges)), arrays[0].name, is_array=True)
    channels = max(array.channels for array in arrays)

    def convert_array(array: ImageArray, needs_window: bool) -> Iterator[np.ndarray]:
        for chunk in array.iterate_chunks("Converting"):
            if needs_window and config.intensity_range:
                chunk = apply_window(chunk, config.intensity_range)
            if resizer.is_identity(array.width, array.height):
                yield convert_channels(preprocessing.clear_transparent_pixels(chunk), channels)
            else:
                yield from (convert_channels(resizer.resize(image), channels) for image in chunk)

    first = arrays[0]
    # An array in memory or in a temporary file needs no copy. A user's file could be overwritten.
    store: Any = getattr(first.array, "temporary_copy", first.array)
    is_ready = (
        len(arrays) == 1
        and (store is not first.array or type(store) is np.ndarray)
        and (first.layout, bool(ranges[0])) == ("NHWC", False)
        and channels < 4
        and resizer.is_identity(first.width, first.height)
    )
    if not is_ready:
        chunks = (
            chunk
            for array, array_ranges in zip(arrays, ranges, strict=True)
            for chunk in convert_array(array, bool(array_ranges))
        )
        count = sum(array.count for array in arrays)
        store = write_temporary_memmap(chunks, (count, resizer.height, resizer.width, channels))
    sizes = np.array([(array.width, array.height) for array in arrays])
    fields |= preprocessing.describe_geometry(resizer, sizes)
    return create_dataset(store, None, config, **fields)


def _measure_array(array: ImageArray) -> list[IntensityRange]:
    """Return the range of each chunk, or nothing if the samples are already 8-bit levels."""
    if array.array.dtype == np.uint8:
        peak = 0
        for chunk in array.iterate_chunks("Measuring"):
            if (peak := max(peak, chunk.max())) > 1:
                return []
        return [IntensityRange(0, 1, 0, 1, is_float=False)] if peak else []  # a binary mask
    ranges = []
    for chunk in array.iterate_chunks("Measuring"):
        is_float = chunk.dtype.kind == "f"
        if not is_float:
            ranges.append(measure_intensity(chunk))
            continue
        low, high = float(chunk.min()), float(chunk.max())
        if not np.isfinite([low, high]).all():
            raise DataError(f"{array.name} contains NaN or infinite values.")
        ranges.append(IntensityRange(low, high, low, high, is_float))
    return ranges


def _detect_layout(shape: tuple[int, ...], name: str) -> str:
    if len(shape) == 3:
        if shape[2] in CHANNEL_COUNTS:
            raise DataError(
                f"{name} has shape {shape}, which looks like one image. Add a first axis, or, if "
                "these are grayscale images, use --array-layout NHW or --array-layout HWN."
            )
        # A stack of square images is far more common than a few images 4 times as wide as high.
        layouts = ["NHW", "HWN"] if shape[0] == shape[1] and shape[2] > 4 * shape[1] else ["NHW"]
    else:
        layouts = [axes for axes in ("NHWC", "NCHW") if shape[axes.index("C")] in CHANNEL_COUNTS]
        if shape[2] in CHANNEL_COUNTS and (not layouts or shape[0] == shape[1] > 4):
            layouts.append("HWCN")
    if not layouts:
        raise DataError(f"{name} has shape {shape}, in which no axis has 1, 3 or 4 channels.")
    if len(layouts) > 1:
        choices = " or ".join(f"--array-layout {layout}" for layout in layouts)
        raise DataError(f"The layout of {name}, with shape {shape}, is ambiguous. Use {choices}.")
    return layouts[0]
