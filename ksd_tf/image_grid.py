"""Channel conversion, grids and PNG encoding of uint8 images with 1, 3 or 4 channels."""

import io
import math
from pathlib import Path

import numpy as np
from PIL import Image

from ksd_tf.files import atomic_write

PADDING = 2
BACKGROUND_NAME = "white"
LUMA_WEIGHTS = np.array([19595, 38470, 7471], np.uint32)  # ITU-R 601-2 in 16.16 fixed point


def composite_alpha(images: np.ndarray) -> np.ndarray:
    """Composite uint8 (..., 4) straight-alpha images over white, giving (..., 3).

    Images with 1 or 3 channels are returned unchanged.
    """
    if images.shape[-1] != 4:
        return images
    darkness = (255 - images[..., :3]) * images[..., 3:].astype(np.uint16)
    return (255 - (darkness + 127) // 255).astype(np.uint8)


def convert_channels(images: np.ndarray, channels: int) -> np.ndarray:
    """Convert uint8 (..., C) images to 1 (luma), 3 or 4 channels. Removed alpha is composited."""
    if images.shape[-1] == channels:
        return images
    images = composite_alpha(images)
    if channels == 1:
        return ((images @ LUMA_WEIGHTS + 2**15) >> 16).astype(np.uint8)[..., None]
    converted = np.full((*images.shape[:-1], channels), 255, np.uint8)
    converted[..., :3] = images
    return converted


def make_grid(images: np.ndarray, columns: int | None = None) -> np.ndarray:
    """Arrange uint8 (N, H, W, C) images in rows. The padding is white, or transparent for RGBA."""
    columns = columns or math.ceil(math.sqrt(len(images)))
    padding = [(0, -len(images) % columns), (PADDING, 0), (PADDING, 0), (0, 0)]
    cells = np.pad(images, padding, constant_values=0 if images.shape[-1] == 4 else 255)
    _, height, width, channels = cells.shape
    rows = cells.reshape(-1, columns, height, width, channels).swapaxes(1, 2)
    return rows.reshape(-1, columns * width, channels)[PADDING:, PADDING:]


def make_pair_grid(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return a grid with `left[i]` adjacent to `right[i]`. Their channel counts may differ."""
    channels = max(left.shape[-1], right.shape[-1])
    pairs = np.concat([convert_channels(images, channels) for images in (left, right)], axis=2)
    return make_grid(pairs, min(max(math.isqrt(len(pairs) // 2), 4), len(pairs)))


def to_pil_image(image: np.ndarray) -> Image.Image:
    """Convert a uint8 (H, W, C) array to an L, RGB or RGBA image."""
    return Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)


def encode_png(image: np.ndarray) -> bytes:
    """Encode a uint8 (H, W, C) array."""
    content = io.BytesIO()
    to_pil_image(image).save(content, "PNG")
    return content.getvalue()


def write_png(path: Path, image: np.ndarray) -> None:
    """Write a uint8 (H, W, C) array atomically."""
    with atomic_write(path) as file:
        file.write(encode_png(image))
