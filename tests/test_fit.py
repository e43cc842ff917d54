"""`GAN` as a Keras model."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from ksd_tf import GAN, losses, networks
from ksd_tf.losses.regularizers import JacobianPenalty
from ksd_tf.runtime import devices
from tests.helpers import build_small_gan, flatten_weights, make_smooth_images
from tests.step_helpers import build_dense_gan, build_dense_networks, make_float_images


def test_fit_with_custom_networks_matches_gaussian_moments():
    keras.utils.set_random_seed(0)
    generator = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    hidden = [networks.SpectralDense(32, gain=2), keras.layers.LeakyReLU(0.1)]
    output = networks.SpectralDense(8, gain=2)
    gan = GAN(generator, keras.Sequential([keras.Input((2,)), *hidden, output]))
    gan.compile("mmd", keras.optimizers.Adam(0.01, 0.5), keras.optimizers.Adam(0.01, 0.5))
    points = np.random.default_rng(0).normal([0.5, -0.5], 0.2, (6400, 2)).clip(-1, 1)
    gan.fit(points, batch_size=64, epochs=8, verbose=0)
    fake = gan.averaged_generator()(np.random.default_rng(1).normal(size=(2000, 2))).numpy()
    np.testing.assert_allclose([fake.mean(0), fake.std(0)], [[0.5, -0.5], [0.2, 0.2]], atol=0.06)


def test_fit_skips_last_batch_that_is_too_small():
    gan, images = build_dense_gan(n_critic=2), make_float_images(644)
    initial, results = gan.get_weights(), {}
    for count in (640, 641, 642, 643, 644):
        gan.set_weights(initial)
        history = gan.fit(images[:count], batch_size=64, epochs=2, shuffle=False, verbose=0).history
        results[count] = (int(gan.step), history, flatten_weights(gan.weights))
    assert np.isfinite(results[640][2]).all()
    for count in (641, 642, 643):
        np.testing.assert_equal(results[count], results[640])
    assert (results[640][0], results[644][0]) == (20, 22)


def test_fit_skips_batch_that_replicas_cannot_split():
    with devices.initialize_devices(2).strategy.scope():
        gan = build_dense_gan()
    gan.fit(make_float_images(21), batch_size=8, verbose=0)
    assert int(gan.step.numpy()) == 2


def test_fit_takes_several_steps_per_execution():
    gan = build_dense_gan()
    gan.compile(steps_per_execution=2)
    gan.fit(make_float_images(17), batch_size=4, verbose=0)
    assert int(gan.step) == 4


def test_error_if_every_batch_is_too_small():
    gan, images = build_dense_gan(n_critic=2), make_float_images(9)
    with pytest.raises(ValueError, match=r"at least 4.*got 3"):
        gan.fit(images, batch_size=3, verbose=0)
    with pytest.raises(ValueError, match=r"at least 4.*got 2"):
        gan.train_on_batch(images[:2])


@pytest.mark.parametrize("value", [255.0, -1.1, np.nan, 200])
def test_values_outside_unit_range_are_rejected(value):
    gan, images = build_dense_gan(), make_float_images(8).astype(type(value))
    images[5, 1, 2] = value
    for data in (images, tf.data.Dataset.from_tensors(images)):
        with pytest.raises(ValueError, match=r"uint8, or floats in \[-1, 1\]"):
            gan.fit(data, verbose=0)
    assert int(gan.step) == 0


def test_optimizers_follow_keras_schedules():
    gan = GAN(*build_dense_networks())
    schedule = keras.optimizers.schedules.PiecewiseConstantDecay([1], [0.1, 0.0])
    gan.compile("hinge", keras.optimizers.Adam(schedule), keras.optimizers.Adam(schedule))
    weights = []
    for _ in range(3):
        gan.train_on_batch(make_float_images(8))
        weights.append(flatten_weights(gan.trainable_weights))
    assert (weights[0] != weights[1]).any() and (weights[1] == weights[2]).all()


def test_saved_model_continues_identically():
    decay = keras.optimizers.schedules.ExponentialDecay
    options = {"n_critic": 2, "augment": 0.5, "simultaneous": True, "seed": 3}
    regularizers = [JacobianPenalty(r2=decay(0.5, 8, 0.5), stride=2)]
    gan = GAN(
        *build_dense_networks(hidden_layers=[networks.SpectralDense(4)]),
        **options,
        penalty=decay(1.0, 8, 0.5),
        regularizers=regularizers,
        regularizer_interval=2,
        average_half_life=0.5,
    )
    gan.compile(losses.get("ksd_normal", sigma=2.0), keras.optimizers.Adam(decay(0.1, 2, 0.5)))
    images = make_float_images(16)
    checkpoint = keras.callbacks.ModelCheckpoint("gan.keras")
    gan.fit(images, batch_size=8, callbacks=[checkpoint], verbose=0)
    loaded = keras.models.load_model("gan.keras")
    for model in (gan, loaded):
        model.fit(images, batch_size=8, shuffle=False, verbose=0)
    assert int(loaded.step) == 4
    np.testing.assert_array_equal(flatten_weights(loaded.weights), flatten_weights(gan.weights))


def test_builtin_networks_save_and_load():
    gan, copy = (
        build_small_gan(blueprint_fields={"classes": 3}, create_optimizer=keras.optimizers.Adam)
        for _ in range(2)
    )
    gan.train_step((tf.constant(make_smooth_images(4)), tf.range(4) % 3))
    gan.save("gan.keras")
    gan.save_weights("gan.weights.h5")
    copy.load_weights("gan.weights.h5")
    for loaded in (keras.models.load_model("gan.keras"), copy):
        for get_variables in (lambda m: m.weights, lambda m: m.discriminator_optimizer.variables):
            actual, expected = (flatten_weights(get_variables(m)) for m in (loaded, gan))
            np.testing.assert_array_equal(actual, expected)


def test_model_with_custom_loss_loads_and_asks_for_it():
    loss, images = losses.stein(lambda outputs: -outputs), make_float_images(8)
    gan = build_dense_gan(loss)
    gan.train_on_batch(images)
    gan.save("gan.keras")
    loaded = keras.models.load_model("gan.keras")
    with pytest.raises(ValueError, match=r"gan\.compile\(loss"):
        loaded.fit(images, verbose=0)
    loaded.compile(loss, loaded.generator_optimizer, loaded.discriminator_optimizer)
    assert loaded.train_on_batch(images) == gan.train_on_batch(images)
    assert int(loaded.generator_optimizer.iterations) == 2
