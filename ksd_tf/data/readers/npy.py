"""A NumPy .npy file of images, with optional labels in another beside it."""

import tokenize
from pathlib import Path

import numpy as np

from ksd_tf.config.preprocessing import LoadConfig
from ksd_tf.data.image_dataset import ImageDataset
from ksd_tf.data.labels import NO_LABELS
from ksd_tf.data.named_arrays import load_named_arrays
from ksd_tf.errors import DataError

HEADER_ERRORS = (ValueError, EOFError, SyntaxError, TypeError, tokenize.TokenError)


def read_npy(path: Path, config: LoadConfig) -> ImageDataset | np.ndarray:
    """Read `path`. `config.label_source` may name an .npy file of labels, relative to it."""
    if config.label_source in (None, NO_LABELS):
        return _map_array(path)
    arrays = {"images": _map_array(path), "labels": _map_array(path.parent / config.label_source)}
    dataset = load_named_arrays(arrays, config.update(label_source=None), str(path))
    return dataset.with_preprocessing(label_source=config.label_source)


def _map_array(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, "r")
    except FileNotFoundError:
        raise DataError(f"No such file: {path}") from None
    except HEADER_ERRORS as error:
        raise DataError(
            f"{path} is corrupt, or holds Python objects, which are never unpickled. "
            f"Expected a plain array. ({error})"
        ) from None
