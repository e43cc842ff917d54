"""Options of `audit`."""

from pydantic import Field

from ksd_tf.config.base import Text
from ksd_tf.config.options import MAX_COUNT
from ksd_tf.config.preprocessing import PreprocessingConfig


class AuditOptions(PreprocessingConfig):
    """The options of `audit`. Those that select a split or labels apply to `train`."""

    train: Text | None = None
    """The training images. Default: the run's."""
    held_out: Text | None = None
    """Real images that training never saw, to set the threshold."""
    samples: Text | None = None
    """The images to check, in place of a run."""
    count: int = Field(2000, ge=1, le=MAX_COUNT)
    """Samples to generate from a run."""
    out: Text | None = None
    """The PNG file of flagged samples beside their sources. Default: in the run, or the cache."""
