"""The `project` command."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np

from ksd_tf.config.options.project import ProjectOptions
from ksd_tf.data.arrays import save_npz
from ksd_tf.errors import SettingsError
from ksd_tf.image_grid import make_pair_grid, write_png
from ksd_tf.inference.selection import get_class_index
from ksd_tf.inference.targets import ImageSource, Targets, read_targets
from ksd_tf.outputs import create_output_directory, require_output_directory, require_output_file
from ksd_tf.runs.run import Run
from ksd_tf.runtime.process import load_tensorflow

if TYPE_CHECKING:
    from ksd_tf.inference.projection import Projector
    from ksd_tf.inference.trained_model import TrainedModel

DEFAULT_PARENT = Path("projections")
PROJECTION_NAME, COMPARISON_NAME = "projection.npz", "comparison.png"
MAX_COMPARISON_COUNT, MAX_COMPARISON_PIXELS = 256, 2**24


class ProjectResult(TypedDict):
    """The result of `project`."""

    out: str
    """The output directory."""
    projection: str
    """The .npz with `latents`, the reconstructed `images`, `errors`, `names` and any `labels`."""
    comparison: str
    """A PNG of the first images, each to the left of its reconstruction."""
    count: int
    """Number of images."""
    mean_error: float
    """Mean absolute difference between the images and their reconstructions, in gray levels."""
    errors: list[float]
    """That difference for each image."""
    step: int
    """The training step of the generator."""
    generator: str
    """Which generator was used, as a phrase."""


@dataclass(frozen=True)
class ProjectRequest:
    """Options and images that were checked against a run."""

    options: ProjectOptions
    targets: Targets
    label: int | None
    directory: Path
    inputs: list[Path]


def project(
    run: str | Path, images: ImageSource | Sequence[ImageSource], **options: Any
) -> ProjectResult:
    """Find the latents that reproduce `images`, and write them for `sample`.

    Args:
        run: The run directory.
        images: One or more image files, directories of them, dataset files, or uint8 arrays
            (H, W, C) or (N, H, W, C). They are resized as the run's training images were.
        **options: The fields of `ProjectOptions`.

    Returns:
        What was written, and the reconstruction errors.
    """
    project_options, stored_run = ProjectOptions.from_dict(options), Run.open(run)
    request = create_project_request(stored_run, images, project_options)
    load_tensorflow()
    from ksd_tf.inference.projection import Projector
    from ksd_tf.inference.trained_model import TrainedModel

    model = TrainedModel(stored_run)
    projector = Projector(model.sampler, len(stored_run.data.class_names))
    return write_projection(model, projector, request)


def create_project_request(
    run: Run, images: ImageSource | Sequence[ImageSource], options: ProjectOptions
) -> ProjectRequest:
    """Check `options` and the output paths, and read the images, without loading TensorFlow."""
    sources = [images] if isinstance(images, str | os.PathLike | np.ndarray) else list(images)
    if not sources:
        raise SettingsError("images must name at least one image.")
    label = None if options.label is None else get_class_index(options.label, run)
    paths = [Path(source).expanduser() for source in sources if isinstance(source, str | Path)]
    inputs = [*run.input_paths, *paths]
    directory = require_output_directory(options.out or DEFAULT_PARENT / run.name, inputs)
    # In a new directory, which is marked as an output, neither file can be an input.
    for name in (PROJECTION_NAME, COMPARISON_NAME):
        if (directory / name).exists():
            require_output_file(directory / name, inputs)
    return ProjectRequest(options, read_targets(sources, run), label, directory, inputs)


def write_projection(
    model: TrainedModel, projector: Projector, request: ProjectRequest
) -> ProjectResult:
    """Project the request's images, and write the latents and the comparison."""
    images, directory = request.targets.images, request.directory
    projection = projector.project_images(images, request.label, request.options.steps)
    if not request.options.out:
        create_output_directory(DEFAULT_PARENT)
    create_output_directory(directory, request.inputs)
    save_npz(
        directory / PROJECTION_NAME,
        len(images),
        [projection.images],
        latents=projection.latents,
        errors=projection.errors,
        names=request.targets.names,
        labels=projection.labels,
        class_names=model.run.data.class_names or None,
    )
    count = min(MAX_COMPARISON_COUNT, MAX_COMPARISON_PIXELS // model.run.image_spec.pixel_count)
    write_png(
        directory / COMPARISON_NAME, make_pair_grid(images[:count], projection.images[:count])
    )
    return ProjectResult(
        out=str(directory),
        projection=str(directory / PROJECTION_NAME),
        comparison=str(directory / COMPARISON_NAME),
        count=len(images),
        mean_error=float(projection.errors.mean()),
        errors=projection.errors.tolist(),
        step=model.step,
        generator=model.describe(),
    )
