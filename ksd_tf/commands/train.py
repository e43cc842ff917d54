"""The `train` command."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict, cast

from ksd_tf.commands.planning import Plan, plan_run, read_overrides
from ksd_tf.errors import RunError
from ksd_tf.progress import format_duration
from ksd_tf.runs import checkpoints
from ksd_tf.runs.checkpoints import TrainingHistory
from ksd_tf.runs.export_directory import get_export_directory, reserve_export_directory
from ksd_tf.runs.run import Run, lock_directory
from ksd_tf.runtime.process import load_tensorflow

if TYPE_CHECKING:
    import keras

log = logging.getLogger(__name__)
COLOR_MODES = {1: "grayscale", 3: "color", 4: "RGBA"}


class TrainResult(TypedDict):
    """The result of `train`. Of several workers, only the chief has the optional keys."""

    run: str
    """The run directory."""
    steps: int
    """Generator updates so far, counted across resumes."""
    seconds: float
    """Training time so far, without compilation."""
    export: NotRequired[str]
    """The directory of the exported SavedModel version."""
    exported_step: NotRequired[int]
    """The step of the exported generator."""
    export_error: NotRequired[dict[str, float]]
    """The export's measured difference from `sample`, as in the result of `export`."""
    generator: NotRequired[str]
    """Which generator was exported, as a phrase."""
    report: NotRequired[str]
    """The run's HTML report."""


def train(
    config: str | Path | None = None,
    *,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    **settings: Any,
) -> TrainResult:
    """Train or resume a run, then export its generator and write its report.

    Args:
        config: A YAML file of settings, which `settings` override.
        callbacks: Keras callbacks, called after the built-in ones.
        **settings: Fields of `Settings`. `dataset` may also be an array of images (N, H, W, C), or
            a tuple of that and labels (N,), which is saved in the run directory.

    Returns:
        What `ksd-tf train --json` prints.
    """
    overrides, source = read_overrides(settings, config)
    plan = plan_run(overrides, source=source)
    run, is_chief = plan.run, plan.devices.is_chief
    get_export_directory(run)  # fail now if it cannot be written
    with lock_directory(run.directory) if is_chief else nullcontext():
        history = run_training(plan, callbacks=callbacks)
        result = TrainResult(run=str(run.directory), steps=history.step, seconds=history.seconds)
        if not is_chief:
            return result

        from ksd_tf.commands.export_run import export_trained
        from ksd_tf.commands.report import write_report
        from ksd_tf.inference.trained_model import TrainedModel

        model = TrainedModel(Run.open(run.directory))
        with reserve_export_directory(run) as export_directory:
            export_result = export_trained(model, "savedmodel", export_directory)
        write_report(model, plan.images)
    return cast(TrainResult, {**result, **export_result, "report": str(run.report)})


def run_training(
    plan: Plan, level: int = logging.INFO, callbacks: Sequence[keras.callbacks.Callback] = ()
) -> TrainingHistory:
    """Train until the budget ends. The caller holds the run's lock.

    Args:
        plan: From `plan_run`.
        level: The logging level of the opening summary and of each evaluation.
        callbacks: The user's Keras callbacks.
    """
    run, devices = plan.run, plan.devices
    if devices.is_chief and not plan.resumes:
        _start_run(plan)  # first, so that a kill during the imports leaves the run's record
    load_tensorflow()
    from ksd_tf.callbacks.defaults import create_callbacks
    from ksd_tf.training.trainer import Trainer, get_budget_fraction

    start = run.load_checkpoint() if plan.resumes else None
    step = start.progress.step if start else 0
    if devices.all_reduce_max(step) != -devices.all_reduce_max(-step):
        raise RunError(f"The workers see different checkpoints. They must share {run.directory}.")
    if start:
        is_finished = get_budget_fraction(run, start.progress) >= 1
        if devices.is_chief:
            _update_run(plan, step, is_finished)
        if is_finished:
            log.info(
                f"{run.directory} has used its budget. "
                "A larger --steps or --max-minutes extends it."
            )
            return start.progress
    log.log(level, _format_introduction(plan, step))
    all_callbacks = create_callbacks(run, devices, callbacks, level)
    return Trainer(run, plan.images, devices, start).fit(all_callbacks)


def _start_run(plan: Plan) -> None:
    """Write a new run's record, and delete what an attempt with no checkpoint has written."""
    run = plan.run
    if checkpoints.paths(run.checkpoints):
        raise RunError(f"Another process has just trained {run.directory}. Run the command again.")
    for pattern in (f"previews/step-{'[0-9]' * 10}.png", "tensorboard/events.out.tfevents.*"):
        for stale_file in run.directory.glob(pattern):
            stale_file.unlink()
    run.save()
    if plan.source.arrays is not None:
        plan.source.save(run.saved_dataset)


def _update_run(plan: Plan, step: int, is_finished: bool) -> None:
    """Record a resumed run's new dataset path and runtime settings."""
    run, stored = plan.run, Run.open(plan.run.directory)
    if plan.source.arrays is not None and not run.saved_dataset.exists():
        plan.source.save(run.saved_dataset)
    if not is_finished:
        replace(run, last_format_1_step=min(run.last_format_1_step, step)).save()
    elif run.settings.dataset != stored.settings.dataset:
        # Nothing will be trained, so the record keeps the budget and the devices that were used.
        replace(stored, settings=stored.settings.update(dataset=run.settings.dataset)).save()


def _format_introduction(plan: Plan, step: int) -> str:
    settings, data = plan.run.settings, plan.run.data
    budgets = [
        settings.steps and f"{settings.steps:,} steps",
        settings.max_minutes and format_duration(60 * settings.max_minutes),
    ]
    features = [name for name in ("conditional", "mirror", "augment") if getattr(settings, name)]
    lines = [
        f"{f'Resuming from step {step:,}' if step else 'Starting'} in {plan.run.directory}",
        f"Data: {data.label}, {data.count:,} {COLOR_MODES[data.channels]} images at "
        f"{settings.resolution} px, {data.held_out:,} in the validation split",
        *plan.images.describe(),
    ]
    if settings.feature_discriminator != "none":
        lines.append(f"Feature discriminator: {settings.feature_discriminator}")
    if data.label_origin:
        lines.append(f"Labels: {len(data.class_names):,} classes, from {data.label_origin}")
    lines.append(
        f"Preset {settings.preset} with "
        f"{', '.join([settings.architecture, settings.loss, *features])}, "
        f"for {' or '.join(budget for budget in budgets if budget)}, "
        f"at batch size {settings.batch_size} in {settings.precision} on {plan.devices.describe()}"
    )
    return "\n".join(lines)
