"""The `evaluate` command."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict, cast

import numpy as np

from ksd_tf.commands import scoring
from ksd_tf.config.defaults import Values
from ksd_tf.config.options.evaluate import EvaluateOptions
from ksd_tf.data.datasets import DatasetSource
from ksd_tf.data.image_dataset import ImageDataset
from ksd_tf.errors import DataError, SettingsError
from ksd_tf.files import compute_short_hash
from ksd_tf.metrics.evaluator import Evaluator, require_min_count
from ksd_tf.runs.run import Run

if TYPE_CHECKING:
    from ksd_tf.metrics.features.lpips import LPIPS


class EvaluateResult(TypedDict):
    """The result of `evaluate`."""

    frechet: float
    """The Fréchet distance between Gaussians fitted to the real and fake features."""
    kid: float
    """The unbiased kernel distance."""
    kid_std: float
    """The standard error of `kid`."""
    precision: float
    """The fraction of fake images within a real image's 3-neighbor ball."""
    recall: float
    """The fraction of real images within a fake image's 3-neighbor ball."""
    density: float
    """The mean number of real 5-neighbor balls that hold a fake image, divided by 5."""
    coverage: float
    """The fraction of real 5-neighbor balls that hold a fake image."""
    floor: Values | None
    """The same metrics for real images against other real images, with `real_count` and
    `fake_count`. If those are smaller than requested, `matched` scores the fakes at them."""
    protocol: Values
    """Everything that must be equal for two evaluations to be comparable."""
    available: dict[str, int]
    """How many `real` and `fake` images there were to sample from."""
    fid: NotRequired[float]
    """Equal to `frechet`. Present only with the Inception weights of 2015."""
    inception_score: NotRequired[float]
    """The Inception Score. Present only with the Inception weights of 2015."""
    inception_score_std: NotRequired[float]
    """Its standard deviation over 10 splits."""
    classifier_score: NotRequired[float]
    """The Inception Score's formula, with any other classifier."""
    classifier_score_std: NotRequired[float]
    """Its standard deviation over 10 splits."""
    by_class: NotRequired[list[Values]]
    """If the real images have labels: the `class`, counts and metrics of each class."""
    classes_from: NotRequired[str]
    """How the fake images were assigned to classes, as a phrase."""
    lpips_diversity: NotRequired[float]
    """With `lpips`: the mean distance within random pairs of fake images."""
    lpips: NotRequired[Values]
    """With `lpips`: the distances of the `fake` and `real` pairs, and LPIPS's `protocol`."""
    trained_on: NotRequired[int | None]
    """With a run and `real`: how many of the available real images the run trained on. None if
    the run's dataset is missing or has changed."""
    step: NotRequired[int]
    """With a run: the step of the generator."""
    report: NotRequired[str]
    """The run's HTML report, if the real images are its own."""


def evaluate(run: str | Path | None = None, **options: Any) -> EvaluateResult:
    """Score a run's samples, or the `fake` images, against real images.

    Args:
        run: A run directory. The result is stored in it.
        **options: Fields of `EvaluateOptions`. `real` and `fake` may also be arrays of images
            (N, H, W, C), or tuples of those and labels (N,).

    Returns:
        What `ksd-tf evaluate --json` prints.
    """
    parsed, sources = scoring.parse_dataset_options(EvaluateOptions, options, ("real", "fake"))
    scoring.require_scoring_counts(parsed)
    if run and "fake" not in sources:
        result = _evaluate_run(Run.open(run), sources.get("real"), parsed)
    elif not run and len(sources) == 2:
        result = _evaluate_datasets(sources["real"], sources["fake"], parsed)
    else:
        raise SettingsError("Pass a run directory, or both --real and --fake.")
    return cast(EvaluateResult, result)


def _evaluate_datasets(
    real_source: DatasetSource, fake_source: DatasetSource, options: EvaluateOptions
) -> Values:
    options = options.resolve_scoring(real_source.name)
    assert options.count and options.real_count
    real = real_source.load(options.preprocessing())
    fake = fake_source.load(real.preprocessing.for_other_dataset())
    require_min_count("The number of real images", len(real))
    require_min_count("The number of fake images", len(fake))
    extractor, lpips = scoring.create_extractor(options), _create_lpips(options)
    evaluator = Evaluator(extractor, real, options.real_count, real_source.label, _get_split(real))
    return evaluator.compute_detailed_metrics(fake, options.count, lpips)


def _evaluate_run(run: Run, real_source: DatasetSource | None, options: EvaluateOptions) -> Values:
    selection = scoring.get_run_selection(options, "--real", real_source is not None)
    options = options.resolve_scoring(run.settings.dataset, run.settings.feature_discriminator)
    assert options.count and options.real_count
    extractor, lpips = scoring.create_extractor(options), _create_lpips(options)
    from ksd_tf.commands.report import write_report
    from ksd_tf.inference.trained_model import TrainedModel, load_run_dataset

    model = TrainedModel(run)
    images, is_run_dataset = load_run_dataset(run, real_source, "--real", selection)
    if real_source and not is_run_dataset:
        split = _get_split(images)
        evaluator = Evaluator(extractor, images, options.real_count, real_source.label, split)
    else:
        evaluator = scoring.create_run_evaluator(extractor, run, images, options.real_count)
    result = evaluator.compute_detailed_metrics(model.samples(options.count), options.count, lpips)
    result["step"] = model.step
    if real_source:
        available_count = result["available"]["real"]
        result["trained_on"] = (
            available_count if is_run_dataset else _count_trained_on(run, real_source, images)
        )

    stored = run.get_results("evaluation", model.weights_hash, model.step)
    # An earlier result under the same protocol may have LPIPS, which is kept.
    earlier = next((other for other in stored if other["protocol"] == result["protocol"]), {})
    key = compute_short_hash([model.step, result["protocol"]])
    run.add_result("evaluation", model.weights_hash, key, earlier | result)
    if is_run_dataset:
        write_report(model, images)
        result["report"] = str(run.report)
    return result


def _count_trained_on(run: Run, source: DatasetSource, images: ImageDataset) -> int | None:
    """Return how many of `images` are in the run's training split, if that can be loaded."""
    from ksd_tf.inference.trained_model import load_run_dataset

    try:
        run_images, _ = load_run_dataset(run, None, "--real")
    except DataError:
        return None
    train = run_images.split(run.settings.hold_out)[0]
    versions = [images]
    if run.preprocessing.data_version != images.preprocessing.data_version:
        with suppress(DataError):  # an older run's decoder may give one file other pixels
            versions.append(source.load(run.preprocessing))
    counts = (np.isin(v.digests, train.digests).sum() for v in versions if len(v) == len(images))
    return int(max(counts))


def _get_split(images: ImageDataset) -> str:
    return images.preprocessing.split or "all"


def _create_lpips(options: EvaluateOptions) -> LPIPS | None:
    if not options.lpips:
        return None
    from ksd_tf.metrics.features.lpips import LPIPS

    with scoring.add_download_advice("Or name copies with --lpips-weights and --lpips-heads."):
        return LPIPS(options.lpips_weights, options.lpips_heads)
