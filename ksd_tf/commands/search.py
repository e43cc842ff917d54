"""Run the trials that an oracle proposes, as the chief of a search or as one of its workers."""

import os
import time
import warnings
from contextlib import nullcontext
from typing import Any

from filelock import FileLock, Timeout

from ksd_tf.commands.study import Study
from ksd_tf.commands.trials import run_trial
from ksd_tf.config.defaults import Values
from ksd_tf.config.options.studies import TuneOptions
from ksd_tf.files import compute_short_hash
from ksd_tf.tuning.oracle import open_oracle, report_trial
from ksd_tf.tuning.remote import connect_to_chief, get_tuner_id, serve_oracle
from ksd_tf.tuning.space import Space

POLL_SECONDS = 0.5


class Search:
    """One process's part in the search over `space`, within the registered `study`."""

    def __init__(self, study: Study, space: Space, options: TuneOptions) -> None:
        self._study, self._space = study, space
        path = study.directory / "oracle.json"
        self._oracle = open_oracle(path, space.dimensions, options, study.defaults.seed)

    def run_chief(self) -> list[Values]:
        """Run trials until all are done, taking over those of dead processes. Return them all."""
        oracle, is_shared = self._oracle, "KERASTUNER_TUNER_ID" in os.environ
        with serve_oracle(oracle) if is_shared else nullcontext():
            defaults = run_trial(self._study, "defaults", {})
            self._run_proposed_trials(oracle)
            while unfinished := list(oracle.ongoing_trials.values()):
                for trial in unfinished:
                    self._claim_and_run_trial(oracle, trial)
        return [defaults, *map(self._run_trial, oracle.trials.values())]

    def run_worker(self) -> None:
        """Run the chief's trials until none are left."""
        with connect_to_chief(self._oracle) as client:
            self._run_proposed_trials(client)

    def _run_proposed_trials(self, oracle: Any) -> None:
        while True:
            with warnings.catch_warnings(action="ignore"):  # from the Gaussian process's fit
                trial = oracle.create_trial(get_tuner_id())
            if trial.status == "STOPPED":
                return
            if trial.status == "RUNNING":
                self._claim_and_run_trial(oracle, trial)
            else:
                time.sleep(POLL_SECONDS)

    def _claim_and_run_trial(self, oracle: Any, trial: Any) -> None:
        """Run `trial`, unless a live process holds its lock. A lock ends with its process."""
        lock = FileLock(self._study.directory / "claims" / trial.trial_id)
        try:
            acquired_lock = lock.acquire(timeout=POLL_SECONDS)
        except Timeout:
            return
        with acquired_lock:
            if oracle.get_trial(trial.trial_id).status == "RUNNING":
                report_trial(oracle, trial, self._run_trial(trial)["frechet"])

    def _run_trial(self, trial: Any) -> Values:
        values, budget_fraction = trial.hyperparameters.values, 1.0
        if "tuner/epochs" in values:
            budget_fraction = values["tuner/epochs"] / self._oracle.max_epochs
        # A trial that Hyperband promotes has the same positions, so it resumes the same run.
        key = compute_short_hash([round(values[name], 6) for name in self._space.dimensions], 6)
        settings = self._space.get_settings(values)
        return run_trial(self._study, f"trial-{key}", settings, budget_fraction)
