"""A study: the directory, record and shared settings of the runs of `tune` or `compare`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ksd_tf.commands import scoring
from ksd_tf.commands.planning import Plan, plan_run, read_overrides
from ksd_tf.config import resolve
from ksd_tf.config.defaults import PRESETS, Values
from ksd_tf.config.extensions import ARCHITECTURES, LOSSES
from ksd_tf.config.features import DEFAULT_IMAGE_COUNT, DEFAULT_TRIAL_SAMPLE_COUNT
from ksd_tf.config.names import require_known
from ksd_tf.config.options.studies import TrialOptions
from ksd_tf.config.preprocessing import LoadConfig
from ksd_tf.config.settings import Settings
from ksd_tf.data.datasets import DatasetSource, locate_dataset
from ksd_tf.data.image_dataset import ImageDataset
from ksd_tf.files import write_json
from ksd_tf.metrics.evaluator import Evaluator
from ksd_tf.outputs import (
    RUN_RECORD,
    STUDY_RECORD,
    has_record,
    require_output_directory,
    require_work_directory,
)
from ksd_tf.runs import checkpoints
from ksd_tf.runs.format import FORMAT_VERSION, read_record
from ksd_tf.runs.run import SAVED_DATASET_NAME, Run
from ksd_tf.tuning.space import UNSEARCHABLE

type StudyKind = Literal["tune", "compare"]
SCORING_NAMES = ("features", "count", "real_count")


@dataclass(frozen=True)
class StudyRequest[T: TrialOptions]:
    """What the user asked of a study.

    Attributes:
        kind: The command.
        options: The command's own options.
        overrides: The settings that the user passed for every run.
        source: The dataset.
    """

    kind: StudyKind
    options: T
    overrides: Values
    source: DatasetSource

    def get_directory(self, search_identity: Values) -> Path:
        """Return `out`, or the default directory, which the same command finds again.

        Every name and value that is hashed here is part of the stored format.
        """
        if "out" in self.overrides:
            return Path(self.overrides["out"]).expanduser()
        identity = self.overrides | search_identity
        identity |= {f"trial_{name}": self.overrides.get(name) for name in resolve.BUDGET}
        scoring_values = self.options.model_dump(include=set(SCORING_NAMES), exclude_none=True)
        format_1_defaults = {"features": "builtin", "count": DEFAULT_TRIAL_SAMPLE_COUNT}
        format_1_directory, directory = (
            resolve.get_default_directory(identity | values, self.source.name, self.kind)
            for values in (format_1_defaults | scoring_values, scoring_values)
        )
        is_stored = has_record(format_1_directory, STUDY_RECORD)
        if is_stored and read_record(format_1_directory / STUDY_RECORD)["format_version"] == 1:
            return format_1_directory
        return directory


def parse_study_request[T: TrialOptions](
    kind: StudyKind, options_class: type[T], values: Values
) -> StudyRequest[T]:
    """Validate `values`, which mix the fields of `options_class` and of `Settings`."""
    option_names = options_class.model_fields
    for name in values:
        require_known("setting", name, [*option_names, *Settings.model_fields])
    options = options_class.from_dict({k: v for k, v in values.items() if k in option_names})
    scoring.require_scoring_counts(options)
    overrides, source = read_overrides({k: v for k, v in values.items() if k not in option_names})
    dataset = resolve.merge_defaults(overrides).get(
        "dataset", Settings.model_fields["dataset"].default
    )
    return StudyRequest(kind, options, overrides, source or locate_dataset(dataset))


class Study:
    """Makes every automatic choice once, or reads it from the directory. It writes nothing yet.

    Args:
        request: What the user asked for.
        directory: From `request.get_directory`.
        loss: The loss of `defaults`. Default: that of `request.overrides`.
        default_budget_fraction: Without a budget, a run gets this fraction of the preset's.

    Attributes:
        defaults: The resolved settings of a run that varies nothing.
        dataset_label: The dataset's name, without local directories.
        budget: `steps` and `max_minutes` of a full trial. Either may be None.
        sample_count: How many samples each run is scored on.
        evaluator: Scores those samples.
    """

    def __init__(
        self,
        request: StudyRequest[Any],
        directory: Path,
        loss: str | None = None,
        default_budget_fraction: float = 1.0,
    ) -> None:
        self._request, self._source, self.directory = request, request.source, directory
        require_output_directory(directory, [self._source.path])
        is_stored = require_work_directory(directory, STUDY_RECORD)
        self._record = read_record(directory / STUDY_RECORD) if is_stored else {}
        self._images: ImageDataset | None = None
        self._settings: Values = self._record.get("settings", {})
        stored_identity = self._record.get("identity", {})

        # Trials differ in length, so no budget may take part in the automatic choices.
        run = self.plan_trial("-", {"loss": loss} if loss else {}).run
        self.defaults, self._data, self.dataset_label = run.settings, run.data, run.data.label
        if not self._settings:
            self._settings = resolve.select_training_settings(run.settings.model_dump())

        if request.overrides.keys() & resolve.BUDGET:
            self.budget = {name: request.overrides.get(name) for name in resolve.BUDGET}
        elif is_stored:
            self.budget = {name: stored_identity.get(name) for name in resolve.BUDGET}
        else:
            self.budget = scale_budget(run.settings.model_dump(), default_budget_fraction)

        stored_scoring = {"real_count": DEFAULT_IMAGE_COUNT} | stored_identity if is_stored else {}
        scoring_values = {
            name: getattr(request.options, name) or stored_scoring.get(name)
            for name in SCORING_NAMES
        }
        self._scoring = request.options.model_copy(update=scoring_values).resolve_scoring(
            self._source.name, run.settings.feature_discriminator
        )
        self.sample_count: int = self._scoring.count
        extractor = scoring.create_extractor(self._scoring)
        assert self._images is not None
        self.evaluator: Evaluator = scoring.create_run_evaluator(
            extractor, run, self._images, self._scoring.real_count
        )

    def register(self, search_identity: Values) -> None:
        """Write the record of a new study, or check that a stored one is the same study."""
        identity = resolve.select_training_settings(self._request.overrides)
        identity.pop("dataset", None)  # it is compared by content, so it may move
        identity |= self.defaults.model_dump(include={"preset", "resolution"})
        identity |= search_identity | self.budget
        identity |= self._scoring.model_dump(include=set(SCORING_NAMES))
        identity |= {
            "verb": self._request.kind,
            "dataset fingerprint": self._data.fingerprint,
            "weights": self.evaluator.extractor.protocol["weights"],
        }
        path = self.directory / STUDY_RECORD
        if not path.exists():
            record = {
                "format_version": FORMAT_VERSION,
                "identity": identity,
                "settings": self._settings,
                "preprocessing": self._data.preprocessing,
            }
            write_json(path, record)
        stored = {"real_count": DEFAULT_IMAGE_COUNT} | read_record(path)["identity"]
        resolve.require_same(stored, dict.fromkeys(stored) | identity, str(self.directory))
        if self._source.arrays is not None:  # saved once, not by each run
            saved = self.directory / SAVED_DATASET_NAME
            self._source = locate_dataset(saved) if saved.exists() else self._source.save(saved)

    def get_run_directory(self, name: str) -> Path:
        """Return the directory of the study's run called `name`."""
        return self.directory / "runs" / name

    def plan_trial(self, name: str, varied: Values) -> Plan:
        """Plan the run `name`, which has the shared settings but for `varied` and its budget."""
        directory = self.get_run_directory(name)
        overrides = self._request.overrides.copy()
        for budget_name in resolve.BUDGET:
            overrides.pop(budget_name, None)
        overrides |= varied | {"out": str(directory), "dataset": self._source.name}
        if not checkpoints.paths(directory / "checkpoints"):  # or it resumes with its own settings
            overrides = self._get_shared_settings(overrides) | overrides
        overrides = {name: value for name, value in overrides.items() if value is not None}
        return plan_run(overrides, self._load_dataset, self._source)

    def _get_shared_settings(self, overrides: Values) -> Values:
        """Return the study's settings, without those that another loss or architecture sets."""
        settings = self._settings
        if self._record.get("format_version") == 1:
            settings = self._read_format_1_settings(overrides.get("loss"))
        replaced_names: set[str] = set()
        for name, registry in (("loss", LOSSES), ("architecture", ARCHITECTURES)):
            if name in settings and overrides.get(name, settings[name]) != settings[name]:
                replaced_names |= registry[settings[name]].defaults.keys()
                replaced_names |= registry[overrides[name]].defaults.keys()
                if name == "architecture":  # the automatic rules, such as r1's, depend on it
                    shared_names = {*PRESETS[settings["preset"]], *UNSEARCHABLE, "batch_size"}
                    replaced_names |= settings.keys() - shared_names
        return {name: value for name, value in settings.items() if name not in replaced_names}

    def _read_format_1_settings(self, loss: str | None) -> Values:
        """Format 1 recorded no settings, and presets change, so take them from a stored run."""
        patterns = ["defaults"]
        if self._request.kind == "compare":
            patterns = [f"{loss}-seed-*", "*-seed-*"]
        for pattern in patterns:
            for path in sorted(self.directory.glob(f"runs/{pattern}/{RUN_RECORD}")):
                return resolve.select_training_settings(Run.open(path.parent).settings.model_dump())
        return resolve.select_training_settings(self._record["identity"])

    def _load_dataset(self, source: DatasetSource, preprocessing: LoadConfig) -> ImageDataset:
        """Load the dataset once. A stored study decodes and splits it as it first did."""
        if self._images is None:
            if self._record:
                preprocessing = LoadConfig.from_stored(
                    preprocessing, self._record.get("preprocessing")
                )
            self._images = source.load(preprocessing)
        return self._images


def scale_budget(budget: Values, fraction: float) -> Values:
    """Return `fraction` of the `steps` and `max_minutes` in `budget`. None stays None."""
    steps, minutes = budget["steps"], budget["max_minutes"]
    return {
        "steps": steps and max(round(steps * fraction), 1),
        "max_minutes": minutes and minutes * fraction,
    }
