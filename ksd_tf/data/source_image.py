"""A decoded image before its conversion to 8 bits."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import ExifTags, Image, ImageOps

from ksd_tf.data.color import convert_to_srgb
from ksd_tf.data.intensity import IntensityRange, apply_window, measure_intensity
from ksd_tf.image_grid import to_pil_image


@dataclass(slots=True)
class SourceImage:
    """Samples of any depth, with what is needed to display them.

    Attributes:
        color: An (H, W, 1 or 3) array, or an 8-bit Pillow image in mode L or RGB.
        size: The upright (width, height), which a JPEG draft does not change.
        alpha: uint8 (H, W) straight alpha, or None.
        profile: The ICC profile that has yet to be applied.
        orientation: The EXIF orientation that has yet to be applied.
        is_inverted: Whether the lowest value is white.
    """

    color: np.ndarray | Image.Image
    size: tuple[int, int]
    alpha: np.ndarray | None = None
    profile: bytes | None = None
    orientation: int = 1
    is_inverted: bool = False

    @classmethod
    def from_pillow(cls, image: Image.Image, draft_size: int | None = None) -> Self:
        """Decode an opened 8-bit image, a JPEG at no less than `draft_size` on each axis."""
        width, height = image.size
        if draft_size:  # several times faster
            image.draft(None, (draft_size, draft_size))
        image.load()
        if image.format != "JPEG" or image.info.keys() & {"exif", "xmp"}:
            ImageOps.exif_transpose(image, in_place=True)
        if (image.width > image.height) != (width > height):
            width, height = height, width
        has_alpha = image.has_transparency_data
        alpha = np.asarray(image.convert("RGBA").getchannel("A")) if has_alpha else None
        return cls(convert_to_srgb(image, image.info.get("icc_profile")), (width, height), alpha)

    @classmethod
    def from_samples(cls, samples: np.ndarray, opaque_value: float | None) -> Self:
        """Wrap (H, W, C) samples. The last channel is alpha if `opaque_value` is not None."""
        size = (samples.shape[1], samples.shape[0])
        if opaque_value is None:
            return cls(samples, size)
        alpha = samples[..., -1]
        if alpha.dtype != np.uint8:
            alpha = apply_window(alpha, (0, opaque_value))
        return cls(samples[..., :-1], size, alpha)

    @property
    def is_deep(self) -> bool:
        """Whether the samples need an intensity window."""
        return isinstance(self.color, np.ndarray) and self.color.dtype != np.uint8

    def set_orientation(self, orientation: int) -> None:
        """Record an EXIF orientation. Those from 5 to 8 exchange the width and height."""
        self.orientation = orientation
        if 5 <= orientation <= 8:
            self.size = (self.size[1], self.size[0])

    def measure_intensity(self) -> IntensityRange:
        """Return the range of the visible samples."""
        color = np.asarray(self.color)
        if self.alpha is not None and not (is_visible := self.alpha > 0).all():
            visible_value = color[is_visible][0] if is_visible.any() else 0
            color = np.where(is_visible[..., None], color, visible_value)
        return measure_intensity(color)

    def convert_to_uint8(self, window: tuple[float, float] | None) -> np.ndarray | Image.Image:
        """Return the upright sRGB image, with 1, 3 or 4 channels. A deep image needs `window`."""
        image = self.color
        if isinstance(image, np.ndarray):
            if self.is_deep:
                assert window
                image = apply_window(image, window)
            if self.is_inverted:
                image = 255 - image
            if self.profile:
                image = convert_to_srgb(to_pil_image(image), self.profile)
        if self.alpha is not None:
            rgba = np.empty((*self.alpha.shape, 4), np.uint8)
            rgba[..., :3], rgba[..., 3] = np.atleast_3d(np.asarray(image)), self.alpha
            image = rgba
        if self.orientation != 1:
            image = to_pil_image(image) if isinstance(image, np.ndarray) else image
            image.getexif()[ExifTags.Base.Orientation] = self.orientation
            ImageOps.exif_transpose(image, in_place=True)
        return image
