"""Find samples that copy a training image: exact, flipped, slightly shifted or recompressed.

Images are compared by the low spatial frequencies of their luma, which compression preserves, at
every small shift and both orientations. A sample's `ratio` is its distance to the nearest training
image, divided by the lesser of its distance to the NEIGHBOR_RANK-th nearest and that image's
contrast. So neither common nor plain images are taken for copies.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from ksd_tf.data.image_dataset import ImageDataset, get_chunk_size
from ksd_tf.errors import DataError
from ksd_tf.image_grid import composite_alpha
from ksd_tf.progress import iterate_slices

MAX_SHIFT, FREQUENCY_COUNT, NEIGHBOR_RANK = 2, 10, 10
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
MAX_FALSE_POSITIVE_RATE, CONFIDENCE = 0.01, 0.95
CALIBRATION_COUNT, MAX_THRESHOLD = 1000, 0.6
MIN_IMAGE_COUNT = 2 * NEIGHBOR_RANK
IDENTICAL_DISTANCE = 0.5  # gray levels, root mean square
# Two real images are versions of one if their `ratio`, at equal brightness and contrast, is lower.
DUPLICATE_RATIO = 0.2
# Training images are versions of one if they differ by less than this fraction of their contrast.
DUPLICATE_RESIDUAL = 0.08
# A search at a few shifts and frequencies selects the candidates that are compared in full.
CANDIDATE_COUNT, COARSE_FREQUENCY_COUNT, COARSE_SHIFTS = 96, 6, (-1.3, 0, 1.3)
QUERIES_PER_TILE, INDEX_ROWS_PER_TILE = 16, 512  # so that their products stay in the CPU's cache
EVEN, ODD, FLIP_SIGNS = 0, 1, np.array([[1], [-1]], np.float32)


class Matches(NamedTuple):
    """Each query's nearest training image. Every field has shape (N,)."""

    source: np.ndarray  # its index in the training set
    distance: np.ndarray  # in gray levels, root mean square
    ratio: np.ndarray


@dataclass(frozen=True)
class Calibration:
    """The threshold on `Matches.ratio`, and its evidence. The field names are stored.

    Attributes:
        threshold: A sample with a lower ratio is flagged.
        held_out: How many validation images set it.
        leave_one_out: How many training images set it, each matched against the others.
        false_alarm_bound: Upper 95% confidence bound on the false positive rate.
    """

    threshold: float
    held_out: int
    leave_one_out: int
    false_alarm_bound: float

    def flag_matches(self, matches: Matches) -> np.ndarray:
        """Return a boolean (N,) mask of the matches that are copies."""
        is_identical = matches.distance <= IDENTICAL_DISTANCE
        return np.asarray((matches.ratio < self.threshold) | is_identical)


