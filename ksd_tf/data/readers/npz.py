"""A NumPy .npz file of named arrays."""

import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np

from ksd_tf.config.preprocessing import LoadConfig
from ksd_tf.data.image_dataset import ImageDataset
from ksd_tf.data.named_arrays import load_named_arrays
from ksd_tf.data.readers.npy import HEADER_ERRORS
from ksd_tf.data.readers.zip_archive import open_zip
from ksd_tf.errors import DataError
from ksd_tf.files import get_cache_directory

VERSION_1_KEYS = ("images", "labels", "class_names")


class NpzArray:
    """A member of an .npz file. It is decompressed on first use, to a file and not to memory."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self._archive, self._name = archive, name
        with self._open_data():
            pass

    def __getitem__(self, index: Any) -> Any:
        return self.temporary_copy[index]

    @cached_property
    def temporary_copy(self) -> np.ndarray:
        with (
            self._open_data() as member,
            tempfile.TemporaryFile(dir=get_cache_directory("scratch")) as file,
        ):
            if self.dtype.hasobject:
                raise ValueError("its type is object")
            shutil.copyfileobj(member, file, 2**20)
            file.flush()
            order: Any = "F" if self._is_fortran_order else "C"
            return np.memmap(file, self.dtype, "r", shape=self.shape or (1,), order=order)

    @contextmanager
    def _open_data(self) -> Iterator[IO[bytes]]:
        """Open the member and read its header."""
        try:
            with self._archive.open(self._name) as member:
                is_version_1 = np.lib.format.read_magic(member) == (1, 0)
                read_header = (
                    np.lib.format.read_array_header_1_0
                    if is_version_1
                    else np.lib.format.read_array_header_2_0
                )
                self.shape, self._is_fortran_order, self.dtype = read_header(member)
                yield member
        except (*HEADER_ERRORS, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise DataError(
                f"{self._archive.filename}: {self._name} is corrupt, or holds Python objects, "
                f"which are never unpickled. Expected a plain array. ({error})"
            ) from None


def read_npz(path: Path, config: LoadConfig) -> ImageDataset:
    """Read the .npz file `path`."""
    with open_zip(path) as archive:
        names = {name[:-4]: name for name in archive.namelist() if name.endswith(".npy")}
        if config.data_version == 1:
            names = {key: name for key, name in names.items() if key in VERSION_1_KEYS}
            config = config.update(array_layout="NHWC")
        arrays = {key: NpzArray(archive, name) for key, name in names.items()}
        return load_named_arrays(arrays, config, str(path))
