"""A run directory: its settings, its dataset's metadata and its files."""

import platform
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock, Timeout

from ksd_tf import __version__
from ksd_tf.config.defaults import Values
from ksd_tf.config.image_spec import ImageSpec
from ksd_tf.config.preprocessing import LoadConfig
from ksd_tf.config.settings import Settings
from ksd_tf.errors import RunError, UnknownNameError
from ksd_tf.files import TEMPORARY_SUFFIX, compute_short_hash, write_json
from ksd_tf.outputs import LOCK_NAME, RUN_RECORD
from ksd_tf.runs import checkpoints
from ksd_tf.runs.checkpoints import Checkpoint
from ksd_tf.runs.format import FORMAT_VERSION, read_record

SAVED_DATASET_NAME = "dataset.npz"
LIBRARIES = ("tensorflow", "keras", "numpy", "pillow")


@dataclass(frozen=True)
class DataRecord:
    """What a run stores about its dataset. The field names are keys of `run.json`."""

    label: str
    fingerprint: str
    count: int
    held_out: int
    channels: int
    class_names: list[str]  # empty unless the run is conditional
    class_counts: list[int]
    preprocessing: Values | None = None  # `ImageDataset.preprocessing`; None in format 1
    label_origin: str | None = None

    def sample_stratified_labels(self, count: int) -> np.ndarray | None:
        """Return int32 labels (count,) in the training set's proportions, in a fixed order."""
        if not self.class_names:
            return None
        cumulative = np.cumsum(self.class_counts) / sum(self.class_counts)
        labels = np.searchsorted(cumulative, (np.arange(count) + 0.5) / count).astype(np.int32)
        return np.random.RandomState(0).permutation(labels)

    def get_round_robin_labels(self, seeds: np.ndarray) -> np.ndarray | None:
        """Return `seeds % num_classes` as int32, or None if the run is unconditional."""
        return (seeds % len(self.class_names)).astype(np.int32) if self.class_names else None


