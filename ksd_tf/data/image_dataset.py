"""A dataset of equally sized images, identified by content."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import Any, Self

import numpy as np

from ksd_tf.config.image_spec import ImageSpec
from ksd_tf.config.preprocessing import DATA_VERSION, LoadConfig
from ksd_tf.data.near_duplicates import find_groups
from ksd_tf.files import atomic_write, compute_short_hash, get_cache_directory
from ksd_tf.progress import iterate_slices

VALIDATION_FRACTION, MAX_VALIDATION_COUNT = 0.05, 1000
BYTES_PER_CHUNK = 2**23


@dataclass(frozen=True)
class ImageDataset:
    """Selected rows of an image array. Indexing gives uint8 (..., height, width, `channels`).

    Attributes:
        store: uint8 (M, H, W, C), usually memory-mapped. Its first `channels` channels are used.
        rows: (N,) indices into `store`.
        digests: (N,) uint64 hashes of the pixels. Opaque or grayscale images hash equally
            whatever number of channels stores them.
        channels: 1, 3 or 4.
        labels: (N,) int32 indices into `class_names`, or None.
        label_origin: Where the labels came from, such as "the column label of train.csv".
        label_error: Why `labels` is None, as a clause.
        skipped: The reason for each file that could not be read.
        preprocessing: The config that loads this dataset again.
        unused_splits: The splits that were not read.
        cropped_fraction: The mean fraction of an image's area that cropping removed.
        source_size: The median (width, height) before resizing.
    """

    store: np.ndarray
    rows: np.ndarray
    digests: np.ndarray
    channels: int
    labels: np.ndarray | None = None
    class_names: tuple[str, ...] = ()
    label_origin: str | None = None
    label_error: str = "it has no labels"
    skipped: Mapping[str, str] = field(default_factory=dict)
    preprocessing: LoadConfig = field(default_factory=LoadConfig)
    unused_splits: tuple[str, ...] = ()
    cropped_fraction: float = 0.0
    source_size: tuple[int, int] | None = None

    @classmethod
    def from_array(cls, store: np.ndarray, rows: np.ndarray | None = None, **fields: Any) -> Self:
        """Hash `store[rows]`. `channels` is the fewest that hold the images, unless in `fields`."""
        rows = np.arange(len(store)) if rows is None else rows
        digests, channels = np.empty(len(rows), np.uint64), 1
        for part in iterate_slices(len(rows), get_chunk_size(store.shape[1:]), "Checking images"):
            indices = rows[part]
            is_consecutive = (np.diff(indices) == 1).all()  # then a slice avoids a copy
            chunk = store[indices[0] : indices[-1] + 1] if is_consecutive else store[indices]
            counts = count_required_channels(chunk := np.ascontiguousarray(chunk)).tolist()
            channels = max(channels, *counts)
            hashes = (
                sha256(image if count == store.shape[-1] else image[..., :count].tobytes()).digest()
                for image, count in zip(chunk, counts, strict=True)
            )
            digests[part] = np.frombuffer(b"".join(hashes), ">u8")[::4]  # the first 8 bytes
        fields.setdefault("channels", channels)
        return cls(store, rows, digests, **fields)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.asarray(self.store[self.rows[index]][..., : self.channels])

    @property
    def spec(self) -> ImageSpec:
        return ImageSpec(self.store.shape[1], self.store.shape[2], self.channels)

    @property
    def resolution(self) -> int | str:
        """An integer if the images are square, else "WIDTHxHEIGHT"."""
        return self.spec.resolution

    def chunks(self, task: str) -> Iterator[np.ndarray]:
        """Yield all images in arrays of bounded size, with a progress bar named `task`."""
        parts = iterate_slices(len(self), get_chunk_size(self.store.shape[1:]), task)
        return (self[part] for part in parts)

    def select(self, index: Any) -> Self:
        """Return the subset at `index`, without reading pixels."""
        labels = None if self.labels is None else self.labels[index]
        return replace(self, rows=self.rows[index], digests=self.digests[index], labels=labels)

    def with_preprocessing(self, **values: Any) -> Self:
        """Return the same images, with `values` replaced in `preprocessing`."""
        return replace(self, preprocessing=self.preprocessing.update(**values))

    def in_content_order(self) -> Self:
        """Return the images in an order that is independent of file names and source order."""
        keys = [self.digests] if self.labels is None else [self.labels, self.digests]
        return self.select(np.lexsort(keys))

    def sample(self, count: int | None = None) -> Self:
        """Return up to `count` images, in a random order that depends only on the content."""
        order = np.random.RandomState(0).permutation(len(self))
        return self.in_content_order().select(order[:count])

    def distinct(self) -> Self:
        """Return one copy of each image, in digest order."""
        return self.select(np.unique(self.digests, return_index=True)[1])

    def group_near_duplicates(self) -> np.ndarray:
        """Return (N,) uint64: for each image, the least digest among it and its near-duplicates."""
        distinct = self.distinct()
        key = compute_short_hash([distinct.fingerprint(), self.spec[:2], DATA_VERSION])
        path = get_cache_directory("near_duplicates") / f"{key}.npy"
        try:
            groups = np.load(path)
        except OSError, ValueError, EOFError:
            groups = find_groups(distinct.chunks("Indexing images"))
            with atomic_write(path) as file:
                np.save(file, groups.astype(np.uint32))
        return np.asarray(distinct.digests[groups][np.searchsorted(distinct.digests, self.digests)])

    def split(self, hold_out: bool = True) -> tuple[Self, Self]:
        """Return the training and validation splits, chosen by hash and in content order.

        Near-duplicates stay in one split. In data version 1, only exact duplicates do.
        """
        ordered = self.in_content_order()
        limit = min(int(VALIDATION_FRACTION * len(self)), MAX_VALIDATION_COUNT) if hold_out else 0
        uses_groups = limit > 0 and self.preprocessing.data_version > 1
        keys = ordered.group_near_duplicates() if uses_groups else ordered.digests
        groups, counts = np.unique(keys, return_counts=True)
        # One repeated image must not fill the split, but a group of typical size is allowed.
        is_small = counts <= max(limit // 10, int(np.median(counts)) if uses_groups else 1)
        is_validation = np.isin(keys, groups[is_small][np.cumsum(counts[is_small]) <= limit])
        return ordered.select(~is_validation), ordered.select(is_validation)

    def fingerprint(self, with_labels: bool = False) -> str:
        """Return a hash of the images, and optionally their labels, in content order."""
        ordered = self.in_content_order()
        content = sha256(ordered.digests.astype("<u8").tobytes())
        if with_labels and ordered.labels is not None:
            content.update(ordered.labels.astype("<i4").tobytes())
        return content.hexdigest()[:16]

    def describe(self) -> list[str]:
        """Return one line for each automatic choice that a user should know about."""
        config, lines = self.preprocessing, []
        if self.unused_splits:
            lines.append(
                f"Split: {config.split}, without {', '.join(self.unused_splits)} "
                "(--split selects others)"
            )
        if config.intensity_window and config.intensity_type:
            low, high = config.intensity_window.split(",")
            lines.append(f"Intensity window: {low} is black and {high} is white")
        if config.pixel_art:
            lines.append("Pixel art: not interpolated (--no-pixel-art turns this off)")
        return lines


def count_required_channels(images: np.ndarray) -> np.ndarray:
    """Return (N,) for uint8 (N, H, W, C): 4 if not opaque, else 3 if not grayscale, else 1."""
    counts = np.ones(len(images), np.int8)
    if images.shape[-1] > 1:
        # The central row identifies most color images, so few are compared in full.
        is_color = _has_color(images[:, images.shape[1] // 2, None])
        is_color[~is_color] = _has_color(images[~is_color])
        counts[is_color] = 3
    if images.shape[-1] == 4:
        counts[images[..., 3].min(axis=(1, 2)) < 255] = 4
    return counts


def _has_color(images: np.ndarray) -> np.ndarray:
    red, green, blue = (images[..., channel] for channel in range(3))
    return np.asarray(((red != green) | (green != blue)).any(axis=(1, 2)))


def get_chunk_size(shape: tuple[int, ...]) -> int:
    """Return how many uint8 images of `shape` to hold in memory at once."""
    return max(BYTES_PER_CHUNK // int(np.prod(shape)), 1)
