"""A statistic that tells graphics, such as icons and sprites, from photographs."""

import numpy as np

from ksd_tf.data.image_dataset import ImageDataset

IMAGE_COUNT, GRID_SIZE = 64, 32


def compute_flat_fraction(dataset: ImageDataset) -> float:
    """Return the fraction of foreground points, on a coarse grid, equal to their left neighbor."""
    stride = max(dataset.spec.width // GRID_SIZE, 1)  # so that the resolution has no effect
    grids = dataset.sample(IMAGE_COUNT)[:][:, ::stride, ::stride]
    points = grids[:, :, 1:]
    # Photographs can have a plain background too, whose color is that of a corner.
    is_foreground = np.any(points != grids[:, :1, :1], axis=-1)
    is_flat = np.all(points == grids[:, :, :-1], axis=-1)
    return float(is_flat[is_foreground].mean()) if is_foreground.any() else 0.0
