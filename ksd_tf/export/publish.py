"""Write an export into a staging directory, verify it, and only then give it a version number."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf
from filelock import FileLock

from ksd_tf.config.defaults import Values
from ksd_tf.errors import RunError
from ksd_tf.export.formats import FORMATS
from ksd_tf.export.signatures import freeze_generator
from ksd_tf.export.verification import generate_reference, verify_export
from ksd_tf.files import TEMPORARY_SUFFIX, compute_short_hash, get_cache_directory, write_json
from ksd_tf.networks.sampler import Sampler
from ksd_tf.outputs import EXPORT_RECORD
from ksd_tf.runs.format import FORMAT_VERSION

type DocumentWriter = Callable[[Path, Values, np.ndarray], None]  # directory, metadata, samples
STAGING_PATTERN = f".{'[0-9a-f]' * 16}{TEMPORARY_SUFFIX}"


def publish_version(
    sampler: Sampler, export_directory: Path, metadata: Values, write_documents: DocumentWriter
) -> tuple[Path, dict[str, float]]:
    """Add a version to `export_directory`, unless its newest one has the same `metadata`.

    Args:
        sampler: The generator.
        export_directory: Holds the versions of every format.
        metadata: The content of `ksd_tf.json`. Its `format`, `truncation`, `weight_dtype` and
            `class_names` determine what is written.
        write_documents: Writes the model card, given the metadata with its measured `error`.

    Returns:
        The version directory, and the result of `verify_export`.
    """
    metadata = json.loads(json.dumps({"format_version": FORMAT_VERSION, **metadata}))
    parent = export_directory / FORMATS[metadata["format"]].subdirectory
    parent.mkdir(parents=True, exist_ok=True)
    with FileLock(get_cache_directory("locks") / compute_short_hash(str(parent.resolve()))):
        newest = max((int(p.name) for p in parent.iterdir() if p.name.isdecimal()), default=0)
        stored = _read_metadata(parent / str(newest))
        if (error := stored.pop("error", None)) and stored == metadata:
            return parent / str(newest), error
        for stale_directory in parent.glob(STAGING_PATTERN):  # from a process that was killed
            shutil.rmtree(stale_directory, ignore_errors=True)
        staging_directory = parent / f".{metadata['weights'][:16]}{TEMPORARY_SUFFIX}"
        try:
            staging_directory.mkdir()
            # A GPU rounds to TF32, which would move the reference by more than the tolerance.
            with tf.device("/CPU:0"):
                error = _write_version(sampler, staging_directory, metadata, write_documents)
            _sync_files(staging_directory)
            return staging_directory.rename(parent / str(newest + 1)), error
        except tf.errors.OpError as cause:
            raise RunError(f"Could not export to {parent}: {cause.message}") from None
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)


def _write_version(
    sampler: Sampler, directory: Path, metadata: Values, write_documents: DocumentWriter
) -> dict[str, float]:
    num_classes, truncation = len(metadata["class_names"]), metadata["truncation"]
    generator = freeze_generator(sampler, num_classes, truncation)
    FORMATS[metadata["format"]].write(generator, metadata, directory)
    reference = generate_reference(sampler, num_classes, truncation)
    error = verify_export(directory, metadata, sampler, reference)
    metadata = metadata | {"error": error}
    write_json(directory / EXPORT_RECORD, metadata)
    write_documents(directory, metadata, reference.images[: reference.sample_count])
    return error


def _read_metadata(directory: Path) -> Values:
    try:
        return dict(json.loads((directory / EXPORT_RECORD).read_bytes()))
    except OSError, TypeError, ValueError:
        return {}


def _sync_files(directory: Path) -> None:
    for path in directory.rglob("*"):
        if path.is_file():
            with path.open("r+b") as file:  # on Windows, fsync needs a writable handle
                os.fsync(file.fileno())
