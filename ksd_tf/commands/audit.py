"""The `audit` command."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np

from ksd_tf.commands import scoring
from ksd_tf.config.defaults import Values
from ksd_tf.config.options.audit import AuditOptions
from ksd_tf.data.datasets import DatasetSource
from ksd_tf.data.image_dataset import ImageDataset
from ksd_tf.errors import OutputError, SettingsError
from ksd_tf.files import compute_short_hash, get_cache_directory
from ksd_tf.image_grid import make_pair_grid, write_png
from ksd_tf.metrics.memorization import NearDuplicateDetector
from ksd_tf.outputs import Inputs, require_output_file
from ksd_tf.runs.run import Run
from ksd_tf.runtime.process import load_tensorflow

MAX_GRID_PIXELS = 2**26


class AuditResult(TypedDict):
    """The result of `audit`."""

    flagged: list[int]
    """The indices of the samples that copy a training image. For a run, these are seeds."""
    sources: list[int]
    """For each flagged sample, the index of its source among the training images."""
    ratios: list[float]
    """For each flagged sample, its relative distance to its source."""
    count: int
    """How many samples were checked."""
    calibration: Values
    """The `threshold` on the ratio, the numbers of `held_out` and `leave_one_out` images that set
    it, and `false_alarm_bound`, the 95% upper bound on their false positive rate."""
    sheet: str | None
    """The PNG file that shows flagged samples beside their sources, or None if there are none."""
    step: NotRequired[int]
    """With a run: the step of the generator."""
    report: NotRequired[str]
    """The run's HTML report, if the training images are its own."""


def audit(run: str | Path | None = None, **options: Any) -> AuditResult:
    """Find samples that copy a training image.

    Args:
        run: A run directory. The result is stored in it.
        **options: Fields of `AuditOptions`. `train`, `samples` and `held_out` may also be arrays
            of images (N, H, W, C).

    Returns:
        What `ksd-tf audit --json` prints.
    """
    dataset_names = ("train", "samples", "held_out")
    parsed, sources = scoring.parse_dataset_options(AuditOptions, options, dataset_names)
    if run and sources.keys() <= {"train"}:
        return _audit_run(Run.open(run), sources.get("train"), parsed)
    if not run and sources.keys() >= {"train", "samples"}:
        return _audit_datasets(sources, parsed)
    raise SettingsError(
        "Pass a run directory, or --train and --samples with an optional --held-out."
    )


def _audit_datasets(sources: dict[str, DatasetSource], options: AuditOptions) -> AuditResult:
    input_paths = [source.path for source in sources.values()]
    grid_path = _require_grid_path(options.out, input_paths) if options.out else None
    train = sources["train"].load(options.preprocessing())
    preprocessing = train.preprocessing.for_other_dataset()
    samples = sources["samples"].load(preprocessing)
    validation = sources["held_out"].load(preprocessing) if "held_out" in sources else None
    key = compute_short_hash([train.fingerprint(), samples.fingerprint()])
    grid_path = grid_path or get_cache_directory("audits") / f"{key}.png"
    return _find_copies(train, validation, samples, grid_path)


def _audit_run(run: Run, source: DatasetSource | None, options: AuditOptions) -> AuditResult:
    selection = scoring.get_run_selection(options, "--train", source is not None)
    input_paths = [*run.input_paths, source.path if source else None]
    grid_path = _require_grid_path(options.out or run.directory / "audit.png", input_paths)
    load_tensorflow()
    from ksd_tf.commands.report import write_report
    from ksd_tf.inference.trained_model import TrainedModel, load_run_dataset

    model = TrainedModel(run)
    images, is_run_dataset = load_run_dataset(run, source, "--train", selection)
    train, validation = images.split(run.settings.hold_out and is_run_dataset)
    result = _find_copies(train, validation, model.samples(options.count), grid_path)
    result["step"] = model.step
    if is_run_dataset:
        run.add_result("audit", model.weights_hash, str(model.step), dict(result))
        write_report(model, images)
        result["report"] = str(run.report)
    return result


def _require_grid_path(path: str | Path, input_paths: Inputs) -> Path:
    path = require_output_file(path, input_paths)
    if path.suffix.lower() != ".png":
        raise OutputError(f"out must be a .png file; got {path}.")
    return path


def _find_copies(
    train: ImageDataset, validation: ImageDataset | None, samples: ImageDataset, grid_path: Path
) -> AuditResult:
    detector = NearDuplicateDetector(train)
    calibration, matches = detector.calibrate(validation), detector.match(samples)
    flagged = np.flatnonzero(calibration.flag_matches(matches))
    if len(flagged):
        shown = flagged[: MAX_GRID_PIXELS // (2 * train.spec.pixel_count)]
        write_png(grid_path, make_pair_grid(samples[shown], train[matches.source[shown]]))
    return AuditResult(
        flagged=flagged.tolist(),
        sources=matches.source[flagged].tolist(),
        ratios=matches.ratio[flagged].tolist(),
        count=len(samples),
        calibration=asdict(calibration),
        sheet=str(grid_path) if len(flagged) else None,
    )
