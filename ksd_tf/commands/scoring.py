"""Set-up that the commands which score or audit images share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from os import PathLike
from typing import TYPE_CHECKING

from ksd_tf.config.defaults import Values
from ksd_tf.config.options.evaluate import ScoringOptions
from ksd_tf.config.preprocessing import PreprocessingConfig, SelectionConfig
from ksd_tf.data.datasets import DatasetSource, locate_dataset
from ksd_tf.data.image_dataset import ImageDataset
from ksd_tf.errors import SettingsError
from ksd_tf.metrics.evaluator import Evaluator, require_min_count
from ksd_tf.pretrained.weights import DownloadError
from ksd_tf.runs.run import Run
from ksd_tf.runtime.process import load_tensorflow

if TYPE_CHECKING:
    from ksd_tf.metrics.features.extractor import Extractor


def parse_dataset_options[T: PreprocessingConfig](
    config_class: type[T], values: Values, dataset_names: Iterable[str]
) -> tuple[T, dict[str, DatasetSource]]:
    """Validate a command's options, of which those in `dataset_names` may be arrays.

    Returns:
        The options, and the source of each of `dataset_names` that has a value.
    """
    values = {name: value for name, value in values.items() if value is not None}
    datasets = {name: values[name] for name in dataset_names if name in values}
    arrays = {name for name, value in datasets.items() if not isinstance(value, str | PathLike)}
    options = config_class.from_dict(values | dict.fromkeys(arrays, "array"))
    return options, {name: locate_dataset(dataset) for name, dataset in datasets.items()}


def get_run_selection(
    options: PreprocessingConfig, flag: str, is_set: bool
) -> SelectionConfig | None:
    """Return the options that select images in the dataset of `flag`, beside a run.

    Raises:
        SettingsError: An option would change the run's own images or their preprocessing.
    """
    selection = options.model_dump(include=set(SelectionConfig.model_fields), exclude_unset=True)
    preprocessing_names = PreprocessingConfig.model_fields.keys() - selection.keys()
    if names := sorted(options.model_fields_set & preprocessing_names):
        raise SettingsError(f"A run keeps its own resolution and preprocessing; remove {names[0]}.")
    if selection and not is_set:
        raise SettingsError(f"With a run, {min(selection)} applies to {flag}, which is missing.")
    return SelectionConfig.from_dict(selection) if selection else None


def require_scoring_counts(options: ScoringOptions) -> None:
    """Raise `DataError` if `count` or `real_count` is too small for the metrics."""
    for name in ("count", "real_count"):
        if count := getattr(options, name):
            require_min_count(name, count)


def create_extractor(options: ScoringOptions) -> Extractor:
    """Return the extractor of resolved `options`. This downloads its weights if necessary."""
    assert options.features
    load_tensorflow()
    from ksd_tf.metrics.features.extractor import Extractor

    advice = "Or use --features builtin, which needs no download, or name a copy with --weights."
    with add_download_advice(advice):
        return Extractor(options.features, options.weights)


def create_run_evaluator(
    extractor: Extractor, run: Run, images: ImageDataset, real_count: int
) -> Evaluator:
    """Return an evaluator against the training split of `images`, the dataset of `run`."""
    train, split = images.split(run.settings.hold_out)[0], "train" if run.data.held_out else "all"
    return Evaluator(extractor, train, real_count, run.data.label, split)


@contextmanager
def add_download_advice(advice: str) -> Iterator[None]:
    """Append `advice` to the message of a `DownloadError`."""
    try:
        yield
    except DownloadError as error:
        raise DownloadError(f"{error} {advice}") from None
