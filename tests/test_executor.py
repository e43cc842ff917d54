import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf

import ksd_tf
from ksd_tf.config.settings import Settings
from ksd_tf.data import pipeline
from ksd_tf.errors import SettingsError
from ksd_tf.runtime.devices import Devices
from ksd_tf.training import executor as executor_module
from ksd_tf.training.executor import reuse_compiled_steps
from ksd_tf.training.schedules import interpolate_schedule
from ksd_tf.training.statistics import STATISTICS
from tests.helpers import flatten_weights
from tests.step_helpers import create_executor, create_plan


def run_in_groups(executor, counts):
    """Return the statistics of all steps, and the final state."""
    results = [executor.run_steps(count) for count in counts]
    statistics = {name: np.concat([result[name] for result in results]) for name in STATISTICS}
    return statistics, executor.compiled_step.get_state()


def test_results_do_not_depend_on_grouping_or_on_streaming(monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_CHUNK_STEPS", 4)
    settings = {"conditional": True, "mirror": True}
    executor = create_executor(**settings)
    initial = executor.compiled_step.get_state()
    executor.compile()
    np.testing.assert_equal(executor.compiled_step.get_state(), initial)
    expected = run_in_groups(executor, [1] * 10)
    assert len(set(expected[0]["generator_loss"])) == int(executor.gan.step) == 10
    for counts in ([10], [3, 0, 6, 1]):
        executor.compiled_step.set_state(initial)
        np.testing.assert_equal(run_in_groups(executor, counts), expected)
    assert executor.compiled_step.run_chunk.experimental_get_tracing_count() == 1

    monkeypatch.setattr(Devices, "get_dataset_memory_limit", lambda self: 0)
    streaming = create_executor(**settings)
    assert not streaming.pipeline.is_resident
    np.testing.assert_equal(run_in_groups(streaming, [7, 3]), expected)


def test_steps_per_execution_is_fixed_or_adapts_to_the_step_time(monkeypatch):
    with reuse_compiled_steps():
        fixed = create_executor(steps_per_execution=7)
        fixed.run_steps(2)
        assert fixed.steps_per_execution == 7
        adaptive = create_executor()
    clock = iter([0, 0.02, 1, 11])
    monkeypatch.setattr(executor_module, "perf_counter", lambda: next(clock))
    for expected in (25, 1):
        adaptive.run_steps(2)
        assert adaptive.steps_per_execution == expected


def test_reused_step_equals_new_step_and_is_released():
    first = {"loss": "ksd_normal", "r1": 1.0}
    second = first | {"sigma": 2.0, "b_l": 0.1, "b_u": 0.3, "anchor": 0.5, "r1": 3.0}
    second |= {"generator_rate": 0.01, "discriminator_rate": 0.02, "steps": 5, "seed": 1}
    with reuse_compiled_steps():
        compiled_step = (executor := create_executor(**first)).compiled_step
        executor.run_steps(3)
        executor = create_executor(**second)
        assert executor.compiled_step is compiled_step
        actual = run_in_groups(executor, [3])
        assert compiled_step.run_chunk.experimental_get_tracing_count() == 1
    np.testing.assert_equal(actual, run_in_groups(create_executor(**second), [3]))
    reference = weakref.ref(executor.gan.generator)
    del executor, compiled_step
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    "change",
    [
        {"mirror": True},
        {"r2": 1.0},
        {"beta_1": 0.0},
        {"image_count": 21},
        {"accumulation_steps": 2},
    ],
    ids=str,
)
def test_step_is_not_reused_after_other_changes(change):
    with reuse_compiled_steps():
        assert create_executor().compiled_step is not create_executor(**change).compiled_step


def test_custom_loss_receives_numbers(unload_plugins):
    sigmas = []
    ksd_tf.register_loss(
        "mine", lambda sigma, **_: sigmas.append(sigma) or ksd_tf.losses.get("mmd")
    )
    with reuse_compiled_steps():
        for sigma in (1.0, 2.0):
            create_executor(loss="mine", sigma=sigma)
    assert sigmas == [1.0, 2.0] and all(type(sigma) is float for sigma in sigmas)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ("linear", [1, 4.75, 8.5, 16, 16]),
        ("cosine", [1, 8.5 - 7.5 * 0.5**0.5, 8.5, 16, 16]),
        ("exponential", [1, 2, 4, 16, 16]),
    ],
)
def test_schedule_shapes(shape, expected):
    actual = interpolate_schedule(1.0, 16.0, tf.constant([0, 0.25, 0.5, 1, 3]), shape)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_schedules_count_images_over_all_replicas_and_updates():
    schedule = {"generator_rate": 0, "r1": 4, "sigma": 3}
    settings = {"generator_rate": 0.1, "r1": 0, "sigma": 1, "n_critic": 2, "replicas": 2}
    executor = create_executor(
        **settings, schedule=schedule, schedule_images=4 * 16, schedule_shape="linear"
    )
    executor.run_steps(2)
    variables = executor.gan.hyperparameters.variables
    actual = {name: float(variables[name].numpy()) for name in schedule}
    assert actual == pytest.approx({"generator_rate": 0.075, "r1": 1, "sigma": 1.5})
    executor.run_steps(2)
    final_weights = flatten_weights(executor.gan.generator.trainable_weights)
    executor.run_steps(2)
    assert (flatten_weights(executor.gan.generator.trainable_weights) == final_weights).all()


def test_schedule_has_one_spelling():
    forms = ({"r1": 1, "generator-rate": "5e-5"}, ["r1=1.0", "generator_rate = 0.00005"])
    for form in forms:
        assert Settings.from_dict({"schedule": form}).schedule == ["generator_rate=5e-05", "r1=1.0"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"schedule": ["r1"]}, "NAME=FINAL_VALUE"),
        ({"schedule": ["width=3"]}, "Unknown schedulable setting 'width'"),
        ({"schedule": ["r1=-1"]}, "final value of r1"),
        ({"schedule": {"sigma": "nan"}}, "final value of sigma"),
        ({"schedule": ["r1=1", "r1=2"]}, "r1 twice"),
        ({"schedule": ["b_l=99"]}, "b_l must stay less than b_u"),
        ({"schedule": ["penalty=1"], "schedule_shape": "exponential"}, "start or end at 0"),
        ({"accumulation_steps": 3}, "must divide each replica's 8 images"),
    ],
)
def test_invalid_step_settings_are_rejected(settings, message):
    with pytest.raises(SettingsError, match=message):
        create_plan(**settings)


def test_replicas_with_accumulation_match_one_device():
    settings = {"architecture": "style", "conditional": True, "mirror": True, "simultaneous": False}
    settings |= {"r1": 1.0, "r2": 1.0, "regularizer_stride": 2, "regularizer_interval": 2}
    results = []
    for devices in ({}, {"replicas": 2, "accumulation_steps": 2}):
        executor = create_executor(**settings, **devices)
        loss = executor.run_steps(1)["discriminator_loss"]
        optimizers = (executor.gan.generator_optimizer, executor.gan.discriminator_optimizer)
        # After one step, Adam's moments are multiples of the gradient and of its square.
        results.append([loss, *(flatten_weights(x.variables[2:]) for x in optimizers)])
    for actual, expected in zip(*results, strict=True):
        assert np.linalg.norm(actual - expected) < 1e-3 * np.linalg.norm(expected)


def test_batch_norm_trains_with_replicas_accumulation_and_loss_scaling():
    executor = create_executor(replicas=2, accumulation_steps=2, precision="float16")
    assert np.isfinite(executor.run_steps(2)["generator_loss"]).all()
