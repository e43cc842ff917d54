import numpy as np
import pytest
import tensorflow as tf

from ksd_tf.losses.regularizers import GradientPenalty, JacobianPenalty, RegularizerInputs
from ksd_tf.training.rng import StatelessRNG
from tests.helpers import flatten_weights
from tests.step_helpers import build_dense_gan, make_float_images


def create_inputs(real, fake, labels=None, images_seen=0.0):
    real, fake = tf.constant(real, "float32"), tf.constant(fake, "float32")
    return RegularizerInputs(real, fake, labels, StatelessRNG((0,), 0, len(real)), images_seen)


def halve_squared_norm(images, labels):
    """A discriminator whose gradient at x is x, times the label if there is one."""
    outputs = tf.reduce_sum(images**2, axis=1, keepdims=True) / 2
    return outputs if labels is None else outputs * tf.cast(labels, "float32")[:, None]


def test_jacobian_penalty_estimates_squared_frobenius_norm():
    matrix = np.random.default_rng(0).normal(1, 1, (5, 7)).astype(np.float32)
    inputs = create_inputs(np.zeros((20_000, 5)), np.zeros((20_000, 5)))
    actual = JacobianPenalty(r1=1.0, stride=1)(lambda x, _: x @ matrix, inputs)
    assert float(actual) == pytest.approx(np.sum(matrix**2), rel=0.03)


@pytest.mark.parametrize(("r1", "r2"), [(2, 0), (0, 3), (2, 3), (0, 0)])
def test_r1_and_r2_are_exact_for_one_output(r1, r2):
    real, fake = np.random.default_rng(0).normal(size=(2, 6, 3))
    labels = np.arange(1, 7)
    inputs = create_inputs(real, fake, tf.constant(labels))
    real_term, fake_term = (((x**2).sum(1) * labels**2)[[0, 4]].mean() for x in (real, fake))
    actual = JacobianPenalty(r1, r2)(halve_squared_norm, inputs)
    assert float(actual) == pytest.approx(r1 * real_term + r2 * fake_term, rel=1e-5)


def test_gradient_penalty_averages_between_real_and_fake():
    inputs = create_inputs(np.full((20_000, 1), 4), np.ones((20_000, 1)))
    # The gradient's norm is uniform on [1, 4], so its squared distance from 1 has mean 3.
    assert float(GradientPenalty(10.0)(halve_squared_norm, inputs)) == pytest.approx(30, rel=0.03)


def test_weight_follows_schedule_over_images_seen():
    inputs = create_inputs([[3, 4]], [[0, 0]], images_seen=200.0)
    actual = JacobianPenalty(r1=lambda images_seen: images_seen / 100)(halve_squared_norm, inputs)
    assert float(actual) == pytest.approx(2 * 25)


def test_custom_regularizer_receives_discriminator_and_images_seen():
    images, calls = tf.constant(make_float_images(8)), []

    def record_inputs(discriminator, inputs):
        calls.append((discriminator(inputs.real, None).shape, float(inputs.images_seen)))
        return tf.constant(100.0)

    gan = build_dense_gan(n_critic=2, regularizers=[record_inputs])
    expected = build_dense_gan(n_critic=2).train_step(images)["discriminator_loss"] + 100
    assert float(gan.train_step(images)["discriminator_loss"]) == pytest.approx(float(expected))
    gan.train_step(images)
    assert calls == [((4, 2), 0), ((4, 2), 0), ((4, 2), 8), ((4, 2), 8)]


def test_lazy_regularizer_applies_its_whole_weight_once_in_an_interval():
    images, weight = tf.constant(make_float_images(8)), tf.Variable(0.0)
    lazy = build_dense_gan(penalty=0.1, regularizer_interval=3)
    reference = build_dense_gan(penalty=weight)
    for value in (0.3, 0, 0, 0.3):
        weight.assign(value)
        lazy.train_step(images)
        reference.train_step(images)
    actual, expected = (flatten_weights(gan.trainable_weights) for gan in (lazy, reference))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
