"""Read the .npy and .npz files that users pass to `sample` and `project`."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from ksd_tf.errors import DataError

MAX_ARRAY_BYTES = 2**30


def read_array_file(path: Path, key: str, *optional_keys: str) -> dict[str, np.ndarray]:
    """Read arrays by name, without unpickling. An .npy file's only array has the name `key`."""
    if not path.is_file():
        raise DataError(f"No such file: {path}")
    try:
        stored = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(stored, np.ndarray):
            _check_size(path, key, stored.nbytes)
            return {key: np.array(stored)}
        with stored:
            if key not in stored:
                names = ", ".join(stored.files[:10]) or "nothing"
                raise DataError(f"{path} has no `{key}` array; it has {names}.")
            keys = [name for name in (key, *optional_keys) if name in stored]
            for name in keys:
                _check_size(path, name, stored.zip.getinfo(f"{name}.npy").file_size)
            return {name: stored[name] for name in keys}
    except DataError:
        raise
    except KeyError, ValueError, EOFError, zipfile.BadZipFile, zlib.error:
        raise DataError(
            f"{path} is not a valid .npy or .npz file of numbers. Pickled objects are never loaded."
        ) from None


def _check_size(path: Path, key: str, byte_count: int) -> None:
    if byte_count > MAX_ARRAY_BYTES:
        raise DataError(f"{path}: `{key}` has {byte_count:,} bytes; the limit is 1 GiB.")
