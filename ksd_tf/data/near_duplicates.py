"""Grouping of near-duplicate images: recompressed, resized or brightened copies.

An image's descriptor is the low spatial frequencies of its luma, without the mean and at unit
length, so brightness and contrast cancel. Candidates come from the leaves of random projection
trees, which takes O(N log N) time. Two images are near-duplicates if their descriptors are almost
equal, or if they are close and far closer than either is to its other neighbors. The second test
keeps similar images of a uniform dataset, such as digits or X-rays, apart.

Every matrix product is of small integers and is exact, so all machines find the same groups.
Validation splits depend on them: changing this module requires a new `DATA_VERSION`.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from ksd_tf.image_grid import composite_alpha
from ksd_tf.progress import track

FREQUENCY_COUNT, BASIS_SCALE = 10, 64
DESCRIPTOR_NORM = 1024  # products stay far below 2**24, up to which float32 is exact
LUMA_WEIGHTS = np.array([5, 9, 2], np.float32)
MIN_CONTRAST = 1.0  # gray levels, root mean square; flatter images have no descriptor
TREE_COUNT, LEAF_SIZE = 8, 256
NEIGHBOR_RANK = 10
# Distances between unit descriptors, and the ratio to the distance of the 10th neighbor.
EQUAL_DISTANCE, MAX_DISTANCE, MAX_RATIO = 0.08, 0.4, 0.4


def compute_descriptors(images: np.ndarray) -> np.ndarray:
    """Return int16 (N, 99) for uint8 (N, H, W, C). A flat image gives zeros."""
    images = composite_alpha(images)
    _, height, width, channels = images.shape
    weights = LUMA_WEIGHTS if channels == 3 else LUMA_WEIGHTS.sum(keepdims=True)
    luma = (images.reshape(-1, channels).astype(np.float32) @ weights).reshape(-1, height, width)
    rows, columns = _create_cosine_basis(height), _create_cosine_basis(width)
    luma -= np.rint(luma.mean(axis=(1, 2), keepdims=True, dtype=np.float64)).astype(np.float32)
    if 255 * weights.sum() * BASIS_SCALE * width < 2**24:
        columns = columns.astype(np.float32)  # still exact, and twice as fast
    spectra = rows @ (luma.reshape(-1, width) @ columns.T).reshape(len(luma), height, -1)
    spectra = np.rint(spectra.reshape(len(luma), -1)[:, 1:] / (height * width))
    norms = np.sqrt(np.square(spectra).sum(axis=1, keepdims=True))
    is_flat = norms < MIN_CONTRAST * weights.sum() * BASIS_SCALE**2 / 2
    # Spectra fall with frequency. Without this weight, any two gradients would look alike.
    frequencies = np.add.outer(*[np.arange(FREQUENCY_COUNT)] * 2).reshape(-1)[1:]
    spectra = np.rint(spectra * np.sqrt(frequencies))
    norms = np.sqrt(np.square(spectra).sum(axis=1, keepdims=True))
    return np.rint(spectra * DESCRIPTOR_NORM / np.where(is_flat, np.inf, norms)).astype(np.int16)


def find_groups(chunks: Iterable[np.ndarray]) -> np.ndarray:
    """Group distinct images.

    Args:
        chunks: uint8 (n, H, W, C) arrays, with N images in all.

    Returns:
        (N,): for each image, the lowest index in its group.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    descriptors = np.concat([compute_descriptors(chunk) for chunk in chunks])
    count = len(descriptors)
    first, second = _find_pairs(descriptors)
    graph = coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    components = connected_components(graph, directed=False)[1]
    return np.unique(components, return_index=True)[1][components]


def _find_pairs(descriptors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of near-duplicate pairs, enough of them to connect each group."""
    indices = np.flatnonzero(descriptors.any(axis=1))
    max_square, equal_square = ((d * DESCRIPTOR_NORM) ** 2 for d in (MAX_DISTANCE, EQUAL_DISTANCE))
    neighbor_squares = np.full(len(descriptors), np.inf, np.float32)
    candidates = [(indices[:0], indices[:0], neighbor_squares[:0])]
    tree_count = TREE_COUNT if len(indices) > LEAF_SIZE else min(len(indices), 1)
    for seed in track(range(tree_count), tree_count, "Finding near-duplicates"):
        for leaf in _iterate_leaves(descriptors, indices, np.random.RandomState(seed)):
            x = descriptors[leaf].astype(np.float32)
            squares = x @ (-2 * x.T)
            norms = np.diagonal(squares) / -2
            squares += norms
            squares += norms[:, None]
            np.fill_diagonal(squares, np.inf)
            rows = np.flatnonzero(squares.min(axis=1) <= max_square)
            squares = squares[rows]
            rank = max(min(NEIGHBOR_RANK, len(leaf) - 1) - 1, 0)
            # A leaf's neighbor is no closer than the true one, so keep the least over the trees.
            ranked = np.partition(squares, rank)[:, rank]
            neighbor_squares[leaf[rows]] = np.minimum(neighbor_squares[leaf[rows]], ranked)
            is_close = squares <= np.minimum(MAX_RATIO**2 * ranked, max_square)[:, None]
            # In a large group, a link to its first member and the nearest one is enough.
            is_equal = squares <= equal_square
            for columns in (is_equal.argmax(axis=1), squares.argmin(axis=1)):
                is_close[np.arange(len(rows)), columns] |= is_equal[np.arange(len(rows)), columns]
            row, column = np.nonzero(is_close)
            candidates.append((leaf[rows[row]], leaf[column], squares[row, column]))
    first, second, squares = map(np.concat, zip(*candidates, strict=True))
    scale = np.minimum(neighbor_squares[first], neighbor_squares[second])
    is_pair = squares <= np.maximum(MAX_RATIO**2 * scale, equal_square)
    return first[is_pair], second[is_pair]


def _iterate_leaves(
    descriptors: np.ndarray, indices: np.ndarray, rng: np.random.RandomState
) -> Iterator[np.ndarray]:
    """Split `indices` at the median of random projections, down to at most `LEAF_SIZE`."""
    depth = max(len(indices) - 1, 0) // LEAF_SIZE
    directions = rng.randint(-1, 2, (descriptors.shape[1], depth.bit_length())).astype(np.float32)
    blocks = np.array_split(descriptors, len(descriptors) // 4096 + 1)
    projections = np.concat([block.astype(np.float32) @ directions for block in blocks])
    leaves = [indices]
    for values in projections.T:
        ordered = (leaf[np.argsort(values[leaf], kind="stable")] for leaf in leaves)
        leaves = [half for leaf in ordered for half in np.array_split(leaf, 2)]
    yield from leaves


def _create_cosine_basis(size: int) -> np.ndarray:
    """Return the first DCT-II basis vectors as float64 integers of up to `BASIS_SCALE`."""
    angles = np.pi * np.outer(np.arange(FREQUENCY_COUNT), np.arange(size) + 0.5) / size
    basis = np.rint(BASIS_SCALE * np.cos(angles))
    basis[0] = round(BASIS_SCALE / 2**0.5)  # for the same norm as the others
    return np.asarray(basis)
