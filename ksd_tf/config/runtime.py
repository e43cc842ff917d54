"""Settings that may change when a run resumes."""

from pydantic import Field

from ksd_tf.config.base import BaseConfig, Text
from ksd_tf.config.names import Precision


class RuntimeConfig(BaseConfig):
    """The budget, the devices and the logging. These may change on resuming."""

    steps: int | None = Field(None, ge=1, le=10**9)
    """Stop at this many generator updates, counted across resumes."""
    max_minutes: float | None = Field(None, gt=0)
    """Stop at this many minutes of training, counted across resumes."""
    replicas: int | None = Field(None, ge=1, le=256)
    """GPUs to use, or virtual CPU devices where there is none. Default: every GPU."""
    precision: Precision = "auto"
    """Type of the networks' arithmetic. auto is bfloat16 where the hardware has it."""
    steps_per_execution: int | None = Field(None, ge=1, le=10**6)
    """Steps in one compiled call. It never changes results. Default: a quarter of a second."""
    accumulation_steps: int | None = Field(None, ge=1, le=8192)
    """Microbatches that each replica splits a batch into. Default: the fewest that fit memory."""
    deterministic: bool = False
    """Use only kernels that repeat bit for bit."""
    out: Text | None = None
    """The run directory. Default: runs/<dataset>-<loss>-<hash of the settings>."""
    export_dir: Text | None = None
    """Where SavedModel versions go. Default: saved_models/<run name>."""
    score_every: int | None = Field(None, ge=1)
    """Steps between scores and previews, which grows in long runs. Default: from the budget."""
    stop_on_failure: bool = True
    """Stop when training stalls, collapses or cannot beat the discriminator, instead of warning."""
    checkpoint_minutes: float = Field(1.0, ge=0)
    """Minutes between checkpoints."""
