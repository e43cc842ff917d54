"""Options of `data`."""

from ksd_tf.config.base import Text
from ksd_tf.config.preprocessing import PreprocessingConfig


class DataOptions(PreprocessingConfig):
    """The options of `data`."""

    out: Text | None = None
    """Write the selected images, resized, to this .npz file."""
    preview: Text | None = None
    """The preview's PNG file. Default: beside --out, or in the cache."""
