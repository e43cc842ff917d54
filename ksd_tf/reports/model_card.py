"""The documents of an export: its model card, and the README that a model hub shows."""

from pathlib import Path

import numpy as np

from ksd_tf.config.defaults import Values
from ksd_tf.image_grid import make_grid, write_png
from ksd_tf.reports.pages import write_page

MODEL_CARD = "assets.extra/model_card.md"  # SavedModel reserves this directory for other files
SAMPLE_GRID = "samples.png"
DISCRIMINATOR_BACKBONES = {"resnet18": "timm/resnet18.a1_in1k"}


def write_model_card(directory: Path, metadata: Values, samples: np.ndarray) -> None:
    """Write `README.md`, the model card and a sample grid into a version directory.

    Args:
        directory: The version directory.
        metadata: The content of its `ksd_tf.json`.
        samples: uint8 (N, H, W, C) images of the seeds from 0.
    """
    backbone = DISCRIMINATOR_BACKBONES.get(metadata["settings"].get("feature_discriminator"))
    values = metadata | {"backbone": backbone, "sample_count": len(samples)}
    write_png(directory / SAMPLE_GRID, make_grid(samples))
    write_page(directory / "README.md", "readme.md", **values, sample_grid=SAMPLE_GRID)
    write_page(directory / MODEL_CARD, "model_card.md", **values, sample_grid=f"../{SAMPLE_GRID}")
