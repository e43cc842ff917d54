"""TensorFlow Datasets, which downloads a dataset. Its images are resized once into the cache."""

import logging
from collections.abc import Iterator
from functools import cache, reduce
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from ksd_tf.config.names import format_suggestion
from ksd_tf.config.preprocessing import LoadConfig
from ksd_tf.data import preprocessing, splits
from ksd_tf.data.arrays import create_dataset
from ksd_tf.data.image_dataset import ImageDataset
from ksd_tf.data.labels import LabelError, LabelFields, find_column, format_names, read_labels
from ksd_tf.data.preprocessing import ImageProbe, Resizer
from ksd_tf.errors import DataError
from ksd_tf.files import atomic_write, compute_short_hash, get_cache_directory
from ksd_tf.image_grid import convert_channels
from ksd_tf.progress import track
from ksd_tf.runtime.private_api import configure_tfds_downloads

log = logging.getLogger(__name__)
READ_BATCH_SIZE = 512


def read_tfds(name: str, config: LoadConfig) -> ImageDataset:
    """Read the TFDS dataset `name`, after downloading it if necessary."""
    image_key = config.image_key or "image"
    builder = _prepare_builder(name, image_key)
    feature = builder.info.features[image_key]
    channels = feature.shape[-1]
    if channels not in (1, 3, 4) or feature.np_dtype != np.uint8:
        raise DataError(f"{name} holds {feature}; expected 8-bit images of 1, 3 or 4 channels.")
    counts = {str(split): info.num_examples for split, info in builder.info.splits.items()}
    requested = config.split
    if config.data_version == 1 and splits.TRAIN not in counts:
        requested = next(iter(counts))
    selection = splits.select_splits(counts, requested, name)
    count = sum(counts[split] for split in selection.selected)
    config = config.update(split=selection.setting)

    @cache
    def get_examples() -> Any:
        return builder.as_dataset("+".join(selection.selected), shuffle_files=False)

    if preprocessing.needs_probes(config):
        # Reading any example takes a second, so images of a fixed size are not inspected.
        probes = [ImageProbe(feature.shape[1], feature.shape[0])]
        if None in feature.shape:
            examples = get_examples().take(preprocessing.PROBE_COUNT)
            probes = [preprocessing.probe_image(e[image_key].numpy()) for e in examples]
        config = preprocessing.resolve_geometry(config, probes)
    resizer = Resizer.from_config(config)
    classes = _list_classes(builder.info.features)
    label_key = find_column(list(classes), [config.label_column or "label"])
    label_path = classes[label_key][0] if label_key else ()

    prepared_time = Path(builder.data_dir, "dataset_info.json").stat().st_mtime_ns
    identity = [builder.data_dir, prepared_time, repr(resizer), config.split, image_key, label_path]
    stem = get_cache_directory("tfds") / compute_short_hash(identity)
    pixels_path, metadata_path = stem.with_suffix(".u8"), stem.with_suffix(".npy")
    if not (pixels_path.exists() and metadata_path.exists()):
        rows = []
        pairs = _iterate_examples(get_examples(), image_key, label_path)
        with atomic_write(pixels_path) as file:
            for image, label in track(pairs, count, f"Reading {name}"):
                file.write(convert_channels(resizer.resize(image), channels).tobytes())
                rows.append((label, image.shape[1], image.shape[0]))
        with atomic_write(metadata_path) as file:
            np.save(file, np.array(rows, np.int32))
    metadata = np.load(metadata_path)

    def get_labels() -> LabelFields:
        if not label_key:
            advice = f". Choose --label-column from {format_names(classes)}" if classes else ""
            raise LabelError(f"there is no feature {config.label_column or 'label'!r}{advice}")
        if metadata[:, 0].min() < 0:
            raise LabelError(f"some images of the split {config.split} have no {label_key}")
        return {
            "labels": metadata[:, 0].copy(),
            "class_names": classes[label_key][1],
            "label_origin": f"the feature {label_key}",
        }

    shape = (count, resizer.height, resizer.width, channels)
    store = np.memmap(pixels_path, np.uint8, "r", shape=shape)
    fields = read_labels(config, get_labels)
    fields |= preprocessing.describe_geometry(resizer, metadata[:, 1:])
    return create_dataset(store, None, config, unused_splits=selection.unused, **fields)


def _list_classes(
    features: Any, path: tuple[str, ...] = ()
) -> dict[str, tuple[tuple[str, ...], tuple[str, ...]]]:
    """Return (path, class names) for each class label and boolean attribute, by feature name."""
    classes: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {}
    for key, feature in features.items():
        if isinstance(feature, tfds.features.FeaturesDict):
            classes = _list_classes(feature, (*path, key)) | classes
        elif isinstance(feature, tfds.features.ClassLabel):
            classes[key] = ((*path, key), tuple(feature.names))
        elif isinstance(feature, tfds.features.Tensor) and feature.np_dtype == np.bool_:
            classes[key] = ((*path, key), (f"not_{key}", key))
    return classes


def _iterate_examples(
    examples: Any, image_key: str, label_path: tuple[str, ...]
) -> Iterator[tuple[np.ndarray, int]]:
    def select_features(example: Any) -> Any:
        label = reduce(lambda value, key: value[key], label_path, example) if label_path else -1
        return example[image_key], label

    pairs = examples.map(select_features)
    # Batches are several times faster to fetch, but need images of one size.
    size = READ_BATCH_SIZE if pairs.element_spec[0].shape.is_fully_defined() else 1
    for images, labels in pairs.batch(size).prefetch(2).as_numpy_iterator():
        yield from zip(images, labels.tolist(), strict=True)


def _prepare_builder(name: str, image_key: str) -> Any:
    configure_tfds_downloads()
    try:
        builder = tfds.builder(name)
    except tfds.core.DatasetNotFoundError, ValueError:
        names = ["digits", *tfds.list_builders(with_community_datasets=False)]
        hint = format_suggestion(name, names)
        raise DataError(f"{name!r} is not a file, a directory or a TFDS dataset.{hint}") from None
    features = dict(builder.info.features.items())
    image_keys = [key for key in features if isinstance(features[key], tfds.features.Image)]
    if image_key not in image_keys:
        advice = f" Choose --image-key from {format_names(image_keys)}." if image_keys else ""
        raise DataError(f"The TFDS dataset {name} has no image feature {image_key!r}.{advice}")
    if not builder.is_prepared():
        log.info(f"Downloading {name} to {builder.data_dir}")
        try:
            config = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(download_config=config)
        except Exception as error:  # each dataset's own code raises its own types
            raise DataError(
                f"Could not download {name}: {' '.join(str(error).split())[:400]}\n"
                "Check the network or proxy and try again, point TFDS_DATA_DIR at a prepared "
                "copy, or give a directory, zip or .npz of the images instead."
            ) from None
    return builder