@dataclass(frozen=True)
class Run:
    """The content of a run directory's `run.json`, and the paths of its other files."""

    directory: Path
    settings: Settings
    """Resolved: every automatic choice has its value."""
    data: DataRecord
    overrides: Values = field(default_factory=dict)
    """The settings that the user passed. A run with no checkpoint restarts from these."""
    stored_id: str | None = None
    """See `run_id`."""
    last_format_1_step: int = 0
    """Results keyed by step alone, as in format 1, describe this run only up to this step."""

    @classmethod
    def open(cls, directory: str | Path) -> Self:
        """Read the run in `directory`. This imports no plugin and does not load TensorFlow."""
        path = Path(directory).expanduser() / RUN_RECORD
        if not path.is_file():
            raise RunError(f"{directory} is not a run directory: it has no {RUN_RECORD}.")
        record = read_record(path)
        try:
            values = record["settings"]
            if values["dataset"] == f"./{SAVED_DATASET_NAME}":
                values["dataset"] = str(path.parent.resolve() / SAVED_DATASET_NAME)
            settings, data = Settings.from_dict(values), DataRecord(**record["data"])
            if record["format_version"] == 1:
                overrides = {name: value for name, value in values.items() if value is not None}
                return cls(path.parent, settings, data, overrides, None, sys.maxsize)
            return cls(
                path.parent,
                settings,
                data,
                dict(record["overrides"]),
                str(record["run_id"]),
                int(record["last_format_1_step"]),
            )
        except UnknownNameError as error:
            raise RunError(f"Cannot open the run {directory}: {error}") from None
        except (KeyError, TypeError, ValueError) as error:
            raise RunError(f"{path} is corrupt: {error}") from None

    def save(self) -> None:
        """Write `run.json` atomically."""
        settings = self.settings.model_dump()
        if self.settings.dataset == str(self.saved_dataset):  # so that the run can be moved
            settings["dataset"] = f"./{SAVED_DATASET_NAME}"
        versions = {"ksd-tf": __version__, "python": platform.python_version()}
        record = {
            "format_version": FORMAT_VERSION,
            "run_id": self.run_id,
            "settings": settings,
            "overrides": self.overrides,
            "data": asdict(self.data),
            "last_format_1_step": self.last_format_1_step,
            "versions": versions | {name: version(name) for name in LIBRARIES},
        }
        write_json(self.directory / RUN_RECORD, record)

    @property
    def run_id(self) -> str:
        """A hash of the directory in which the run started, which its exports record."""
        return self.stored_id or compute_short_hash(str(self.directory.resolve()), 8)

    @property
    def image_spec(self) -> ImageSpec:
        assert self.settings.resolution  # a run stores its resolved settings
        return ImageSpec.from_resolution(self.settings.resolution, self.data.channels)

    @property
    def preprocessing(self) -> LoadConfig:
        """The config that loads the dataset as it was decoded, labeled and split for this run."""
        return LoadConfig.from_stored(self.settings, self.data.preprocessing)

    @property
    def name(self) -> str:
        return self.directory.resolve().name

    @property
    def checkpoints(self) -> Path:
        return self.directory / "checkpoints"

    @property
    def previews(self) -> Path:
        return self.directory / "previews"

    @property
    def report(self) -> Path:
        return self.directory / "report.html"

    @property
    def saved_dataset(self) -> Path:
        """The file that holds a dataset that was passed as an array."""
        return self.directory.resolve() / SAVED_DATASET_NAME

    @property
    def input_paths(self) -> list[Path]:
        """The files and directories that the run depends on, which no output may change."""
        paths = [Path(self.settings.dataset)] if Path(self.settings.dataset).is_absolute() else []
        parents = [Path(self.settings.fine_tune)] if self.settings.fine_tune else []
        for directory in (self.directory, *parents):
            paths += [directory / name for name in (RUN_RECORD, SAVED_DATASET_NAME, "previews")]
            paths += [directory / "checkpoints", *directory.glob("checkpoints/*")]
        return paths

    def load_checkpoint(self, groups: Collection[str] | None = None) -> Checkpoint:
        """Return the newest valid checkpoint, with only the arrays of `groups` if passed."""
        if checkpoint := checkpoints.latest(self.checkpoints, groups):
            return checkpoint
        raise RunError(f"{self.directory} has no checkpoint yet. Train it first.")

    def add_result(self, kind: str, weights_hash: str, key: str, result: dict[str, Any]) -> None:
        """Store a result, replacing one with the same `kind`, `weights_hash` and `key`.

        Args:
            kind: "evaluation" or "audit".
            weights_hash: Identifies the generator that `result` describes.
            key: Tells results of one generator apart. For a result that format 1 stored, the
                same key hides that one.
            result: JSON values, with the generator's `step`.
        """
        path = self.directory / "results" / f"{kind}-{key}-{weights_hash[:16]}.json"
        write_json(path, {**result, "format_version": FORMAT_VERSION, "weights_hash": weights_hash})

    def get_results(self, kind: str, weights_hash: str, step: int) -> list[dict[str, Any]]:
        """Return the stored results of `kind` for the generator with these weights and step."""
        results = {}
        # Shorter names first, so that a result replaces the format 1 result with its key.
        for path in sorted(self.directory.glob(f"results/{kind}-*.json"), key=lambda p: p.stem):
            result = read_record(path)
            if "weights_hash" in result:
                is_match = result.pop("weights_hash") == weights_hash
            else:
                is_match = result["step"] == step <= self.last_format_1_step
            if is_match:
                results[path.stem.removesuffix(f"-{weights_hash[:16]}")] = result
        return list(results.values())


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold the exclusive lock of a run or study directory. It ends with the process."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / LOCK_NAME).acquire(blocking=False)
    except Timeout:
        raise RunError(
            f"Another process is using {directory}. Stop it, or use another --out."
        ) from None
    with lock:
        for stale_file in (directory / "checkpoints").glob(f".*{TEMPORARY_SUFFIX}"):
            stale_file.unlink()
        yield