class NearDuplicateDetector:
    """An index of the training images' low frequencies.

    Args:
        train: The training images, of any shape. RGBA images are composited over white.
    """

    def __init__(self, train: ImageDataset) -> None:
        self._train = train
        self._distinct_indices = np.unique(train.digests, return_index=True)[1]
        size, shifts = train.spec[:2], range(-MAX_SHIFT, MAX_SHIFT + 1)
        self._bases = [_create_cosine_bases(n, shifts, FREQUENCY_COUNT) for n in size]
        self._coarse_bases = [
            _create_cosine_bases(n, COARSE_SHIFTS, COARSE_FREQUENCY_COUNT) for n in size
        ]
        centered = [bases[[MAX_SHIFT]] for bases in self._bases]
        self._batch_size = min(get_chunk_size(train.spec) // 8 + 1, 256)
        self._spectra = np.concat(
            [
                _compute_spectra(_compute_luma(train[self._distinct_indices[part]]), centered)[:, 0]
                for part in iterate_slices(
                    len(self._distinct_indices), self._batch_size, "Indexing"
                )
            ]
        )
        grid = self._spectra.reshape(-1, 2, FREQUENCY_COUNT, FREQUENCY_COUNT // 2)
        coarse = grid[..., :COARSE_FREQUENCY_COUNT, : COARSE_FREQUENCY_COUNT // 2]
        coarse = coarse.reshape(len(grid), 2, -1)
        # Two more columns make the even part's product subtract both halved squared norms.
        half_norms = _compute_squared_norms(coarse) / 2
        self._coarse_even = np.column_stack(
            [coarse[:, EVEN], np.ones_like(half_norms), -half_norms]
        )
        self._coarse_odd = coarse[:, ODD].copy()

    def match(self, samples: np.ndarray | ImageDataset) -> Matches:
        """Find the nearest training image for each of `samples`, uint8 (N, H, W, C)."""
        return self._match(samples)

    def calibrate(self, validation: ImageDataset | None) -> Calibration:
        """Set the threshold from real images: `validation` first, then training images."""
        distinct_count = len(self._distinct_indices)
        if distinct_count < MIN_IMAGE_COUNT:
            raise DataError(
                f"An audit needs at least {MIN_IMAGE_COUNT} different training images; "
                f"got {distinct_count}."
            )
        ratios = np.empty(0)
        if validation:
            ratios = self._compute_null_ratios(validation.distinct().sample(CALIBRATION_COUNT))
        validation_count = len(ratios)
        if validation_count < CALIBRATION_COUNT:
            # Digest order is random. Each image is a duplicate of itself, so it is left out.
            indices = self._distinct_indices[: CALIBRATION_COUNT - validation_count]
            ratios = np.concat([ratios, self._compute_null_ratios(self._train.select(indices))])
        ratios = np.sort(ratios)
        bounds = compute_rate_upper_bound(np.arange(len(ratios)), len(ratios))
        # Half the allowed count, so that the bound also holds when measured on other images.
        allowed_count = int(np.sum(bounds <= MAX_FALSE_POSITIVE_RATE)) // 2
        threshold = min([*ratios[allowed_count : allowed_count + 1], MAX_THRESHOLD])
        bound = bounds[np.sum(ratios < threshold)] if len(ratios) else 1.0
        training_count = len(ratios) - validation_count
        return Calibration(float(threshold), validation_count, training_count, float(bound))

    def _compute_null_ratios(self, images: ImageDataset) -> np.ndarray:
        """Return the ratios that real `images` would have if the index held no version of them."""
        ratios = self._match(images, skip_duplicates=True).ratio
        # A lower ratio is a further version, which the skipped ones hid by shrinking the scale.
        return np.asarray(ratios[np.isfinite(ratios) & (ratios >= DUPLICATE_RATIO)])

    def _match(self, images: np.ndarray | ImageDataset, skip_duplicates: bool = False) -> Matches:
        """With `skip_duplicates`, match each image with the nearest that is no version of it."""
        parts, batch_size = [], min(self._batch_size, QUERIES_PER_TILE)
        for part in iterate_slices(len(images), batch_size, "Looking for copies"):
            luma = _compute_luma(images[part])
            candidates = self._select_candidates(_compute_spectra(luma, self._coarse_bases))
            training = self._spectra[candidates]
            queries = _align_queries(_compute_spectra(luma, self._bases), training)
            x, y = (spectra.reshape(*candidates.shape, -1) for spectra in (queries, training))
            distances = np.linalg.norm(x - y, axis=-1)
            if skip_duplicates:
                distances[_find_duplicates(x, y, distances)] = np.inf
            rows, nearest = np.arange(len(x)), distances.argmin(axis=1)
            distance, source = distances[rows, nearest], candidates[rows, nearest]
            ratio = distance / _compute_scale(y, distances)
            parts.append((self._distinct_indices[source], distance, ratio))
        return Matches(*map(np.concat, zip(*parts, strict=True)))

    def _select_candidates(self, queries: np.ndarray) -> np.ndarray:
        """Return (N, K) rows of the index that are near coarse spectra (N, shifts, 2, d)."""
        query_count, shift_count = queries.shape[:2]
        row_count = len(self._spectra)
        if row_count <= CANDIDATE_COUNT:
            return np.tile(np.arange(row_count), (query_count, 1))
        queries = queries.swapaxes(0, 1).reshape(-1, *queries.shape[2:])
        half_norms = _compute_squared_norms(queries) / 2
        even = np.column_stack([queries[:, EVEN], -half_norms, np.ones_like(half_norms)])
        similarities = np.empty((query_count, row_count), np.float32)  # -|x - y|² / 2
        for start in range(0, row_count, INDEX_ROWS_PER_TILE):
            part = slice(start, start + INDEX_ROWS_PER_TILE)
            # A flip only changes the sign of the odd part, so one product serves for both.
            tile = queries[:, ODD] @ self._coarse_odd[part].T
            np.abs(tile, out=tile)
            tile += even @ self._coarse_even[part].T
            tile.reshape(shift_count, query_count, -1).max(axis=0, out=similarities[:, part])
        return np.argpartition(similarities, -CANDIDATE_COUNT)[:, -CANDIDATE_COUNT:]


def compute_rate_upper_bound(event_counts: np.ndarray, trial_count: int) -> np.ndarray:
    """Return the one-sided Clopper-Pearson bound on a rate, at `CONFIDENCE`."""
    return np.asarray(special.betaincinv(event_counts + 1, trial_count - event_counts, CONFIDENCE))


def _align_queries(queries: np.ndarray, training: np.ndarray) -> np.ndarray:
    """Return (N, K, 2, d): each query (N, shifts, 2, d) shifted and flipped onto (N, K, 2, d)."""
    even, odd = (training[:, :, part] @ queries[:, :, part].mT for part in (EVEN, ODD))
    similarities = even + np.abs(odd) - _compute_squared_norms(queries)[:, None] / 2
    shifts = similarities.argmax(axis=2)
    aligned = queries[np.arange(len(queries))[:, None], shifts]
    aligned[np.take_along_axis(odd, shifts[..., None], axis=2)[..., 0] < 0] *= FLIP_SIGNS
    return aligned


def _compute_scale(training: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Return (N,) denominators of `ratio`, from candidates (N, K, d) and their distances (N, K)."""
    nearest = training[np.arange(len(training)), distances.argmin(axis=1)]
    # Many versions of one training image do not make it a common image.
    is_version = _compute_residuals(nearest[:, None], training) < DUPLICATE_RESIDUAL
    others = np.sort(np.where(is_version, np.inf, distances), axis=1)
    neighbor_distance = others[:, min(NEIGHBOR_RANK - 2, others.shape[1] - 1)]
    contrast = np.linalg.norm(nearest[:, 1:], axis=1)
    return np.asarray(np.minimum(neighbor_distance, contrast).clip(IDENTICAL_DISTANCE))


def _find_duplicates(
    queries: np.ndarray, training: np.ndarray, distances: np.ndarray
) -> np.ndarray:
    """Return an (N, K) mask of the aligned pairs (N, K, d) that are versions of one image."""
    residuals = _compute_residuals(queries, training) * np.linalg.norm(queries[..., 1:], axis=-1)
    limit = DUPLICATE_RATIO * _compute_scale(training, distances)[:, None]
    return np.asarray(
        (np.minimum(residuals, distances) < limit) | (distances <= IDENTICAL_DISTANCE)
    )


def _compute_residuals(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the distance between spectra (..., d), at zero mean and unit contrast."""
    x, y = x[..., 1:], y[..., 1:]
    norms = np.sqrt(np.vecdot(x, x) * np.vecdot(y, y)).clip(IDENTICAL_DISTANCE**2)
    return np.asarray(np.sqrt((2 - 2 * np.vecdot(x, y) / norms).clip(0)))


def _compute_squared_norms(spectra: np.ndarray) -> np.ndarray:
    return np.asarray(np.vecdot(spectra, spectra).sum(axis=-1))


def _create_cosine_bases(size: int, shifts: Sequence[float], frequency_count: int) -> np.ndarray:
    """Return (shifts, frequencies, size): DCT bases of the window that every shift keeps."""
    window = size - 2 * MAX_SHIFT
    cosines = np.cos(np.pi * np.outer(np.arange(frequency_count), np.arange(window) + 0.5) / window)
    cosines /= np.linalg.norm(cosines, axis=1, keepdims=True) * np.sqrt(window)
    # Linear interpolation, which is a plain offset for a whole number of pixels.
    positions = np.arange(window)[:, None] + MAX_SHIFT + np.reshape(shifts, (-1, 1, 1))
    return np.asarray(cosines @ (1 - np.abs(positions - np.arange(size))).clip(0), np.float32)


def _compute_luma(images: np.ndarray) -> np.ndarray:
    """Return float32 (N, H, W), centered on mid-gray."""
    pixels = composite_alpha(images).astype(np.float32)
    luma = pixels.reshape(-1, 3) @ LUMA_WEIGHTS if pixels.shape[-1] == 3 else pixels
    return np.asarray(luma.reshape(images.shape[:3]) - 128)


def _compute_spectra(luma: np.ndarray, bases: list[np.ndarray]) -> np.ndarray:
    """Return DCT coefficients (N, shifts², 2, frequencies² / 2) for row and column `bases`.

    The third axis separates the even horizontal frequencies from the odd ones.
    """
    shift_count, frequency_count = bases[0].shape[:2]
    vertical, horizontal = (basis.reshape(-1, basis.shape[-1]) for basis in bases)
    spectra = vertical @ (luma.reshape(-1, luma.shape[2]) @ horizontal.T).reshape(
        *luma.shape[:2], -1
    )
    grid = spectra.reshape(-1, shift_count, frequency_count, shift_count, frequency_count // 2, 2)
    return grid.transpose(0, 1, 3, 5, 2, 4).reshape(len(luma), shift_count**2, 2, -1)
