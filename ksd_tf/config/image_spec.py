"""The shape of a dataset's images."""

from typing import NamedTuple, Self

SIZE_MULTIPLE, MAX_SIZE = 16, 1024  # of a height or width


class ImageSpec(NamedTuple):
    """(height, width, channels). `channels` is 1 (grayscale), 3 (RGB) or 4 (RGBA)."""

    height: int
    width: int
    channels: int

    @classmethod
    def from_resolution(cls, resolution: int | str, channels: int = 3) -> Self:
        """Parse a `resolution` setting: an integer, or the string "WIDTHxHEIGHT"."""
        width, _, height = str(resolution).partition("x")
        return cls(int(height or width), int(width), channels)

    @property
    def resolution(self) -> int | str:
        """The form that settings and JSON use: an integer if square, else "WIDTHxHEIGHT"."""
        return self.height if self.height == self.width else f"{self.width}x{self.height}"

    @property
    def pixel_count(self) -> int:
        return self.height * self.width
