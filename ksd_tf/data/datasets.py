"""The entry point of the package: from a path, a name or an array to an `ImageDataset`."""

import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from ksd_tf.config.image_spec import ImageSpec
from ksd_tf.config.preprocessing import LoadConfig, PreprocessingConfig, SelectionConfig
from ksd_tf.config.registry import resolve_callable
from ksd_tf.data.array_images import Array
from ksd_tf.data.image_dataset import ImageDataset
from ksd_tf.data.listing import create_file_entry
from ksd_tf.data.named_arrays import load_named_arrays
from ksd_tf.data.readers import READERS, find_reader
from ksd_tf.data.readers.digits import read_digits
from ksd_tf.errors import DataError
from ksd_tf.files import atomic_write
from ksd_tf.image_grid import convert_channels
from ksd_tf.runtime.process import load_tensorflow

type DatasetLike = (
    str
    | Path
    | np.ndarray
    | tuple[np.ndarray, np.ndarray]
    | Mapping[str, np.ndarray]
    | DatasetSource
)

log = logging.getLogger(__name__)
TFDS_NAME = re.compile(r"[a-z]\w*(/[\w.-]+)?(:[\d.*]+)?")
# Datasets in which a horizontally flipped image is as likely as the original.
PHOTO_SETS = {"cifar10", "cifar100", "celeb_a", "stl10", "oxford_flowers102", "tf_flowers"}


@dataclass(frozen=True)
class DatasetSource:
    """A dataset that has been located, and not yet loaded.

    Attributes:
        name: An absolute path, a dataset's name, or "array-" and a hash of `arrays`.
        path: The file or directory, if it is one.
        arrays: The arrays by key, if it is in memory.
    """

    name: str
    path: Path | None = None
    arrays: Mapping[str, np.ndarray] | None = field(default=None, compare=False, repr=False)

    @property
    def is_tfds(self) -> bool:
        return self.path is None and self.arrays is None and self.name != "digits"

    @property
    def label(self) -> str:
        """The name without any local directories."""
        return self.path.name if self.path else self.name

    def load(self, preprocessing: PreprocessingConfig) -> ImageDataset:
        """Read the images and labels. The result's `preprocessing` loads them again unchanged.

        Raises:
            DataError: If the images cannot be read, or their layout is ambiguous.
        """
        config = preprocessing.preprocessing()
        if self.arrays is not None:
            return load_named_arrays(self.arrays, config, "the dataset")
        if self.is_tfds:
            load_tensorflow()
            from ksd_tf.data.readers.tfds import read_tfds

            return read_tfds(self.name, config)
        if self.path is None:
            return read_digits(config)
        reader = READERS["directory"] if self.path.is_dir() else find_reader(self.path)
        assert reader  # checked by `locate_dataset`
        result = resolve_callable(reader.read)(self.path, config)
        if isinstance(result, ImageDataset):
            return result
        return load_named_arrays(_name_arrays(result), config, self.name)

    def load_for_run(
        self,
        preprocessing: LoadConfig,
        fingerprint: str,
        with_labels: bool,
        selection: SelectionConfig | None = None,
    ) -> tuple[ImageDataset, bool]:
        """Load a run's training data, or other images that are to be compared with the run.

        Args:
            preprocessing: The run's config.
            fingerprint: That of the run's training data.
            with_labels: Whether `fingerprint` covers the labels.
            selection: The splits and arrays to read, if not the run's.

        Returns:
            The dataset, and whether it is the run's training data. If so, it is labeled and split
            as the run's was.
        """
        fields = set(SelectionConfig.model_fields)
        is_selected = selection and selection.model_dump(include=fields, exclude_none=True)
        other_config = preprocessing.for_other_dataset(selection)
        if other_config != preprocessing and not is_selected:
            try:
                dataset = self.load(preprocessing)
                if dataset.fingerprint(with_labels) == fingerprint:
                    return dataset, True
            except DataError as error:  # other images need not have the run's splits or keys
                log.debug(f"{self.label} is not the run's dataset: {error}")
        dataset = self.load(other_config)
        if dataset.fingerprint(with_labels) != fingerprint:
            return dataset, False
        return dataset.with_preprocessing(data_version=preprocessing.data_version), True

    def save(self, path: Path) -> DatasetSource:
        """Write an in-memory dataset to the .npz file `path`, and return that file's source."""
        assert self.arrays is not None
        with atomic_write(path) as file:
            np.savez(file, allow_pickle=False, **self.arrays)
        return locate_dataset(path)


