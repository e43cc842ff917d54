"""Selection of the resolution, and the crop, resize and padding that give it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image

from ksd_tf.config.image_spec import SIZE_MULTIPLE, ImageSpec
from ksd_tf.config.preprocessing import LoadConfig
from ksd_tf.image_grid import to_pil_image

PROBE_COUNT = 200
AUTOMATIC_RESOLUTIONS = (16, 32, 64)
MNIST_SIZE, MNIST_PADDED_SIZE = (28, 28), (32, 32)  # padded as published work does
MAX_PIXEL_ART_SIZE, MAX_PIXEL_ART_COLORS, MAX_PIXEL_ART_GRAY_LEVELS = 128, 64, 8
MIN_PIXEL_ART_FRACTION = 0.8
OPAQUE_ALPHA, MIN_TRANSPARENT_AREA = 250, 0.01


class ImageProbe(NamedTuple):
    """What the automatic choices need to know of one source image."""

    width: int
    height: int
    has_few_colors: bool = False


def probe_image(image: np.ndarray) -> ImageProbe:
    """Describe an (H, W, C) source image."""
    height, width, _ = image.shape
    if image.dtype != np.uint8 or max(width, height) > MAX_PIXEL_ART_SIZE:
        return ImageProbe(width, height)
    limit = min(MAX_PIXEL_ART_COLORS, width * height // 4)
    colors: Any = to_pil_image(clear_transparent_pixels(image)).getcolors(max(limit, 1)) or []
    if image.shape[-1] == 1 or all(len(set(color[:3])) == 1 for _, color in colors):
        limit = MAX_PIXEL_ART_GRAY_LEVELS
    return ImageProbe(width, height, 2 <= len(colors) <= limit)


def select_probe_indices(image_count: int) -> range:
    return range(0, image_count, image_count // PROBE_COUNT + 1)


def needs_probes(config: LoadConfig) -> bool:
    """Return whether `resolve_geometry` has anything left to choose."""
    if config.resolution is None:
        return True
    return config.data_version > 1 and config.pixel_art is not False and not config.pixel_scale


def resolve_geometry(config: LoadConfig, probes: Sequence[ImageProbe]) -> LoadConfig:
    """Return `config` with `resolution`, `pixel_art` and `pixel_scale` set."""
    if not needs_probes(config):
        return config
    probes = probes or [ImageProbe(1, 1)]
    median_size = median_low(min(probe[:2]) for probe in probes)
    resolution: int | str = next(
        (size for size in AUTOMATIC_RESOLUTIONS if size >= median_size), AUTOMATIC_RESOLUTIONS[-1]
    )
    if config.data_version == 1:
        return config.update(resolution=resolution)

    sizes = {MNIST_PADDED_SIZE if probe[:2] == MNIST_SIZE else probe[:2] for probe in probes}
    width, height = map(max, zip(*sizes, strict=True))
    native = ImageSpec(_round_up(height), _round_up(width), 3)
    is_small = max(width, height) <= MAX_PIXEL_ART_SIZE
    pixel_art = config.pixel_art
    if pixel_art is None:
        fraction = np.mean([probe.has_few_colors for probe in probes])
        pixel_art = bool(is_small and config.crop == 1 and fraction >= MIN_PIXEL_ART_FRACTION)
    is_supported = sizes == {(native.width, native.height)}
    if (pixel_art and is_small) or (is_supported and max(native) <= AUTOMATIC_RESOLUTIONS[-1]):
        resolution = native.resolution
    target = ImageSpec.from_resolution(config.resolution or resolution)
    scale = min(target.width // width, target.height // height)
    if config.pixel_art is None and not scale:
        pixel_art = False  # reduction needs a low-pass filter
    return config.update(
        resolution=target.resolution,
        pixel_art=pixel_art,
        pixel_scale=max(scale, 1) if pixel_art else None,
    )


@dataclass(frozen=True)
class Resizer:
    """Maps 8-bit images of any size to `height` x `width`."""

    height: int
    width: int
    crop: float = 1.0
    pads: bool = False
    pixel_scale: int | None = None  # set for pixel art
    aligns_crop: bool = True  # data version 1 interpolated a crop with an odd margin

    @classmethod
    def from_config(cls, config: LoadConfig) -> Self:
        """Create the resizer of a config that has passed `resolve_geometry`."""
        assert config.resolution
        height, width, _ = ImageSpec.from_resolution(config.resolution)
        scale = (config.pixel_scale or 1) if config.pixel_art else None
        pads = config.resize_mode == "pad"
        return cls(height, width, config.crop, pads, scale, config.data_version > 1)

    def for_size(self, width: int, height: int) -> Resizer:
        """Return this resizer, or the identity for an image that already has its size."""
        return Resizer(height, width) if (height, width) == (self.height, self.width) else self

    def is_identity(self, width: int, height: int) -> bool:
        return (width, height, self.crop) == (self.width, self.height, 1)

    def resize(self, image: np.ndarray | Image.Image) -> np.ndarray:
        """Resize a uint8 (H, W, C) array, or an L, RGB or RGBA image, to (height, width, C').

        Opaque RGBA loses its alpha channel, and fully transparent pixels become (0, 0, 0, 0).
        """
        if isinstance(image, Image.Image) and image.mode == "RGBA":
            image = np.asarray(image)
        if isinstance(image, np.ndarray) and image.shape[-1] == 4 and image[..., 3].min() == 255:
            image = image[..., :3]
        width, height = image.size if isinstance(image, Image.Image) else image.shape[1::-1]
        if (width, height) == MNIST_SIZE and self.crop == 1:
            width, height = MNIST_PADDED_SIZE
            image = _pad_image(_to_array(image), height, width)
        if self._fits_as_pixel_art(width, height):
            scale = self.pixel_scale or 1
            resized = _to_array(image).repeat(scale, axis=0).repeat(scale, axis=1)
        else:
            resized = self._resample(image, width, height)
        if resized.shape[:2] != (self.height, self.width):
            resized = _pad_image(resized, self.height, self.width, repeats_edge=not self.pads)
        return clear_transparent_pixels(resized)

    def compute_cropped_fraction(self, width: int, height: int) -> float:
        """Return the fraction of the area of a `width` x `height` image that `resize` removes."""
        if self._fits_as_pixel_art(width, height):
            return 0.0
        left, top, right, bottom = self._get_box(width, height)
        return 1 - (right - left) * (bottom - top) / (width * height)

    def _fits_as_pixel_art(self, width: int, height: int) -> bool:
        if not self.pixel_scale or self.crop < 1:
            return False
        return width * self.pixel_scale <= self.width and height * self.pixel_scale <= self.height

    def _get_box(self, width: int, height: int) -> tuple[float, float, float, float]:
        scale = min(width / self.width, height / self.height)
        kept = (width, height) if self.pads else (self.width * scale, self.height * scale)
        x, y = min(kept[0], width) * self.crop / 2, min(kept[1], height) * self.crop / 2
        return width / 2 - x, height / 2 - y, width / 2 + x, height / 2 + y

    def _resample(self, image: np.ndarray | Image.Image, width: int, height: int) -> np.ndarray:
        box = left, top, right, bottom = self._get_box(width, height)
        size = (self.width, self.height)
        if self.pads:
            scale = min(self.width / width, self.height / height)
            size = (max(round(width * scale), 1), max(round(height * scale), 1))
        if self.aligns_crop and (right - left, bottom - top) == size:
            x, y = int(left), int(top)
            return _to_array(image)[y : y + size[1], x : x + size[0]]
        source = image if isinstance(image, Image.Image) else to_pil_image(image)
        # Pillow premultiplies RGBA, so that the colors of transparent pixels do not bleed.
        method = Image.Resampling.NEAREST if self.pixel_scale else Image.Resampling.BICUBIC
        return _to_array(source.resize(size, method, box))


def describe_geometry(resizer: Resizer, sizes: np.ndarray) -> dict[str, Any]:
    """Return `ImageDataset` fields for source images of (N, 2) `sizes`, as (width, height)."""
    distinct, counts = np.unique(sizes[:, 0] + 1j * sizes[:, 1], return_counts=True)
    fractions = [resizer.compute_cropped_fraction(int(z.real), int(z.imag)) for z in distinct]
    width, height = sizes[np.argsort(sizes[:, 0] / sizes[:, 1], kind="stable")[len(sizes) // 2]]
    return {
        "cropped_fraction": round(float(np.average(fractions, weights=counts)), 4),
        "source_size": (int(width), int(height)),
    }


def has_transparency(images: np.ndarray) -> np.ndarray:
    """Return (...,) for uint8 (..., H, W, 4): whether a visible part of each is transparent."""
    return np.asarray((images[..., 3] < OPAQUE_ALPHA).mean(axis=(-2, -1)) >= MIN_TRANSPARENT_AREA)


def clear_transparent_pixels(images: np.ndarray) -> np.ndarray:
    """Set the color of fully transparent pixels to black, so that hidden colors have no effect."""
    return images * (images[..., 3:] > 0) if images.shape[-1] == 4 else images


def _pad_image(
    image: np.ndarray, height: int, width: int, *, repeats_edge: bool = False
) -> np.ndarray:
    """Center `image`. The padding is transparent if the image has transparency, or else black."""
    top, left = (height - image.shape[0]) // 2, (width - image.shape[1]) // 2
    is_transparent = image.shape[-1] == 4 and has_transparency(image)
    if repeats_edge and not is_transparent:
        margins = [(top, height - image.shape[0] - top), (left, width - image.shape[1] - left)]
        return np.pad(image, [*margins, (0, 0)], "edge")
    padded = np.zeros((height, width, image.shape[-1]), np.uint8)
    padded[..., 3:] = 0 if is_transparent else 255
    padded[top : top + image.shape[0], left : left + image.shape[1]] = image
    return padded


def _to_array(image: np.ndarray | Image.Image) -> np.ndarray:
    array = np.asarray(image)
    return array if array.ndim == 3 else array[..., None]


def _round_up(size: int) -> int:
    return math.ceil(size / SIZE_MULTIPLE) * SIZE_MULTIPLE
