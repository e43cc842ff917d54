"""Collect the content of a run's report page."""

import json
import logging
import math
from base64 import b64decode, b64encode
from contextlib import suppress
from pathlib import Path

import numpy as np

from ksd_tf import __version__
from ksd_tf.config.defaults import Values
from ksd_tf.data.image_dataset import ImageDataset
from ksd_tf.errors import DataError
from ksd_tf.files import compute_short_hash, write_json
from ksd_tf.image_grid import convert_channels, encode_png, make_grid, make_pair_grid, to_pil_image
from ksd_tf.inference.interpolation import blend_latents
from ksd_tf.inference.trained_model import TrainedModel
from ksd_tf.metrics.memorization import NearDuplicateDetector
from ksd_tf.reports import figures
from ksd_tf.reports.figures import Figure
from ksd_tf.reports.pages import write_page
from ksd_tf.reports.previews import select_previews
from ksd_tf.training.diagnostics import diagnose_training

log = logging.getLogger(__name__)
type Sections = dict[str, list[Figure]]

FIGURE_CACHE = ".report-figures.json"
SAMPLE_COUNT, NEAREST_COUNT, FLAGGED_COUNT, PREVIEW_COUNT = 64, 16, 64, 6
INTERPOLATION_COUNT, INTERPOLATION_FRAME_COUNT = 4, 8
MAX_OUTPUT_COUNT, MIN_OUTPUT_COUNT, OUTPUT_PIXEL_BUDGET = 500, 16, 2**22
MAX_GRID_WIDTH = 1200  # twice the width at which the page shows a grid


def write_report(model: TrainedModel, images: ImageDataset) -> None:
    """Write the run's `report.html`, with its stored evaluations and audit.

    Args:
        model: The run's networks.
        images: The run's dataset, with its validation split.
    """
    run, progress, scores = model.run, model.progress, model.progress.curve()
    audit = next(iter(run.get_results("audit", model.weights_hash, model.step)), None)
    flagged = [_create_flagged_figure(model, images, audit)] if audit and audit["flagged"] else []
    write_page(
        run.report,
        "run.html",
        run=run,
        progress=progress,
        generator=model.describe(),
        diagnostics=list(diagnose_training(scores[-1], run).values()) if scores else [],
        figures=_get_figures(model, images),
        previews=select_previews(run.previews, PREVIEW_COUNT, progress.step),
        evaluations=run.get_results("evaluation", model.weights_hash, model.step),
        audit=audit,
        flagged=flagged,
        class_names=images.class_names,
    )


def _get_figures(model: TrainedModel, images: ImageDataset) -> Sections:
    """Return the figures that no result changes, which `evaluate` and `audit` reuse."""
    path, history = model.run.directory / FIGURE_CACHE, model.progress.curve()
    key = compute_short_hash(
        [__version__, model.weights_hash, model.progress.step, history, images.fingerprint(True)]
    )
    with suppress(OSError, KeyError, TypeError, ValueError):  # missing, stale or corrupt
        return _read_figures(path, key)
    sections = _create_figures(model, images.split(model.run.settings.hold_out)[0])
    if sections["outputs"]:
        encoded = {
            name: [(caption, b64encode(png).decode(), legend) for caption, png, legend in section]
            for name, section in sections.items()
        }
        write_json(path, {key: encoded})
    return sections


def _read_figures(path: Path, key: str) -> Sections:
    return {
        name: [Figure(caption, b64decode(png), legend) for caption, png, legend in section]
        for name, section in json.loads(path.read_bytes())[key].items()
    }


def _create_figures(model: TrainedModel, train: ImageDataset) -> Sections:
    count = OUTPUT_PIXEL_BUDGET // model.run.image_spec.pixel_count
    fake = model.samples(min(max(count, MIN_OUTPUT_COUNT), MAX_OUTPUT_COUNT))
    queries = fake[:NEAREST_COUNT]
    nearest = make_pair_grid(queries, train[NearDuplicateDetector(train).match(queries).source])
    samples = make_grid(fake[:SAMPLE_COUNT])
    return {
        "samples": [_create_grid_figure("Samples from the first seeds, not selected.", samples)],
        "curves": figures.plot_training_curves(model.progress.losses, model.progress.curve()),
        "nearest": [
            _create_grid_figure("Samples, each to the left of its nearest training image.", nearest)
        ],
        "interpolations": [_create_interpolation_figure(model)],
        "outputs": _plot_discriminator_outputs(model, train.sample(len(fake)), fake),
    }


def _create_interpolation_figure(model: TrainedModel) -> Figure:
    sampler, frame_count = model.sampler, INTERPOLATION_FRAME_COUNT
    seeds = np.arange(INTERPOLATION_COUNT).repeat(frame_count)
    labels = model.run.data.get_round_robin_labels(seeds)
    start, end = (
        sampler.map_latents(sampler.latents(seeds + offset), labels)
        for offset in (0, INTERPOLATION_COUNT)
    )
    fractions = np.tile(np.linspace(0, 1, frame_count), INTERPOLATION_COUNT)
    latents = blend_latents(start, end, fractions.reshape(-1, *[1] * (start.ndim - 1)))
    grid = make_grid(sampler.from_latents(latents, labels), frame_count)
    return _create_grid_figure("Each row moves between two latents.", grid)


def _plot_discriminator_outputs(
    model: TrainedModel, real: ImageDataset, fake: ImageDataset
) -> list[Figure]:
    try:
        predict = model.predict_discriminator
    except DataError as error:  # its pretrained backbone could not be downloaded
        log.warning(f"The report omits the discriminator's outputs. {error}")
        return []
    channels = model.run.image_spec.channels  # a dataset drops channels that its images do not use
    real_images, fake_images = (convert_channels(x[:], channels) for x in (real, fake))
    real_outputs = predict(real_images, real.labels if model.run.settings.conditional else None)
    charts = [figures.plot_outputs(real_outputs, predict(fake_images, fake.labels))]
    if real.labels is not None:
        charts.append(figures.plot_outputs_by_class(real_outputs, real.labels))
    return charts


def _create_flagged_figure(model: TrainedModel, images: ImageDataset, audit: Values) -> Figure:
    count = min(FLAGGED_COUNT, OUTPUT_PIXEL_BUDGET * 4 // model.run.image_spec.pixel_count)
    seeds = np.array(audit["flagged"][:count])
    labels = model.run.data.sample_stratified_labels(audit["count"])
    samples = model.sampler.from_seeds(seeds, None if labels is None else labels[seeds])
    sources = images.split(model.run.settings.hold_out)[0][audit["sources"][:count]]
    caption = "Flagged samples, each to the left of its source."
    return _create_grid_figure(caption, make_pair_grid(samples, sources))


def _create_grid_figure(caption: str, grid: np.ndarray) -> Figure:
    reduced = to_pil_image(grid).reduce(math.ceil(grid.shape[1] / MAX_GRID_WIDTH))
    return Figure(caption, encode_png(np.atleast_3d(reduced)))
