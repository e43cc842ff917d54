import shlex
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ksd_tf.config.settings import Settings
from ksd_tf.errors import DivergedError
from ksd_tf.runs import checkpoints
from ksd_tf.runs.run import Run
from ksd_tf.training import evaluation_schedule
from ksd_tf.training.diagnostics import (
    TrainingFailedError,
    count_symptoms,
    detect_failures,
    diagnose_training,
    get_advice,
)
from ksd_tf.training.executor import TrainStepExecutor, reuse_compiled_steps
from tests.helpers import TINY_FLAGS
from tests.training_helpers import train_tiny

HEALTHY = {
    "fake_gradient_norm": 1.0,
    "variance_ratio": 1.0,
    "separation": 1.0,
    "discriminator_accuracy": 1.0,
}


@pytest.fixture(scope="module", autouse=True)
def _share_the_compiled_step():
    with reuse_compiled_steps():
        yield


@pytest.fixture(autouse=True)
def _score_few_samples(monkeypatch):
    monkeypatch.setattr(evaluation_schedule, "CPU_SAMPLE_PIXELS", 1)


@pytest.fixture
def fake_statistics(monkeypatch):
    """A function that replaces training with healthy statistics, but for `name` in a range."""

    def install(name, value, first_step, last_step=np.inf):
        def run_steps(self, count):
            steps = self.gan.step.numpy() + 1 + np.arange(count)
            self.gan.step.assign(steps[-1])
            healthy = HEALTHY | {"generator_loss": 1.0, "discriminator_loss": 1.0}
            statistics = {key: np.full(count, x, np.float32) for key, x in healthy.items()}
            statistics["discriminator_loss"] += steps % 2
            statistics[name][(steps >= first_step) & (steps <= last_step)] = value
            return statistics

        monkeypatch.setattr(TrainStepExecutor, "run_steps", run_steps)

    return install


@given(st.lists(st.booleans(), min_size=1), st.integers(0, 10))
def test_symptom_count_matches_a_loop(symptoms, count):
    actual, expected = count_symptoms(np.array(symptoms), count, 2), []
    for has_symptom in symptoms:
        count = count + 1 if has_symptom else max(count - 2, 0)
        expected.append(count)
    assert actual.tolist() == expected


def test_saturated_kernel_stops_the_command_and_exports_nothing(source, cli):
    flags = ["--dataset", source, "--gain=1e5", "--barrier=0", "--logit=0", "--steps=5000"]
    status, _, err = cli("train", *TINY_FLAGS, *flags, "--out=run")
    assert status == 1 and "has stalled" in err and "(step 100)" in err
    assert not Path("saved_models").exists()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("fake_gradient_norm", 0, "stalled.*step 109"),
        ("variance_ratio", 1e-4, "collapsed.*step 309"),
        ("separation", 1e3, "unbeatable.*step 309"),
        ("discriminator_loss", 0, "unbeatable.*step 310"),
    ],
)
def test_failure_is_found_at_one_step_whatever_the_calls_and_resumes(
    name, value, message, source, fake_statistics
):
    fake_statistics(name, value, first_step=10)
    settings = {"dataset": source, "score_every": 1000, "barrier": 0}
    train_tiny(**settings, steps=50, steps_per_execution=1)
    with pytest.raises(TrainingFailedError, match=f"{message}.*step 50 is kept"):
        train_tiny(**settings, steps=1000, steps_per_execution=77)
    assert Run.open("run").load_checkpoint().progress.step == 50


def create_statistics(count, **values):
    losses = {"discriminator_loss": np.arange(count) % 2}
    return {
        k: np.broadcast_to(v, count).astype("f4") for k, v in (HEALTHY | losses | values).items()
    }


@pytest.mark.parametrize("scale", [1e-7, 1, 1e4])
def test_healthy_loss_of_any_scale_is_not_a_failure(scale):
    # It starts with a spike, as the barrier does from a saturated start.
    values = scale * np.append(300, np.random.default_rng(0).normal(1, 0.2, 1999).clip(0.5))
    statistics = create_statistics(2000, fake_gradient_norm=values, discriminator_loss=values)
    assert detect_failures(statistics, {}, Settings()) == {}


