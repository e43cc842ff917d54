"""Turn the user's overrides into a run: a new one, with its automatic choices, or a resumed one."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ksd_tf.commands.fine_tuning import inherit_settings
from ksd_tf.config import resolve
from ksd_tf.config.automatic import RunContext, has_small_parallel_operations
from ksd_tf.config.defaults import Values
from ksd_tf.config.preprocessing import LoadConfig
from ksd_tf.config.runtime import RuntimeConfig
from ksd_tf.config.settings import Settings
from ksd_tf.data.datasets import PHOTO_SETS, DatasetSource, locate_dataset
from ksd_tf.data.flatness import compute_flat_fraction
from ksd_tf.data.image_dataset import ImageDataset
from ksd_tf.errors import DataError, RunError
from ksd_tf.outputs import RUN_RECORD, require_output_directory, require_work_directory
from ksd_tf.pretrained import weights
from ksd_tf.runs import checkpoints
from ksd_tf.runs.run import SAVED_DATASET_NAME, DataRecord, Run
from ksd_tf.runtime.process import load_tensorflow

if TYPE_CHECKING:
    from ksd_tf.runtime.devices import Devices

log = logging.getLogger(__name__)
type Loader = Callable[[DatasetSource, LoadConfig], ImageDataset]
MAX_CLASSES = 2000


@dataclass(frozen=True)
class Plan:
    """A validated run, with its dataset loaded and its devices initialized."""

    run: Run
    source: DatasetSource
    images: ImageDataset
    devices: Devices
    resumes: bool


def read_overrides(
    flags: Values, config: str | Path | None = None
) -> tuple[Values, DatasetSource | None]:
    """Return the validated overrides and, if `flags["dataset"]` is an array, its source."""
    source = None
    if not isinstance(flags.get("dataset"), str | Path | None):
        source = locate_dataset(flags["dataset"])
        flags = flags | {"dataset": source.name}
    return resolve.validate_overrides(resolve.merge_overrides(flags, config)), source


def plan_run(
    overrides: Values, load: Loader = DatasetSource.load, source: DatasetSource | None = None
) -> Plan:
    """Resolve and check everything about a run, and write nothing.

    Args:
        overrides: The user's settings, from `resolve.validate_overrides`.
        load: Loads a dataset. A study passes one that caches.
        source: The dataset, if it is an array. Default: located from the `dataset` setting.
    """
    if "fine_tune" in overrides:
        parent_directory = Path(overrides["fine_tune"]).expanduser().resolve()
        overrides = overrides | {"fine_tune": str(parent_directory)}
    if "out" in overrides:
        directory = Path(overrides["out"]).expanduser()
    else:
        dataset = source or locate_dataset(resolve.resolve_static_settings(overrides).dataset)
        directory = resolve.get_default_directory(overrides, dataset.name)
    if not require_work_directory(directory, RUN_RECORD):
        return _plan_new_run(directory, overrides, load, source)

    stored = Run.open(directory)
    if checkpoints.paths(stored.checkpoints):
        return _plan_resumed_run(stored, overrides, load, source)
    # Nothing was trained, so any setting may change, but `out` alone must mean the same run.
    if "out" in overrides:
        stored_overrides = stored.overrides | {"dataset": stored.settings.dataset}
        stored_overrides.pop("replicas", None)
        overrides = resolve.overlay(stored_overrides, overrides)
    plan = _plan_new_run(directory, overrides, load, source)
    return replace(plan, run=replace(plan.run, stored_id=stored.stored_id))


def _plan_new_run(
    directory: Path, overrides: Values, load: Loader, source: DatasetSource | None
) -> Plan:
    requested = inherit_settings(overrides) if "fine_tune" in overrides else overrides
    static = resolve.resolve_static_settings(requested)
    source = source or locate_dataset(static.dataset)
    require_output_directory(directory, [source.path])
    images = _load_dataset(source, static, static.preprocessing(), load)
    # These fail before TensorFlow loads.
    _require_batch(source, len(images), overrides.get("batch_size", 1))
    if static.conditional:
        _require_labels(source, images)

    devices = _initialize_devices(static)
    from ksd_tf.training import batching

    context = RunContext(
        image_spec=images.spec,
        image_count=len(images),
        is_flip_invariant=source.name.partition(":")[0] in PHOTO_SETS,
        gpu_count=len(devices.gpus),
        fetch_backbone=lambda: source.name != "digits" and _fetch_optional_backbone(devices),
        flat_fraction=compute_flat_fraction(images),
    )
    values = resolve.merge_defaults(requested, context)
    values["dataset"] = _get_stored_name(source, directory)
    values["resolution"] = images.resolution
    values["precision"] = devices.resolve_precision(values.get("precision", "auto"))
    settings = resolve.validate_settings(values)
    if settings.feature_discriminator == "resnet18":
        weights.RESNET18.download()  # fail before anything is written
    if "batch_size" not in requested:
        batch_size = batching.select_global_batch_size(settings, devices, len(images))
        settings = settings.update(batch_size=batch_size)
    batching.check_step_settings(settings, devices)
    _configure_threads(settings)

    stored_overrides = {k: v for k, v in overrides.items() if k not in ("dataset", "out")}
    run = Run(directory, settings, _create_data_record(source, images, settings), stored_overrides)
    run = batching.resolve_accumulation_steps(run, devices)
    return Plan(run, source, images, devices, resumes=False)


def _plan_resumed_run(
    run: Run, overrides: Values, load: Loader, source: DatasetSource | None
) -> Plan:
    stored = run.settings.model_dump()
    # "auto", or the value that the dataset resolved to, asks for what the run already has.
    resolved = run.preprocessing.model_dump() | {"channels": run.data.channels}
    fixed = {
        name: value
        for name, value in resolve.select_training_settings(overrides).items()
        if name != "dataset" and value not in ("auto", resolved.get(name))  # the dataset may move
    }
    resolve.require_same(stored, fixed, str(run.directory))
    changes = {name: v for name, v in overrides.items() if name in RuntimeConfig.model_fields}
    if changes.get("precision") == "auto":
        del changes["precision"]
    if not overrides.keys() & {"out", *resolve.BUDGET}:
        identity = run.settings.model_dump(include={"preset", "loss", "architecture"})
        defaults = resolve.merge_defaults(identity)
        changes |= {name: defaults[name] for name in resolve.BUDGET if name in defaults}

    source = source or locate_dataset(overrides.get("dataset", run.settings.dataset))
    changes["dataset"] = _get_stored_name(source, run.directory)
    settings = resolve.validate_settings(resolve.overlay(stored | {"replicas": None}, changes))
    images = _load_dataset(source, settings, run.preprocessing, load)
    if images.fingerprint(settings.conditional) != run.data.fingerprint:
        raise RunError(
            f"Cannot resume {run.directory} on other data: it was trained on {run.data.count:,} "
            f"images from {run.data.label}, and the {len(images):,} in the dataset "
            f"{source.label} differ. Use another --out, with --fine-tune to keep the networks."
        )
    devices = _initialize_devices(settings)
    from ksd_tf.training.batching import check_step_settings

    check_step_settings(settings, devices)
    _configure_threads(settings)
    return Plan(replace(run, settings=settings), source, images, devices, resumes=True)


def _fetch_optional_backbone(devices: Devices) -> bool:
    """Return whether every worker has the feature discriminator's weights."""
    try:
        weights.RESNET18.download()
        is_missing = False
    except weights.DownloadError:
        is_missing = True
    if is_missing := bool(devices.all_reduce_max(is_missing)):
        log.warning(
            f"Could not download {weights.RESNET18.address}, so this run trains without the "
            "feature discriminator, and will learn more slowly."
        )
    return not is_missing


