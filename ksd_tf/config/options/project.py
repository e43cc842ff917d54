"""Options of `project`."""

from pydantic import Field

from ksd_tf.config.base import BaseConfig, Text


class ProjectOptions(BaseConfig):
    """How to search for the latents of images, and where to write them."""

    out: Text | None = None
    """The directory for projection.npz and comparison.png. Default: projections/<run name>."""
    label: Text | None = None
    """The images' class in a conditional run, by name or index. Default: the best fit of each."""
    steps: int = Field(200, ge=1, le=100_000)
    """The largest number of optimization steps for each image."""
