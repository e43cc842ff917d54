"""Nearest-neighbor metrics, in memory that grows only linearly with the image count."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from ksd_tf.progress import track

PRECISION_K, DENSITY_K = 3, 5  # as their papers recommend
VOTER_COUNT = 5
MIN_IMAGE_COUNT = DENSITY_K + 1
TILE_SIZE = 1024


class Radii(NamedTuple):
    """Each row's squared distances (N,) to its PRECISION_K-th and DENSITY_K-th neighbors."""

    precision: np.ndarray
    density: np.ndarray


class NearestNeighbors:
    """The `k` least squared distances seen so far for each of `row_count` rows.

    Attributes:
        distances: (row_count, k), in ascending order.
        indices: (row_count, k) columns at which they occurred.
    """

    def __init__(self, row_count: int, k: int) -> None:
        self.distances = np.full((row_count, k), np.inf, np.float32)
        self.indices = np.zeros((row_count, k), np.intp)

    def update(self, rows: slice, columns: slice, tile: np.ndarray) -> None:
        """Merge in the squared distances `tile`, which may be a transposed view."""
        distances, indices = self.distances[rows], self.indices[rows]
        row_count, k = distances.shape
        if np.isinf(distances[0, -1]):  # the first tile of these rows
            columns_kept = np.argpartition(tile, min(k, tile.shape[1]) - 1)[:, :k]
            row, column = np.arange(row_count).repeat(columns_kept.shape[1]), columns_kept.ravel()
        else:
            # Few distances beat the k-th so far, and finding those is cheaper than a partition.
            order: Literal["C", "F"] = "C" if tile.flags.c_contiguous else "F"
            flat = np.flatnonzero((tile < distances[:, -1].copy()[:, None]).ravel(order))
            row, column = np.unravel_index(flat, tile.shape, order)
        all_rows = np.concat([np.arange(row_count).repeat(k), row]).astype(np.int16)
        all_distances = np.concat([distances.ravel(), tile[row, column]])
        ranking = np.argsort(all_distances)
        ranking = ranking[np.argsort(all_rows[ranking], kind="stable")]
        starts = np.searchsorted(all_rows[ranking], np.arange(row_count))
        kept = ranking[starts[:, None] + np.arange(k)]
        indices[:] = np.concat([indices.ravel(), column + columns.start])[kept]
        distances[:] = all_distances[kept]


def iterate_distance_tiles(
    a: np.ndarray, b: np.ndarray, upper_triangle: bool = False
) -> Iterator[tuple[slice, slice, np.ndarray]]:
    """Yield the rows, columns and values of tiles of |a_i - b_j|², for (N, d) and (M, d)."""
    center = b.mean(axis=0, dtype=np.float32)  # centering keeps float32 accurate

    def extend(x: np.ndarray, factor: int, norm_column: int) -> np.ndarray:
        """Append two columns, so that one product gives |a|² + |b|² - 2 a·b."""
        extended = np.ones((len(x), x.shape[1] + 2), np.float32)
        centered = np.subtract(x, center, out=extended[:, :-2])
        extended[:, norm_column] = np.vecdot(centered, centered)
        centered *= factor
        return extended

    left, right = extend(a, -2, -2), extend(b, 1, -1)
    tiles = [
        (slice(row, row + TILE_SIZE), slice(column, column + TILE_SIZE))
        for row in range(0, len(a), TILE_SIZE)
        for column in range(row if upper_triangle else 0, len(b), TILE_SIZE)
    ]
    for rows, columns in track(tiles, len(tiles), "Finding neighbors"):
        yield rows, columns, left[rows] @ right[columns].T


def compute_radii(x: np.ndarray) -> Radii:
    """Return the radii of features (N, d), where N is at least `MIN_IMAGE_COUNT`."""
    nearest = NearestNeighbors(len(x), DENSITY_K + 1)  # the first is the row itself
    for rows, columns, tile in iterate_distance_tiles(x, x, upper_triangle=True):
        nearest.update(rows, columns, tile)
        if rows != columns:
            nearest.update(columns, rows, tile.T)
    return Radii(nearest.distances[:, PRECISION_K].copy(), nearest.distances[:, DENSITY_K].copy())


def compute_manifold_metrics(
    real: np.ndarray,
    fake: np.ndarray,
    real_radii: Radii | None = None,
    voters: NearestNeighbors | None = None,
) -> dict[str, float]:
    """Return precision, recall (Kynkäänniemi et al., 2019), density, coverage (Naeem et al., 2020).

    Args:
        real: Features (N, d).
        fake: Features (M, d).
        real_radii: `compute_radii(real)`, if it is known.
        voters: Receives each fake's nearest real images, from the same pass over the distances.
    """
    real_radii, fake_radii = real_radii or compute_radii(real), compute_radii(fake)
    is_precise, (is_recalled, is_covered) = (
        np.zeros(len(fake), bool),
        np.zeros((2, len(real)), bool),
    )
    ball_count = 0
    for rows, columns, tile in iterate_distance_tiles(fake, real):
        is_precise[rows] |= (tile <= real_radii.precision[columns]).any(axis=1)
        is_recalled[columns] |= (tile <= fake_radii.precision[rows, None]).any(axis=0)
        is_inside = tile < real_radii.density[columns]
        ball_count += int(np.count_nonzero(is_inside))
        is_covered[columns] |= is_inside.any(axis=0)
        if voters:
            voters.update(rows, columns, tile)
    return {
        "precision": float(is_precise.mean()),
        "recall": float(is_recalled.mean()),
        "density": ball_count / (DENSITY_K * len(fake)),
        "coverage": float(is_covered.mean()),
    }


def find_nearest_neighbors(queries: np.ndarray, features: np.ndarray) -> NearestNeighbors:
    """Return the `VOTER_COUNT` rows of `features` (M, d) nearest to each of `queries` (N, d)."""
    nearest = NearestNeighbors(len(queries), VOTER_COUNT)
    for rows, columns, tile in iterate_distance_tiles(queries, features):
        nearest.update(rows, columns, tile)
    return nearest


def vote_labels(voters: NearestNeighbors, labels: np.ndarray) -> np.ndarray:
    """Return the label (N,) that most of each row's neighbors have. The nearest breaks ties."""
    votes = labels[voters.indices]
    winners = (votes[:, :, None] == votes[:, None, :]).sum(axis=2).argmax(axis=1)
    return np.asarray(votes[np.arange(len(votes)), winners])
