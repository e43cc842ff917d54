import csv
import logging
import signal
from itertools import islice, takewhile
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from keras.callbacks import CSVLogger, EarlyStopping, LambdaCallback
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ksd_tf
from ksd_tf.callbacks import augmentation
from ksd_tf.config.image_spec import ImageSpec
from ksd_tf.config.settings import Settings
from ksd_tf.errors import Interrupted, SettingsError
from ksd_tf.metrics.overfitting import compute_overfitting_score
from ksd_tf.runs.checkpoints import TrainingHistory
from ksd_tf.runs.run import Run
from ksd_tf.training import evaluation_schedule
from ksd_tf.training.evaluation_schedule import (
    EvaluationSchedule,
    get_sample_count,
    iterate_evaluation_steps,
)
from ksd_tf.training.executor import TrainStepExecutor, reuse_compiled_steps
from ksd_tf.training.overfitting_probe import OverfittingProbe
from tests.helpers import make_smooth_images
from tests.training_helpers import assert_equal_runs, train_tiny


@pytest.fixture(scope="module", autouse=True)
def _share_the_compiled_step():
    with reuse_compiled_steps():
        yield


@pytest.fixture(autouse=True)
def _score_few_samples(monkeypatch):
    monkeypatch.setattr(evaluation_schedule, "CPU_SAMPLE_PIXELS", 1)


class StopAt(keras.callbacks.Callback):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def on_train_batch_end(self, batch, logs=None):
        self.model.stop_training = batch + 1 == self.step


def test_an_epoch_is_an_evaluation_interval(source, caplog):
    events = []
    recorder = LambdaCallback(
        on_train_begin=lambda logs: events.append("begin"),
        on_epoch_begin=lambda epoch, logs: events.append(f"({epoch}"),
        on_epoch_end=lambda epoch, logs: events.append(f"{epoch})"),
        on_train_end=lambda logs: events.append("end"),
    )
    losses = []
    per_step = LambdaCallback(on_train_batch_end=lambda _, logs: losses.append(logs))
    callbacks = [recorder, per_step, CSVLogger("log.csv", append=True)]
    with caplog.at_level(logging.INFO, "ksd_tf"):
        for steps in (10, 23):
            history = train_tiny(dataset=source, steps=steps, score_every=10, callbacks=callbacks)
    assert " ".join(events) == "begin (0 0) end begin (1 1) (2 2) end"
    assert len(losses) == 23

    with open("log.csv", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [(row["epoch"], row["step"]) for row in rows] == [("0", "10"), ("1", "20"), ("2", "23")]
    assert [float(row["frechet"]) for row in rows] == [row["frechet"] for row in history.curve()]
    expected = np.mean([logs["generator_loss"] for logs in losses[10:20]])
    assert float(rows[1]["generator_loss"]) == pytest.approx(expected)
    assert [(row["step"], row["generator_loss"]) for row in history.losses] == [
        (step, losses[step - 1]["generator_loss"]) for step in (1, 11, 21)
    ]

    preview = Path("run/previews/step-0000000020.png")
    line = next(message for message in caplog.messages if message.startswith("Step 20,"))
    assert all(part in line for part in ("G loss", "D loss", "score", str(preview)))
    summaries = EventAccumulator("run/tensorboard").Reload()
    assert [event.step for event in summaries.Scalars("generator_loss")] == [1, 11, 21]
    assert summaries.Scalars("frechet")[-1].value == pytest.approx(history.final["frechet"])
    assert summaries.Images("samples")[1].encoded_image_string == preview.read_bytes()


def test_stop_training_saves_exactly_that_step(source):
    history = train_tiny(dataset=source, steps=1000, callbacks=[StopAt(17)])
    assert history.step == history.final["step"] == 17
    train_tiny("budget", dataset=source, steps=17)
    assert_equal_runs("run", "budget")


def test_early_stopping_can_restore_an_earlier_generator(source):
    # `step` only rises, so the first epoch is the best.
    stopping = EarlyStopping("step", mode="min", patience=2, restore_best_weights=True)
    history = train_tiny(dataset=source, steps=1000, score_every=5, callbacks=[stopping])
    assert stopping.stopped_epoch == 2
    assert history.step == history.final["step"] == ksd_tf.load_run("run").step == 5
    train_tiny("short", dataset=source, steps=5)
    restored, short = (Run.open(name).load_checkpoint().arrays["last"] for name in ("run", "short"))
    np.testing.assert_equal(restored, short)


def test_error_in_a_callback_loses_no_steps(source):
    def raise_error(epoch, logs):
        raise KeyError("accuracy")

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyError, match="accuracy"):
        callbacks = [LambdaCallback(on_epoch_end=raise_error)]
        train_tiny(dataset=source, steps=100, score_every=7, callbacks=callbacks)
    assert Run.open("run").load_checkpoint().progress.step == 7
    assert signal.getsignal(signal.SIGINT) is handler
    with pytest.raises(SettingsError, match="callbacks must be a list"):
        train_tiny(dataset=source, steps=100, callbacks=[print])


