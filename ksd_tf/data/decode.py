"""Decoding of an image file, whatever its name, as a viewer would show it."""

import io
import logging
import math
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import imagecodecs
import numpy as np
import pillow_heif
from PIL import ExifTags, Image, UnidentifiedImageError

from ksd_tf.data import limits
from ksd_tf.data.preprocessing import Resizer
from ksd_tf.data.source_image import SourceImage

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "HEIF")
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_HEADER = struct.Struct(">16xIIB")  # width, height, bit depth
PNG_METADATA_CHUNKS = (b"iCCP", b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MIN_DRAFT_SIZE = 256


class EmptyFileError(UnidentifiedImageError):
    """The file has no bytes."""


@contextmanager
def configure_decoders() -> Iterator[None]:
    """Apply our pixel limit and silence metadata warnings, and restore both afterwards."""
    pillow_heif.register_heif_opener()
    pillow_limit = Image.MAX_IMAGE_PIXELS
    loggers = {log: log.disabled for log in map(logging.getLogger, ("imagecodecs", "tifffile"))}
    try:
        Image.MAX_IMAGE_PIXELS = limits.MAX_PIXELS  # the default rejects a 200-megapixel photo
        for log in loggers:
            log.disabled = True
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = pillow_limit
        for log, was_disabled in loggers.items():
            log.disabled = was_disabled


def decode_images(file: IO[bytes], draft_size: int | None = None) -> Iterator[SourceImage]:
    """Yield each page of a TIFF, or the first frame of any other image.

    Args:
        file: A seekable file, at offset 0. `configure_decoders` must be active.
        draft_size: The least width and height at which a JPEG may be decoded.

    Raises:
        UnidentifiedImageError: If the file is in no known format. Corrupt files raise many types.
    """
    header = file.read(PNG_HEADER.size)
    file.seek(0)
    if not header:
        raise EmptyFileError
    if header.startswith(PNG_SIGNATURE):
        yield _decode_png(file, *PNG_HEADER.unpack(header))
    elif header.startswith(TIFF_SIGNATURES):
        from ksd_tf.data.tiff import decode_tiff

        yield from decode_tiff(file)
    else:
        yield SourceImage.from_pillow(open_image(file), draft_size)


def open_image(file: IO[bytes]) -> Image.Image:
    """Read an image's header with Pillow, and check its size."""
    image = Image.open(file, formats=FORMATS)
    limits.require_pixel_count(*image.size)
    return image


def get_draft_size(resizer: Resizer) -> int:
    """Return the least size of a JPEG draft that leaves the resized image visibly unchanged."""
    return math.ceil(max(2 * resizer.width, 2 * resizer.height, MIN_DRAFT_SIZE) / resizer.crop)


def _decode_png(file: IO[bytes], width: int, height: int, bit_depth: int) -> SourceImage:
    """Decode with libpng: Pillow truncates 16-bit color, and is slower on small files."""
    limits.require_pixel_count(width, height)
    content = file.read()
    has_metadata = any(chunk in content for chunk in PNG_METADATA_CHUNKS)
    if has_metadata and bit_depth <= 8:
        return SourceImage.from_pillow(open_image(io.BytesIO(content)))
    samples = np.atleast_3d(imagecodecs.png_decode(content))
    has_alpha = samples.shape[-1] in (2, 4)
    image = SourceImage.from_samples(samples, np.iinfo(samples.dtype).max if has_alpha else None)
    if has_metadata:
        metadata = open_image(io.BytesIO(content))
        image.profile = metadata.info.get("icc_profile")
        image.set_orientation(metadata.getexif().get(ExifTags.Base.Orientation, 1))
    return image
