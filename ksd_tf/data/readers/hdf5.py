"""An HDF5 file of named arrays. Data that it keeps in other files is never read."""

from pathlib import Path
from typing import Any

import h5py

from ksd_tf.config.preprocessing import LoadConfig
from ksd_tf.data.image_dataset import ImageDataset
from ksd_tf.data.labels import format_names
from ksd_tf.data.limits import require_bounded_expansion
from ksd_tf.data.named_arrays import load_named_arrays
from ksd_tf.errors import DataError


class Hdf5Array:
    """An HDF5 dataset whose storage and size are checked before it is read."""

    def __init__(self, dataset: Any, path: Path) -> None:
        self._dataset, self._path = dataset, path
        self.shape, self.dtype, self.chunks = dataset.shape or (), dataset.dtype, dataset.chunks

    def __getitem__(self, index: Any) -> Any:
        require_bounded_expansion(self._path, self._dataset.nbytes, self._path.stat().st_size)
        return self._dataset[index]


def read_hdf5(path: Path, config: LoadConfig) -> ImageDataset:
    """Read the HDF5 file `path`. An array's key is its path in the file."""
    arrays: dict[str, Hdf5Array] = {}
    external_keys: list[str] = []

    def visit_link(key: str, link: Any) -> None:
        # A soft link's target is visited under its own name, and could pass an external link.
        if isinstance(link, h5py.ExternalLink):
            external_keys.append(key)
        elif isinstance(link, h5py.HardLink) and isinstance(item := file[key], h5py.Dataset):
            if item.is_virtual or item.external:
                external_keys.append(key)
            else:
                arrays[key] = Hdf5Array(item, path)

    try:
        with h5py.File(path, "r") as file:
            file.visititems_links(visit_link)
            return load_named_arrays(arrays, config, str(path))
    except DataError as error:
        if not external_keys:
            raise
        raise DataError(
            f"{error} The data of {format_names(external_keys)} is in other files, which are not "
            "followed. Copy it into this one."
        ) from None
    except (OSError, RuntimeError, KeyError, TypeError) as error:
        raise DataError(f"Cannot read {path} as HDF5: {error}") from None
