"""Options of `explore`."""

from pydantic import Field

from ksd_tf.config.base import BaseConfig, Text


class ExploreOptions(BaseConfig):
    """Where the page is served, and where the training images are."""

    port: int | None = Field(None, ge=0, le=65535)
    """The port on 127.0.0.1. Default: any free one."""
    train: Text | None = None
    """The training images, if they have moved. Default: the run's."""
