"""Read a state dict in PyTorch's format from before version 1.6, without PyTorch.

The file is a pickle. Callers check its SHA-256 first, and only tensor types are admitted here.
"""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import numpy as np

STORAGE_TYPES = {"FloatStorage": np.dtype("<f4"), "LongStorage": np.dtype("<i8")}


class _TensorUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], storages: dict[str, np.ndarray]) -> None:
        super().__init__(file)
        self._storages = storages

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return _create_view
            case "torch", _ if name in STORAGE_TYPES:
                return STORAGE_TYPES[name]
        raise pickle.UnpicklingError(f"{module}.{name} is not a tensor type")

    def persistent_load(self, persistent_id: Any) -> np.ndarray:
        _, dtype, key, _, count, *_ = persistent_id
        return self._storages.setdefault(key, np.empty(count, dtype))


def _create_view(
    storage: np.ndarray, offset: int, shape: Any, strides: Any, *_: object
) -> np.ndarray:
    item_size = storage.itemsize
    return np.ndarray(
        shape, storage.dtype, storage, offset * item_size, [s * item_size for s in strides]
    )


def read_state_dict(path: Path) -> dict[str, np.ndarray]:
    """Return the tensors in `path` by name. Any other pickled type raises `UnpicklingError`."""
    storages: dict[str, np.ndarray] = {}
    with path.open("rb") as file:
        # Five pickles (magic number, version, platform, tensors, storage keys), then raw bytes.
        *_, tensors, keys = (_TensorUnpickler(file, storages).load() for _ in range(5))
        for key in keys:
            file.read(8)  # the length, which is already known
            file.readinto(storages[key].data)
    return dict(tensors)