def test_compilation_is_not_timed_and_calls_stay_short(source, monkeypatch):
    clock, counts, run_steps = SimpleNamespace(seconds=0.0), [], TrainStepExecutor.run_steps

    def compile_slowly(self):
        clock.seconds += 1000

    def run_slowly(self, count):
        counts.append(count)
        clock.seconds += count / 8
        if clock.seconds >= 1003:
            signal.raise_signal(signal.SIGINT)
        return run_steps(self, count)

    fake_time = SimpleNamespace(monotonic=lambda: clock.seconds, perf_counter=lambda: clock.seconds)
    monkeypatch.setattr("ksd_tf.training.trainer.time", fake_time)
    monkeypatch.setattr(TrainStepExecutor, "compile", compile_slowly)
    monkeypatch.setattr(TrainStepExecutor, "run_steps", run_slowly)
    with pytest.raises(Interrupted, match="step 25 and saved"):
        train_tiny(dataset=source, max_minutes=1, steps_per_execution=1000)
    assert counts == [1, 4, 4, 4, 4, 4, 4]
    assert Run.open("run").load_checkpoint().progress.seconds == 25 / 8


def test_results_do_not_depend_on_steps_per_execution(source, monkeypatch):
    monkeypatch.setattr(augmentation, "IMAGES_PER_UPDATE", 56)
    monkeypatch.setattr(OverfittingProbe, "measure_overfitting", lambda *_: 1.0)
    for count in (1, 16):
        settings = {"augment": True, "steps_per_execution": count, "score_every": 20}
        history = train_tiny(f"run-{count}", dataset=source, steps=45, **settings)
    assert_equal_runs("run-1", "run-16")
    assert [row["step"] for row in history.curve()] == [20, 40, 45]
    # An update follows every 7 steps of 8 images.
    probabilities = [row["augmentation"] for row in history.curve()]
    assert np.divide(probabilities, probabilities[0]) == pytest.approx([1, 5 / 2, 6 / 2])


def test_rgba_preview_has_the_aspect_ratio_of_the_images():
    images = make_smooth_images(40, 32)[:, :16]
    np.savez("rgba.npz", images=np.concat([images, images[..., :1]], axis=-1))
    history = train_tiny(dataset="rgba.npz", resolution="32x16", channels=4, steps=1)
    with Image.open("run/previews/step-0000000001.png") as preview:
        assert (preview.mode, preview.size) == ("RGBA", (8 * 34 - 2, 8 * 18 - 2))
    assert np.isfinite(history.final["frechet"])


@pytest.mark.parametrize("seconds_per_step", [0.005, 0.3])
@pytest.mark.parametrize(("cost", "min_count", "max_count"), [(0.9, 8, 9), (2.5, 8, 9), (15, 3, 4)])
def test_three_minutes_give_eight_scores_unless_they_are_very_slow(
    seconds_per_step, cost, min_count, max_count, monkeypatch
):
    history = TrainingHistory()
    clock = SimpleNamespace(monotonic=lambda: history.seconds + extra_seconds)
    monkeypatch.setattr(evaluation_schedule, "time", clock)
    schedule, count = EvaluationSchedule(Settings(max_minutes=3), history, 256), 0
    while history.seconds < 180:
        history.step, history.seconds = history.step + 1, history.seconds + seconds_per_step
        if history.seconds < 180 and schedule.is_due():
            extra_seconds = 0
            with schedule.record_evaluation():
                extra_seconds = cost
            history.seconds, count = history.seconds + cost, count + 1
    assert min_count <= count <= max_count


def test_step_schedule_starts_early_and_keeps_an_explicit_interval():
    steps = iterate_evaluation_steps(Settings(batch_size=8), sample_count=256)
    assert len(list(takewhile(lambda step: step < 180 / 0.3, steps))) + 1 >= 8
    steps = iterate_evaluation_steps(Settings(score_every=10), sample_count=1000)
    assert list(islice(steps, 11)) == [10, 20, 30, 40, 50, 60, 70, 80, 90, 101, 113]


def test_large_images_are_scored_with_fewer_samples(monkeypatch):
    monkeypatch.undo()
    counts = [get_sample_count(ImageSpec(n, n, 3), has_gpu=False) for n in (32, 64, 1024)]
    assert counts == [1000, 256, 64]


def test_overfitting_score_is_zero_for_equal_splits_and_one_for_disjoint_ones():
    train, validation, fake = np.random.default_rng(0).normal(size=(3, 500, 4))
    assert abs(compute_overfitting_score(train + 3, validation + 3, fake)) < 0.1
    assert compute_overfitting_score(train + 9, validation + 3, fake) > 0.99
    # Of the 4 pairs, the training image is the farther in 3.
    outputs = np.array([[[2.0], [4.0]], [[1.0], [-3.0]], [[1.0], [-1.0]]])
    assert compute_overfitting_score(*outputs) == 2 * 3 / 4 - 1
