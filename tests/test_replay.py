"""The benchmark that replays the training step under JAX."""

from pathlib import Path

import jax
import numpy as np
import pytest
import tensorflow as tf

from benchmarks.xla import archive, export
from benchmarks.xla.runner import Runner
from ksd_tf.training.builders import build_gan
from ksd_tf.training.statistics import STATISTICS
from tests.helpers import make_smooth_images
from tests.step_helpers import create_plan


def test_replayed_steps_equal_tensorflow_steps():
    plan = create_plan(conditional=True, mirror=True, schedule=["sigma=2"], schedule_images=16)
    gan = build_gan(plan.run, "float32")
    export.export_program(Path("step.npz"), plan.run, gan, is_exact=True)
    images, labels = plan.images[:], plan.images.labels.astype(np.int32)
    runner = Runner(*archive.load_program(Path("step.npz")), *map(jax.device_put, (images, labels)))
    indices = np.arange(16, dtype=np.int32).reshape(2, 8)
    actual = runner.run_batches(indices, indices % 3 == 0)

    images[::3] = images[::3, :, ::-1]
    run_step = tf.function(gan.run_step, jit_compile=True, autograph=False)
    results = [run_step((images[rows], labels[rows])) for rows in indices]
    expected = [[result[name] for name in STATISTICS] for result in results]
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-5)
    for value, variable in zip(runner.state, export.get_variables(gan), strict=True):
        np.testing.assert_allclose(value, variable.numpy(), rtol=1e-2, atol=1e-4)
    runner.train_until(7, np.inf)
    assert runner.step == 7


def test_initial_weights_are_resampled_from_their_distribution():
    weights = np.random.default_rng(0).normal(0, 0.02, (300, 200)).astype(np.float32)
    program = archive.Program("", "", [list(weights.shape)], [], [])
    archive.save_program(Path("step.npz"), program, [archive.summarize_distribution(weights)])
    (actual,) = archive.load_program(Path("step.npz"))[1]
    assert (actual.shape, actual.dtype) == (weights.shape, weights.dtype)
    assert actual.std() == pytest.approx(0.02, rel=0.02)


def test_programs_share_large_constants():
    text = f'dense<"0x{np.random.default_rng(0).bytes(50_000).hex().upper()}"> dense<"0xAB">'
    for name in ("a.npz", "b.npz"):
        archive.save_program(Path(name), archive.Program(text, text, [], [], []), [])
    assert archive.load_program(Path("a.npz"))[0].train_step == text
    assert sum(path.stat().st_size for path in Path().iterdir()) < 55_000


@pytest.mark.parametrize(("channels", "tolerance"), [(1, 3), (3, 6), (4, 0)])
def test_packed_images_keep_their_order(channels, tolerance, monkeypatch):
    monkeypatch.setattr(archive, "MAX_STRIP_HEIGHT", 32)
    images = make_smooth_images(23).repeat(2, axis=-1)[..., :channels]
    archive.save_images(Path("images.npz"), images, np.arange(23), quality=90)
    actual, labels = archive.load_images(Path("images.npz"))
    assert np.abs(actual.astype(int) - images).mean() <= tolerance
    assert labels.tolist() == list(range(23))
