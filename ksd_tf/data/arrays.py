"""uint8 image arrays on disk: temporary stores, channel selection and .npz output."""

import tempfile
import zipfile
from collections.abc import Iterable
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ksd_tf.config.preprocessing import LoadConfig
from ksd_tf.data.image_dataset import ImageDataset
from ksd_tf.data.limits import require_disk_space
from ksd_tf.data.preprocessing import has_transparency
from ksd_tf.files import atomic_write, get_cache_directory
from ksd_tf.image_grid import convert_channels

MIN_TRANSPARENT_IMAGES = 0.1  # fraction of a dataset; a stray logo does not make photos RGBA


def create_dataset(
    store: np.ndarray, rows: np.ndarray | None, config: LoadConfig, **fields: Any
) -> ImageDataset:
    """Return the dataset of the resized images `store[rows]`, with the channels of `config`.

    Args:
        store: uint8 (M, H, W, C).
        rows: Indices into `store`, or None for all.
        config: The resolved config.
        **fields: Other fields of `ImageDataset`.
    """
    dataset = ImageDataset.from_array(store, rows, preprocessing=config, **fields)
    channels = dataset.channels if config.channels == "auto" else config.channels
    if config.channels == "auto" and channels == 4:
        count = sum(has_transparency(chunk).sum() for chunk in dataset.chunks("Checking alpha"))
        channels = 4 if count >= MIN_TRANSPARENT_IMAGES * len(dataset) else 3
    if dataset.channels <= channels <= store.shape[-1]:
        return replace(dataset, channels=channels)
    chunks = (convert_channels(chunk, channels) for chunk in dataset.chunks("Converting"))
    store = write_temporary_memmap(chunks, (len(dataset), *store.shape[1:3], channels))
    return create_dataset(store, None, config, **fields)


def write_temporary_memmap(chunks: Iterable[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Concatenate uint8 `chunks` into a read-only array of `shape` in a temporary file."""
    directory = get_cache_directory("scratch")
    require_disk_space(directory, prod(shape))
    with tempfile.TemporaryFile(dir=directory) as file:
        file.writelines(np.ascontiguousarray(chunk).data for chunk in chunks)
        file.flush()
        return np.memmap(file, np.uint8, "r", shape=shape)


def save_npz(path: Path, count: int, chunks: Iterable[np.ndarray], **arrays: Any) -> None:
    """Write an .npz file atomically, with one chunk in memory at a time.

    Args:
        path: The file.
        count: The total number of images.
        chunks: uint8 (n, H, W, C) arrays, which become `images`.
        **arrays: Other arrays by key. None is omitted.
    """
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        with archive.open("images.npy", "w", force_zip64=True) as member:
            for index, chunk in enumerate(chunks):
                if not index:
                    shape = (count, *chunk.shape[1:])
                    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_1_0(member, header)
                member.write(chunk.tobytes())
        for name, array in arrays.items():
            if array is not None:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
