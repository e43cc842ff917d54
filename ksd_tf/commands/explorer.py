"""`Explorer`: `sample` and `project` on a generator that stays loaded."""

import os
import shlex
import subprocess
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ksd_tf.commands.project import ProjectResult, create_project_request, write_projection
from ksd_tf.commands.sample import SampleResult, create_sample_request, write_samples
from ksd_tf.config.options.project import ProjectOptions
from ksd_tf.config.options.sample import SampleOptions
from ksd_tf.data.image_dataset import ImageDataset
from ksd_tf.errors import SettingsError
from ksd_tf.inference.editor import LatentEditor
from ksd_tf.inference.projection import Projector
from ksd_tf.inference.selection import select_inputs
from ksd_tf.inference.targets import ImageSource
from ksd_tf.inference.trained_model import TrainedModel, load_run_dataset
from ksd_tf.metrics.memorization import NearDuplicateDetector
from ksd_tf.reports.figures import Figure, plot_training_curves
from ksd_tf.reports.previews import select_previews
from ksd_tf.runs import checkpoints
from ksd_tf.runs.run import Run
from ksd_tf.runtime.plugins import get_loaded_plugins

FILE_OPTIONS = ("out", "seconds", "fps", "scale")
PREVIEW_COUNT = 3


class TrainingStatus(NamedTuple):
    """The step of the latest checkpoint or None, its curves, and previews up to the newest."""

    step: int | None
    curves: list[Figure]
    previews: list[Figure]


class Explorer:
    """Samples, edits and projects with one checkpoint, which is loaded on first use.

    It neither locks nor writes the run, so the run may still be training.

    Args:
        run: The run directory.
        train: The training images, for `find_nearest_images`. Default: the run's.

    Attributes:
        run: The run's directory, settings and data record.
    """

    def __init__(self, run: str | Path, train: str | Path | None = None) -> None:
        self.run, self._train = Run.open(run), train
        self._status: tuple[list[Path], TrainingStatus] = ([], TrainingStatus(None, [], []))

    @cached_property
    def model(self) -> TrainedModel:
        """The networks, as `load_run` returns them."""
        return TrainedModel(self.run)

    @property
    def directions(self) -> np.ndarray:
        """The principal directions (K, D) in W or Z, each one standard deviation long."""
        return self._editor.directions

    def reload(self) -> None:
        """Use the run's latest checkpoint from now on."""
        self.run = Run.open(self.run.directory)
        for name in ("model", "_editor", "_projector"):
            vars(self).pop(name, None)

    def generate_images(self, **options: Any) -> np.ndarray:
        """Return the uint8 images (N, H, W, C) that `sample` writes with the same `options`."""
        if unsupported := [name for name in FILE_OPTIONS if name in options]:
            raise SettingsError(f"{unsupported[0]} applies only to files: pass it to `sample`.")
        sample_options, editor = SampleOptions.from_dict(options), self._editor
        selection = select_inputs(self.run, sample_options)
        editor.validate_edits(selection, sample_options)
        return np.concat(list(editor.iterate_images(selection, sample_options)))

    def sample(self, **options: Any) -> SampleResult:
        """Write images or a video, as `ksd_tf.sample` does."""
        request = create_sample_request(self.run, SampleOptions.from_dict(options))
        return write_samples(self.model, self._editor, request)

    def project(self, images: ImageSource | Sequence[ImageSource], **options: Any) -> ProjectResult:
        """Find and write the latents of `images`, as `ksd_tf.project` does."""
        request = create_project_request(self.run, images, ProjectOptions.from_dict(options))
        return write_projection(self.model, self._projector, request)

    def find_nearest_images(self, images: np.ndarray) -> np.ndarray:
        """Return the training image nearest to each of uint8 `images` (N, H, W, C), as `audit`."""
        train, detector = self._training_index
        return train[detector.match(images).source]

    def format_command(self, **options: Any) -> str:
        """Return the shell command that calls `sample` with `options`."""
        values = SampleOptions.from_dict(options).model_dump(exclude_defaults=True)
        values = dict(sorted(values.items(), key=lambda item: item[0] == "out"))  # `out` is last
        flags = [*(("plugin", plugin) for plugin in get_loaded_plugins()), *values.items()]
        arguments = ["ksd-tf", "sample", str(self.run.directory)]
        arguments += [f"--{name.replace('_', '-')}={value}" for name, value in flags]
        return subprocess.list2cmdline(arguments) if os.name == "nt" else shlex.join(arguments)

    def get_training_status(self) -> TrainingStatus:
        """Return the run's current curves and previews, whichever checkpoint is loaded."""
        paths, (known_paths, status) = checkpoints.paths(self.run.checkpoints), self._status
        if paths and paths != known_paths:
            history = self.run.load_checkpoint(()).progress
            curves = plot_training_curves(history.losses, history.curve())
            status = TrainingStatus(history.step, curves, [])
            self._status = paths, status
        return status._replace(previews=select_previews(self.run.previews, PREVIEW_COUNT))

    @cached_property
    def _editor(self) -> LatentEditor:
        return LatentEditor(self.model.sampler, len(self.run.data.class_names))

    @cached_property
    def _projector(self) -> Projector:
        return Projector(self.model.sampler, len(self.run.data.class_names))

    @cached_property
    def _training_index(self) -> tuple[ImageDataset, NearDuplicateDetector]:
        source = None if self._train is None else str(self._train)
        images, is_run_dataset = load_run_dataset(self.run, source, "--train")
        train = images.split(self.run.settings.hold_out)[0] if is_run_dataset else images
        return train, NearDuplicateDetector(train)