def locate_dataset(source: DatasetLike) -> DatasetSource:
    """Return what `source` refers to, without loading it.

    Args:
        source: A path, `"digits"`, a TFDS name, an image array, `(images, labels)`, or a dict of
            arrays as in an .npz file. An existing path takes precedence over a name.

    Raises:
        DataError: If a path does not exist, or no reader is registered for it.
    """
    if isinstance(source, DatasetSource):
        return source
    if not isinstance(source, str | os.PathLike):
        return _locate_arrays(source)
    name, path = os.fspath(source), Path(source).expanduser()
    if name and path.exists():
        # A link into a download cache may have a target without a suffix.
        resolved = path.resolve()
        if not (resolved.is_dir() or find_reader(resolved)):
            resolved = path.absolute().parent.resolve() / path.name
        if not (resolved.is_dir() or find_reader(resolved)):
            suffixes = ", ".join(suffix for spec in READERS.values() for suffix in spec.suffixes)
            raise DataError(
                f"{name} is not a directory, and no reader is registered for it. Expected one of "
                f"{suffixes}. If a plugin registers its reader, add --plugin."
            )
        return DatasetSource(str(resolved), resolved)
    looks_like_path = find_reader(name) or ("/" in name and path.parent.is_dir())
    if looks_like_path or not TFDS_NAME.fullmatch(name):
        raise DataError(f"No such file or directory: {name}")
    return DatasetSource(name)


def read_images(
    source: str | Path | np.ndarray, preprocessing: LoadConfig, spec: ImageSpec
) -> np.ndarray:
    """Read one image file or array as a run read its training images.

    An image that already has the size of `spec` is not cropped.

    Args:
        source: An image file, or an array of shape (H, W), (H, W, C) or (N, H, W, C).
        preprocessing: The run's config.
        spec: The run's image shape.

    Returns:
        uint8 (N, *spec). N is 1, except for a TIFF stack or a batch.

    Raises:
        DataError: If `source` cannot be read.
    """
    config = preprocessing.for_other_dataset().update(
        resolution=spec.resolution, pixel_scale=preprocessing.pixel_scale, channels=spec.channels
    )
    if isinstance(source, str | os.PathLike):
        from ksd_tf.data.image_files import decode_file

        path = Path(source).expanduser()
        if not path.is_file():
            raise DataError(f"No such file: {source}")
        images = decode_file(create_file_entry(path), config)
        return np.stack([convert_channels(image, spec.channels) for image in images])
    batch = np.asarray(source)
    batch = np.atleast_3d(batch)[None] if batch.ndim < 4 else batch
    if batch.shape[1:3] == spec[:2]:
        config = config.update(crop=1)
    return load_named_arrays({"images": batch}, config.update(array_layout="NHWC"), "the input")[:]


def _name_arrays(value: Any) -> Mapping[str, Array]:
    """Return `images`, `(images, labels)` or a dict of arrays as a dict of arrays."""
    if isinstance(value, tuple) and len(value) == 2:
        value = {"images": value[0], "labels": value[1]}
    arrays = value if isinstance(value, Mapping) else {"images": value}
    try:
        return {
            key: array if isinstance(getattr(array, "dtype", None), np.dtype) else np.asarray(array)
            for key, array in arrays.items()
            if array is not None
        }
    except ValueError as error:
        raise DataError(f"Expected arrays of equally sized images: {error}") from None


def _locate_arrays(source: Any) -> DatasetSource:
    arrays = {key: np.asarray(array, order="C") for key, array in _name_arrays(source).items()}
    digest = sha256()
    for key, array in arrays.items():
        if array.dtype.hasobject:
            if not array.ndim or not all(isinstance(value, str) for value in array.flat):
                raise DataError(f"Expected a numeric array as {key}; got {type(source).__name__}.")
            arrays[key] = array = array.astype(str)  # as pandas holds strings
        digest.update(f"{key} {array.dtype} {array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return DatasetSource(f"array-{digest.hexdigest()[:16]}", arrays=arrays)
