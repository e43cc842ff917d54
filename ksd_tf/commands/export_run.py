"""The `export` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from ksd_tf.config.defaults import Values
from ksd_tf.config.names import ExportFormat
from ksd_tf.config.options.export import ExportOptions, WeightDtype
from ksd_tf.config.resolve import select_training_settings
from ksd_tf.runs.export_directory import get_export_directory, reserve_export_directory
from ksd_tf.runs.run import Run
from ksd_tf.runtime.process import load_tensorflow

if TYPE_CHECKING:
    from ksd_tf.inference.trained_model import TrainedModel

LOCAL_PATH_SETTINGS = ("dataset", "fine_tune")
PUBLISHED_PREPROCESSING = {"resize_mode", "crop", "split", "intensity_window", "intensity_type"}


class ExportResult(TypedDict):
    """The result of `export_run`."""

    export: str
    """The version directory."""
    exported_step: int
    """The training step of the generator."""
    generator: str
    """Which generator was used, as a phrase."""
    export_error: dict[str, float]
    """The `mean` and `max` difference from `sample` in gray levels, over `count` images."""


def export_run(run: str | Path, **options: Any) -> ExportResult:
    """Write a run's generator as a new, verified version, ready to serve or to upload.

    Args:
        run: The run directory.
        **options: The fields of `ExportOptions`.

    Returns:
        Where the version is, and its measured error.
    """
    export_options, stored_run = ExportOptions.from_dict(options), Run.open(run)
    get_export_directory(stored_run, export_options.export_dir)  # fail before TensorFlow loads
    load_tensorflow()
    from ksd_tf.inference.trained_model import TrainedModel

    model = TrainedModel(stored_run)
    with reserve_export_directory(stored_run, export_options.export_dir) as directory:
        return export_trained(
            model,
            export_options.format,
            directory,
            export_options.truncation,
            export_options.weight_dtype,
        )


def export_trained(
    model: TrainedModel,
    export_format: ExportFormat,
    directory: Path,
    truncation: float = 1.0,
    weight_dtype: WeightDtype = "float32",
) -> ExportResult:
    """Publish `model` under `directory`, which the caller has reserved."""
    from ksd_tf.export.publish import publish_version
    from ksd_tf.reports.model_card import write_model_card

    metadata = {"format": export_format, "truncation": truncation, "weight_dtype": weight_dtype}
    path, error = publish_version(
        model.sampler, directory, metadata | _get_metadata(model), write_model_card
    )
    return ExportResult(
        export=str(path), exported_step=model.step, generator=model.describe(), export_error=error
    )


def _get_metadata(model: TrainedModel) -> Values:
    """Return what an export says about its run. It contains no local path."""
    run, weights_hash, step = model.run, model.weights_hash, model.step
    settings = select_training_settings(run.settings.model_dump())
    return {
        "weights": weights_hash,
        "run_id": run.run_id,
        "step": step,
        "data": {"name": run.data.label, "count": run.data.count, "held_out": run.data.held_out},
        "preprocessing": run.preprocessing.model_dump(include=PUBLISHED_PREPROCESSING),
        "class_names": run.data.class_names,
        "shape": list(model.sampler.shape),
        "fine_tuned": bool(run.settings.fine_tune),
        "settings": {
            name: value for name, value in settings.items() if name not in LOCAL_PATH_SETTINGS
        },
        "evaluations": [
            {key: value for key, value in result.items() if key not in ("by_class", "lpips")}
            for result in run.get_results("evaluation", weights_hash, step)
        ],
        "audits": [
            {"count": result["count"], "flagged": len(result["flagged"])}
            for result in run.get_results("audit", weights_hash, step)
        ],
    }
