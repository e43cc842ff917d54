"""Conversion of Pillow images to sRGB."""

import io
from functools import lru_cache

from PIL import Image, ImageCms


def convert_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Return an 8-bit `image` in mode L or RGB, after applying its ICC `profile`."""
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.mode not in (mode, "CMYK"):
        image = image.convert(mode)
    if profile and (transform := _build_transform(profile, image.mode)):
        image = transform.apply(image)
    return image if image.mode == mode else image.convert(mode)


@lru_cache(maxsize=32)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.getOpenProfile(io.BytesIO(profile))
        target = ImageCms.createProfile("sRGB")
        # Without its one-pixel cache, threads can share a transform.
        return ImageCms.buildTransform(source, target, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    except ImageCms.PyCMSError:
        return None  # viewers ignore a profile that is corrupt, or is for another mode
