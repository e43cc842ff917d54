"""The diversity of a set of images: perceptual distances within random pairs."""

from collections.abc import Callable

import numpy as np

from ksd_tf.config.defaults import Values
from ksd_tf.data.image_dataset import ImageDataset

PAIR_COUNT, PAIRS_PER_CLASS = 500, 20


def compute_diversity(
    compute_distances: Callable[[ImageDataset, ImageDataset], np.ndarray],
    images: ImageDataset,
    labels: np.ndarray | None = None,
    num_classes: int = 0,
) -> Values:
    """Return the distances within disjoint pairs: `pairs`, their `mean`, and lists `by_class`.

    Args:
        compute_distances: Maps two sets of N images to (N,) distances.
        images: At least two images, in random order.
        labels: (N,) class indices below `num_classes`, or None.
        num_classes: The length of `by_class`.
    """
    groups = [np.arange(len(images))[: 2 * PAIR_COUNT]]
    groups += [np.flatnonzero(labels == c)[: 2 * PAIRS_PER_CLASS] for c in range(num_classes)]
    pairs = [group[: len(group) // 2 * 2].reshape(-1, 2) for group in groups]
    distances = compute_distances(*map(images.select, np.concat(pairs).T))
    overall, *by_class = np.split(distances, np.cumsum([len(group) for group in pairs])[:-1])
    return {
        "mean": float(overall.mean()),
        "pairs": overall.tolist(),
        "by_class": [class_distances.tolist() for class_distances in by_class],
    }
