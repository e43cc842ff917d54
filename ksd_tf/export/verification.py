"""Measure how far an export's images are from those of `sample`."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from ksd_tf.config.defaults import Values
from ksd_tf.errors import RunError
from ksd_tf.export.formats import FORMATS
from ksd_tf.networks.sampler import Sampler

EDGE_CASE_SEEDS = (-1, 2**31, 2**63 - 1)
MAX_SAMPLE_COUNT, MIN_SAMPLE_COUNT, SAMPLE_PIXEL_BUDGET = 64, 4, 2**18
MAX_FLOAT32_ERROR = 1  # gray levels, at any pixel
MAX_MEAN_ERRORS = {"float32": 1, "float16": 1, "int8": 8}  # gray levels


class Reference(NamedTuple):
    """Seeds (N,), labels (N,) or None, and the images that `sample` gives for them.

    The first `sample_count` rows are the seeds from 0, and the rest are `EDGE_CASE_SEEDS`.
    """

    seeds: np.ndarray
    labels: np.ndarray | None
    images: np.ndarray
    sample_count: int


def generate_reference(sampler: Sampler, num_classes: int, truncation: float) -> Reference:
    """Generate the images that an export must reproduce."""
    count = SAMPLE_PIXEL_BUDGET // (sampler.shape[0] * sampler.shape[1])
    count = min(max(count, MIN_SAMPLE_COUNT), MAX_SAMPLE_COUNT)
    seeds = np.array([*range(count), *EDGE_CASE_SEEDS])
    labels = seeds % num_classes if num_classes else None
    return Reference(seeds, labels, sampler.from_seeds(seeds, labels, truncation), count)


def verify_export(
    directory: Path, metadata: Values, sampler: Sampler, reference: Reference
) -> dict[str, float]:
    """Run each signature in the format's own runtime, and compare it with `reference`.

    Returns:
        The largest `mean` and `max` absolute error of any signature, in gray levels, and `count`.

    Raises:
        RunError: If the error is more than the export's weight type explains.
    """
    export_format, weight_dtype = FORMATS[metadata["format"]], metadata["weight_dtype"]
    mean_error, max_error = 0.0, 0
    for signature in export_format.image_signatures:
        inputs = {"latent": sampler.latents(reference.seeds)}
        if signature == "serving_default":
            inputs = {"seed": reference.seeds}
        if reference.labels is not None:
            inputs["label"] = reference.labels.astype("int32" if signature == "web" else "int64")
        run, size = export_format.load(directory, signature), sampler.batch_size
        size = 1 if signature == "web" else size
        batches = (
            run(**{name: values[start : start + size] for name, values in inputs.items()})
            for start in range(0, len(reference.seeds), size)
        )
        errors = np.abs(np.concat(list(batches)).astype(np.int16) - reference.images)
        mean_error = max(mean_error, float(errors.mean()))
        max_error = max(max_error, int(errors.max()))
        is_exact = weight_dtype != "float32" or max_error <= MAX_FLOAT32_ERROR
        if not is_exact or mean_error > MAX_MEAN_ERRORS[weight_dtype]:
            advice = "" if weight_dtype == "float32" else " Use a larger weight_dtype."
            raise RunError(
                f"The export's {signature} differs from `sample` by {mean_error:.2g} gray levels "
                f"on average and by up to {max_error}, so it was not published.{advice}"
            )
    return {"mean": mean_error, "max": max_error, "count": len(reference.seeds)}