def test_barrier_is_given_time_to_end_a_stall():
    statistics = create_statistics(1000, fake_gradient_norm=0)
    assert detect_failures(statistics, {}, Settings(barrier=0)) == {"stall": 99}
    assert detect_failures(statistics, {}, Settings(barrier=1)) == {"stall": 499}


def test_temporary_symptom_does_not_stop_a_run(source, fake_statistics, caplog):
    fake_statistics("variance_ratio", 0, first_step=1, last_step=299)
    assert train_tiny(dataset=source, steps=800, score_every=1000).failure_state["collapse"] == 0
    assert "collapsed" not in caplog.text


def test_without_stop_on_failure_a_stall_is_reported_once(source, fake_statistics, caplog):
    fake_statistics("fake_gradient_norm", 0, first_step=1)
    history = train_tiny(
        dataset=source, steps=300, score_every=1000, barrier=0, stop_on_failure=False
    )
    assert history.step == 300 and history.final["saturated"]
    assert caplog.text.count("has stalled") == 1


def test_non_finite_step_inside_a_call_is_never_saved(source, fake_statistics):
    fake_statistics("generator_loss", np.nan, first_step=15, last_step=15)
    with pytest.raises(DivergedError, match=r"not finite at step 15.*step 11 is kept"):
        train_tiny(dataset=source, steps=50, steps_per_execution=10, checkpoint_minutes=0)
    assert [path.stem[-2:] for path in checkpoints.paths(Path("run/checkpoints"))] == ["11", "01"]


def test_non_finite_weight_with_finite_losses_is_never_saved(source, monkeypatch):
    run_steps = TrainStepExecutor.run_steps

    def run_and_corrupt(self, count):
        statistics = run_steps(self, count)
        if self.gan.step.numpy() == 5:
            weight = self.gan.discriminator.weights[0]
            weight.assign(weight * np.nan)
        return statistics

    monkeypatch.setattr(TrainStepExecutor, "run_steps", run_and_corrupt)
    with pytest.raises(DivergedError, match=r"A weight is not finite.*Nothing was exported"):
        train_tiny(dataset=source, steps=5)
    assert not checkpoints.paths(Path("run/checkpoints"))


def test_divergence_advice_names_float32_only_to_other_precisions():
    assert "float32" not in get_advice("divergence", Settings(precision="float32"))
    assert "--precision float32" in get_advice("divergence", Settings(precision="float16"))


@pytest.mark.parametrize("loss", ["ksd_uniform", "hinge"])
@pytest.mark.parametrize("kind", ["divergence", "stall", "collapse", "unbeatable"])
def test_advice_changes_settings_that_the_loss_uses(kind, loss):
    settings = Settings(loss=loss, precision="float32")
    words = shlex.split(get_advice(kind, settings).replace(",", " ").removesuffix("."))
    changes = {a[2:].replace("-", "_"): b for a, b in pairwise(words) if a.startswith("--")}
    advised = Settings.from_dict(settings.model_dump() | changes)
    assert changes and all(getattr(advised, name) != getattr(settings, name) for name in changes)
    assert loss != "hinge" or changes.keys().isdisjoint({"sigma", "barrier", "logit"})


def test_diagnostics_report_mode_collapse_and_overfitting():
    run = Run.open(Path(__file__).parent / "fixtures/format-1/run")
    healthy = {"step": 20_000, "spread": 0.9, "gap": 0.1}
    assert not diagnose_training(healthy, run)
    assert not diagnose_training(healthy | {"spread": 0.01, "step": 10}, run)
    assert "collapsed" in diagnose_training(healthy | {"spread": 0.01}, run)["collapse"]
    assert "overfitting" in diagnose_training(healthy | {"gap": 0.9}, run)["overfitting"]