def _get_stored_name(source: DatasetSource, directory: Path) -> str:
    return source.name if source.arrays is None else str(directory.resolve() / SAVED_DATASET_NAME)


def _load_dataset(
    source: DatasetSource, settings: Settings, preprocessing: LoadConfig, load: Loader
) -> ImageDataset:
    if settings.export_dir:  # fail before a slow load
        require_output_directory(settings.export_dir, [source.path])
    if source.is_tfds:  # reading it starts TensorFlow, after which the devices are fixed
        _initialize_devices(settings)
        _configure_threads(settings)
    return load(source, preprocessing)


def _initialize_devices(settings: Settings) -> Devices:
    load_tensorflow()
    from ksd_tf.runtime.devices import initialize_devices

    return initialize_devices(settings.replicas)


def _configure_threads(settings: Settings) -> None:
    from ksd_tf.runtime.devices import prefer_parallel_operations

    if has_small_parallel_operations(settings):
        prefer_parallel_operations()


def _create_data_record(
    source: DatasetSource, images: ImageDataset, settings: Settings
) -> DataRecord:
    train, validation = images.split(settings.hold_out)
    _require_batch(source, len(train), settings.batch_size)
    class_names, class_counts = [], []
    if settings.conditional:
        class_names = list(train.class_names)
        labels = _require_labels(source, train)
        class_counts = np.bincount(labels, minlength=len(class_names)).tolist()
    return DataRecord(
        label=source.label,
        fingerprint=images.fingerprint(settings.conditional),
        count=len(images),
        held_out=len(validation),
        channels=images.channels,
        class_names=class_names,
        class_counts=class_counts,
        preprocessing=images.preprocessing.model_dump(),
        label_origin=images.label_origin if settings.conditional else None,
    )


def _require_batch(source: DatasetSource, image_count: int, batch_size: int) -> None:
    if image_count < batch_size:
        raise DataError(
            f"Too few images: {source.label} has {image_count:,} to train on, and batch_size is "
            f"{batch_size:,}. Add images, or lower --batch-size."
        )


def _require_labels(source: DatasetSource, images: ImageDataset) -> np.ndarray:
    if images.labels is None:
        raise DataError(f"--conditional needs labels, but in {source.label} {images.label_error}.")
    if (num_classes := len(images.class_names)) > MAX_CLASSES:
        raise DataError(
            f"{source.label} has {num_classes:,} classes; the limit is {MAX_CLASSES:,}."
        )
    return images.labels
