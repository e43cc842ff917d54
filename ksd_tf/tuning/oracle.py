"""KerasTuner's oracles, with their state in one atomically written file."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import keras_tuner

from ksd_tf.config.options.studies import TuneOptions
from ksd_tf.files import write_json
from ksd_tf.runs.format import FORMAT_VERSION, read_record
from ksd_tf.runtime.private_api import create_oracle_class, restore_tuner_trial

OBJECTIVE, DIVERGED_SCORE = "log_frechet", 1e9
THREE_RUNG_TRIAL_COUNT = 23  # one pass of Hyperband with three rungs; fewer trials get two rungs


class AtomicStateMixin:
    """Replaces KerasTuner's state files, which a kill can leave incomplete."""

    path: Path
    trials: dict[str, Any]

    def save(self: Any) -> None:
        trials = [trial.get_state() for trial in self.trials.values()]
        state = {"format_version": FORMAT_VERSION, "oracle": self.get_state(), "trials": trials}
        write_json(self.path, state)

    def restore(self: Any) -> None:
        state = read_record(self.path)
        self.trials = {trial["trial_id"]: restore_tuner_trial(trial) for trial in state["trials"]}
        self.set_state(state["oracle"])
        # KerasTuner saves just before it removes a finished trial from `ongoing_trials`.
        self.ongoing_trials = {
            tuner_id: trial
            for tuner_id, trial in self.ongoing_trials.items()
            if trial.status == "RUNNING"
        }

    def score_trial(self, trial: Any) -> None:
        trial.score, trial.best_step = trial.metrics.get_best_value(OBJECTIVE), 0
        # A diverged trial ranks last, but an outlier would flatten the Gaussian process.
        if trial.score >= DIVERGED_SCORE:
            scores = [other.score for other in self.trials.values() if other is not trial]
            trial.score = max((score for score in scores if score is not None), default=10.0) + 1


def open_oracle(path: Path, names: Iterable[str], options: TuneOptions, seed: int) -> Any:
    """Return an oracle that proposes a position from 0 to 1 for each of `names`.

    Args:
        path: Its state file, which is restored if it exists.
        names: The searched settings.
        options: The search's `method` and number of `trials`.
        seed: The seed of its proposals.
    """
    positions = keras_tuner.HyperParameters()
    for name in names:
        positions.Float(name, 0.0, 1.0)
    proposal_count = options.trials - 1  # the defaults are the other trial
    max_epochs = 9 if proposal_count >= THREE_RUNG_TRIAL_COUNT else 3
    methods: dict[str, tuple[type, dict[str, Any]]] = {
        "bayesian": (keras_tuner.oracles.BayesianOptimizationOracle, {"num_initial_points": 4}),
        "random": (keras_tuner.oracles.RandomSearchOracle, {}),
        "hyperband": (
            keras_tuner.oracles.HyperbandOracle,
            {"max_epochs": max_epochs, "hyperband_iterations": None},
        ),
    }
    base_class, method_arguments = methods[options.method]
    oracle_class = type(
        "Oracle", (AtomicStateMixin, create_oracle_class(base_class)), {"path": path}
    )
    oracle = oracle_class(
        objective=keras_tuner.Objective(OBJECTIVE, "min"),
        hyperparameters=positions,
        # Each random value takes the next seed, so neighboring seeds must start far apart.
        seed=1 + seed * 100_003 % 2**31,
        **method_arguments,
    )
    if path.exists():
        oracle.restore()
    oracle.max_trials, oracle.verbose = proposal_count, 0
    return oracle


def report_trial(oracle: Any, trial: Any, frechet: float | None) -> None:
    """End `trial` with its Fréchet distance, which is None if it diverged."""
    score = DIVERGED_SCORE if frechet is None else math.log(frechet + 1e-12)
    oracle.update_trial(trial.trial_id, {OBJECTIVE: score})
    trial.status = "COMPLETED"
    oracle.end_trial(trial)
