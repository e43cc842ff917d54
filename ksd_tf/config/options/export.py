"""Options of `export`."""

from typing import Literal

from pydantic import Field

from ksd_tf.config.base import BaseConfig, Text
from ksd_tf.config.names import ExportFormat

WeightDtype = Literal["float32", "float16", "int8"]


class ExportOptions(BaseConfig):
    """What an export contains, and where it is written."""

    format: ExportFormat = "savedmodel"
    """The format to write."""
    export_dir: Text | None = None
    """The directory of the versions. Default: the run's, under saved_models/."""
    truncation: float = Field(1.0, ge=0, le=10)
    """A truncation that the export applies to every latent, as `sample --truncation` does."""
    weight_dtype: WeightDtype = "float32"
    """How the weights are stored. The model card gives the error that a smaller type adds."""
