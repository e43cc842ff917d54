"""Decoding of TIFF files: stacks, ImageJ and OME hyperstacks, and samples of any type."""

import math
import os
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import tifffile
from PIL import ExifTags, Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from ksd_tf.data import limits
from ksd_tf.data.source_image import SourceImage
from ksd_tf.errors import DataError

AUXILIARY_SERIES = {"thumbnail", "label", "macro", "overview"}  # of whole-slide files
SAMPLE_PHOTOMETRICS = {PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB}
ALPHA_TYPES = {EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA}
MAX_SAMPLES_PER_PIXEL = 5  # CMYK and alpha
# OME, Micro-Manager and NDTiff metadata can name other files.
SINGLE_FILE: dict[str, Any] = {"_multifile": False, "is_mmstack": False, "is_ndtiff": False}


def decode_tiff(file: IO[bytes]) -> Iterator[SourceImage]:
    """Yield every full-resolution image. Two or three fluorescence channels become RGB."""
    stored_bytes = file.seek(0, os.SEEK_END)
    file.seek(0)
    with tifffile.TiffFile(file, name="image.tif", **SINGLE_FILE) as tiff:
        all_series = [series for series in tiff.series if not _is_auxiliary(series)] or tiff.series
        if not all_series:
            raise DataError("it is corrupt, or has no pages")
        if _is_truncated(tiff, stored_bytes):
            raise DataError("it is truncated")
        expanded_bytes = sum(series.nbytes for series in all_series)
        limits.require_bounded_expansion("it", expanded_bytes, stored_bytes)
        for series in all_series:
            page = series.keyframe
            limits.require_pixel_count(page.imagewidth, page.imagelength * page.imagedepth)
            limits.require_pixel_count(page.tilewidth, page.tilelength * page.tiledepth)
            if page.samplesperpixel > MAX_SAMPLES_PER_PIXEL or page.dtype.kind not in "buif":
                raise DataError(
                    f"it has {page.samplesperpixel} bands of {page.dtype}; expected grayscale or "
                    "RGB, with optional alpha"
                )
            # An ImageJ palette is only a display lookup table.
            has_samples = page.photometric in SAMPLE_PHOTOMETRICS or (
                page.photometric == PHOTOMETRIC.PALETTE and "C" in series.axes
            )
            if has_samples and page.bitspersample >= 8:
                yield from (_wrap_samples(page, x) for x in _iterate_samples(tiff, series))
            else:
                yield from _decode_with_pillow(file, series)


def _is_truncated(tiff: Any, stored_bytes: int) -> bool:
    """Return whether pages are missing. tifffile only logs that, and returns the others."""
    if tiff.is_imagej:
        page_count = sum(series.size // series.keyframe.size for series in tiff.series)
        return bool(page_count < tiff.imagej_metadata.get("images", 1))
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    next_offset = tiff.filehandle.read(tiff.tiff.offsetsize)
    return int.from_bytes(next_offset, "little" if tiff.byteorder == "<" else "big") >= stored_bytes


def _is_auxiliary(series: Any) -> bool:
    page = series.keyframe
    return bool(page.is_reduced or page.is_mask or series.name.lower() in AUXILIARY_SERIES)


def _iterate_samples(tiff: Any, series: Any) -> Iterator[np.ndarray]:
    """Yield (H, W, C) arrays, reading one page at a time."""
    page = series.keyframe
    page_count = math.prod(series.shape) // page.size
    indices = np.arange(page_count)[:, None]
    channel_axis = series.axes.find("C", 0, series.axes.find("Y"))
    channel_count = series.shape[channel_axis] if channel_axis >= 0 else 1
    # Writers call the only axis of a plain stack its channels, unless they are told otherwise.
    is_plain_stack = channel_count == page_count > 3
    if channel_count > 1 and page.samplesperpixel == page.imagedepth == 1 and not is_plain_stack:
        if channel_count > 3:
            raise DataError(f"it has {channel_count} channels; at most 3 can be read as RGB")
        grid = indices.reshape(math.prod(series.shape[:channel_axis]), channel_count, -1)
        indices = grid.swapaxes(1, 2).reshape(-1, channel_count)

    def read_page(index: int) -> np.ndarray:
        if series.dataoffset is None:
            samples = series.pages[index].asarray()
        else:  # ImageJ writes no directory for the later pages of a large stack
            tiff.filehandle.seek(series.dataoffset + index * page.nbytes)
            samples = tiff.filehandle.read_array(tiff.byteorder + page.dtype.char, page.size)
        # (separate samples, depth, H, W, interleaved samples) -> (depth, H, W, C)
        samples = samples.reshape(page.shaped).transpose(1, 2, 3, 4, 0)
        return np.asarray(samples.reshape(*page.shaped[1:4], -1))

    for row in indices.tolist():
        planes = [read_page(index) for index in row]
        if len(planes) == 2:
            planes.append(np.zeros_like(planes[0]))
        yield from planes[0] if len(planes) == 1 else np.concat(planes, axis=-1)


def _wrap_samples(page: Any, samples: np.ndarray) -> SourceImage:
    alpha_type = next((kind for kind in page.extrasamples[:1] if kind in ALPHA_TYPES), None)
    color_count = 3 if samples.shape[-1] - (alpha_type is not None) >= 3 else 1
    if alpha_type is None:
        image = SourceImage.from_samples(samples[..., :color_count], None)
    else:
        is_float = samples.dtype.kind == "f"
        opaque_value = 1 if is_float else min(2**page.bitspersample - 1, np.iinfo(page.dtype).max)
        samples = samples[..., : color_count + 1]
        if alpha_type == EXTRASAMPLE.ASSOCALPHA:
            alpha = samples[..., -1:]
            color = samples[..., :-1] * (opaque_value / np.where(alpha > 0, alpha, np.inf))
            color = color if is_float else np.rint(color.clip(max=opaque_value))
            samples = np.concat([color.astype(samples.dtype), alpha], axis=-1)
        image = SourceImage.from_samples(samples, opaque_value)
    image.profile = page.iccprofile
    image.set_orientation(int(page.tags.valueof(ExifTags.Base.Orientation, 1)))
    image.is_inverted = page.photometric == PHOTOMETRIC.MINISWHITE
    return image


def _decode_with_pillow(file: IO[bytes], series: Any) -> Iterator[SourceImage]:
    """Decode pages whose colors tifffile does not convert: bilevel, palette, CMYK, YCbCr."""
    image = Image.open(file, formats=["TIFF"])
    for page in series.pages:
        image.seek(page.index)
        image.load()
        yield SourceImage.from_pillow(image.copy())
