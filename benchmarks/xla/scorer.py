"""The Fréchet distance and coverage in the product's `resnet18` features, in JAX. It is not FID."""

from collections.abc import Iterable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

FEATURE_RESOLUTION, BATCH_SIZE = 96, 250
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
COVERAGE_COUNT, COVERAGE_NEIGHBORS = 10_000, 5


@jax.jit
def extract_features(weights: dict[str, jax.Array], images: jax.Array) -> jax.Array:
    """Map uint8 (B, H, W, C) to (B, 512). RGBA is composited over white."""

    def apply_conv(x: jax.Array, name: str, stride: int = 1) -> jax.Array:
        kernel = weights[f"{name}.kernel"]
        padding = [(len(kernel) // 2,) * 2] * 2
        layouts = ("NHWC", "HWIO", "NHWC")
        y = jax.lax.conv_general_dilated(x, kernel, [stride] * 2, padding, None, None, layouts)
        return y + weights[f"{name}.bias"]

    x = images.astype("float32") / 255
    if x.shape[-1] == 4:
        x = 1 + x[..., 3:] * (x[..., :3] - 1)
    x = jax.image.resize(x, (len(x), FEATURE_RESOLUTION, FEATURE_RESOLUTION, x.shape[-1]), "linear")
    x = jax.nn.relu(apply_conv((x.astype("float32") - MEAN) / STD, "conv1", 2))
    x = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    x = jax.lax.reduce_window(x, np.float32(0), jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "VALID")
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        is_strided = f"{block}.downsample.0.kernel" in weights
        shortcut = apply_conv(x, f"{block}.downsample.0", 2) if is_strided else x
        x = jax.nn.relu(apply_conv(x, f"{block}.conv1", 1 + is_strided))
        x = jax.nn.relu(apply_conv(x, f"{block}.conv2") + shortcut)
    return x.mean(axis=(1, 2))


@jax.jit
def compute_coverage(real: jax.Array, fake: jax.Array) -> jax.Array:
    """Return the fraction of real points with a fake within their k-th neighbor's distance."""

    def compute_squared_distances(points: jax.Array) -> jax.Array:
        products = jnp.dot(real, points.T, precision="highest")
        return (real**2).sum(axis=1)[:, None] - 2 * products + (points**2).sum(axis=1)

    radii = jnp.sort(compute_squared_distances(real), axis=1)[:, COVERAGE_NEIGHBORS]
    return (compute_squared_distances(fake).min(axis=1) < radii).mean()


class Scorer:
    """Scores generated images against `real_images`, uint8 (N, H, W, C)."""

    def __init__(self, weights_path: Path, real_images: jax.Array) -> None:
        with np.load(weights_path) as archive:
            self._weights = {name: jnp.asarray(x, "float32") for name, x in archive.items()}
        starts = range(0, len(real_images), BATCH_SIZE)
        self._real = self._extract(real_images[start : start + BATCH_SIZE] for start in starts)
        self._covariance = np.cov(self._real, rowvar=False)
        eigenvalues, eigenvectors = np.linalg.eigh(self._covariance)
        self._factor = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))

    def compute_metrics(self, batches: Iterable[jax.Array]) -> dict[str, float]:
        fake = self._extract(batches)
        covariance = np.cov(fake, rowvar=False)
        eigenvalues = np.linalg.eigvalsh(self._factor.T @ covariance @ self._factor)
        frechet = (
            np.square(self._real.mean(axis=0) - fake.mean(axis=0)).sum()
            + np.trace(self._covariance + covariance)
            - 2 * np.sqrt(np.maximum(eigenvalues, 0)).sum()
        )
        count = min(len(self._real), len(fake), COVERAGE_COUNT)
        coverage = compute_coverage(self._real[:count], fake[:count])
        return {"frechet": float(frechet), "coverage": float(coverage)}

    def _extract(self, batches: Iterable[jax.Array]) -> np.ndarray:
        return np.concatenate([extract_features(self._weights, batch) for batch in batches])
