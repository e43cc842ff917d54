"""A registered feature extractor, with its protocol and a disk cache keyed by content."""

import zipfile
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

import numpy as np

from ksd_tf.config.features import FEATURE_EXTRACTORS
from ksd_tf.config.registry import resolve_callable
from ksd_tf.data.image_dataset import ImageDataset, get_chunk_size
from ksd_tf.errors import DataError
from ksd_tf.files import atomic_write, compute_short_hash, get_cache_directory
from ksd_tf.metrics.features.network import CompiledNetwork, Outputs
from ksd_tf.pretrained.weights import INCEPTION_2015, load_weights

MAX_CACHE_BYTES = 4 * 10**9


class Extractor:
    """Turns images into features.

    Args:
        name: A key of `FEATURE_EXTRACTORS`.
        weights_file: A file of weights, in place of the extractor's default ones.

    Attributes:
        protocol: The `features`, `weights` and `resizing` entries of an evaluation's protocol.
        gives_fid: Whether its Fréchet distance is the published FID.

    Raises:
        DownloadError: The default weights are not cached, and could not be downloaded.
    """

    def __init__(self, name: str, weights_file: str | Path | None = None) -> None:
        self._spec = spec = FEATURE_EXTRACTORS[name]
        if spec.load_weights:
            weights, digest = resolve_callable(spec.load_weights)(weights_file)
        else:
            weights, digest = load_weights(None, weights_file) if weights_file else ({}, "none")
        self.protocol = {"features": name, "weights": digest, "resizing": spec.resizing}
        self.gives_fid: bool = name == "inception" and digest == INCEPTION_2015.sha256
        self._network = CompiledNetwork(name, resolve_callable(spec.network), weights)

    def __call__(self, images: np.ndarray | ImageDataset) -> Outputs:
        """Return `features` (N, d), and a classifier's `logits`, for uint8 (N, H, W, C)."""
        batch_size = min(self._spec.batch_size, get_chunk_size(images[:1].shape))
        outputs = self._network(images, batch_size=batch_size, task="Extracting features")
        features, name = outputs.get("features", np.empty(0)), self.protocol["features"]
        if features.ndim != 2:
            raise DataError(f"{name} must return features of shape (B, d); got {features.shape}.")
        if not np.isfinite(features).all():
            raise DataError(f"{name} returned features that are not finite. Check its weights.")
        return outputs

    def extract_cached(self, images: ImageDataset) -> Outputs:
        """Return `self(images)`, from the disk cache if the extractor allows that."""
        if not self._spec.is_cacheable:
            return self(images)
        key = [self.protocol, sha256(images.digests.tobytes()).hexdigest(), images.spec[:2]]
        path = get_cache_directory("features") / f"{compute_short_hash(key, 32)}.npz"
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file) as stored:
                outputs = dict(stored)
            path.touch()
        except OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile:
            outputs = self(images)
            with atomic_write(path) as output_file:
                np.savez(output_file, allow_pickle=False, **outputs)
            _evict_oldest_files(path.parent)
        return outputs


@cache
def get_builtin_extractor() -> Extractor:
    """Return the process's one `builtin` extractor, so that it is traced once."""
    return Extractor("builtin")


def _evict_oldest_files(directory: Path) -> None:
    total_bytes = 0
    with suppress(FileNotFoundError, PermissionError):  # another process may be using the cache
        for path in sorted(directory.glob("*.npz"), key=lambda path: -path.stat().st_mtime):
            total_bytes += path.stat().st_size
            if total_bytes > MAX_CACHE_BYTES:
                path.unlink()
