"""How well a discriminator separates its training images from validation images."""

import numpy as np


def compute_overfitting_score(train: np.ndarray, validation: np.ndarray, fake: np.ndarray) -> float:
    """Return 2 AUC - 1 of the distance from the mean fake output, training against validation.

    Every loss moves real outputs away from fake ones, so that distance ranks images by how real
    the discriminator finds them, for any d.

    Args:
        train: Outputs (N, d) for training images.
        validation: Outputs (M, d) for validation images.
        fake: Outputs (K, d) for generated images.

    Returns:
        About 0 if both splits have the same distribution, up to 1 if they do not overlap.
    """
    train_distances, validation_distances = (
        np.linalg.norm(outputs - fake.mean(axis=0), axis=1) for outputs in (train, validation)
    )
    return float(np.sign(train_distances[:, None] - validation_distances[None]).mean())
