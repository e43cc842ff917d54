"""The arithmetic of one training step."""

from functools import partial
from multiprocessing import get_context

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.spatial.distance import cdist

from ksd_tf import GAN, losses, networks
from ksd_tf.config.extensions import LOSSES
from ksd_tf.files import compute_short_hash
from ksd_tf.losses.regularizers import JacobianPenalty
from ksd_tf.runtime import devices
from ksd_tf.training.adam import FusedAdam
from ksd_tf.training.statistics import STATISTICS
from tests.helpers import build_small_gan, flatten_weights, make_smooth_images
from tests.step_helpers import (
    LATENT_SIZE,
    LEARNING_RATE,
    build_dense_gan,
    build_dense_networks,
    make_float_images,
)


def sample_latents(count, *purpose):
    """The latents of step 0 under seed 0."""
    stream = int(compute_short_hash((0, *purpose, "latent"), 15), 16)
    return tf.random.stateless_normal((count, LATENT_SIZE), tf.constant([stream, 0], "int64"))


def run_reference_step(loss, images, n_critic, simultaneous):
    """Algorithm 1 with SGD, written plainly. Returns the weights, and the two losses."""
    generator, discriminator = build_dense_networks()

    def compute_update(network, real, purpose):
        with tf.GradientTape() as tape:
            fake_outputs = discriminator(generator(sample_latents(len(real), purpose)))
            if network is discriminator:
                value = loss.discriminator(discriminator(real), fake_outputs)
            else:
                value = loss.generator(fake_outputs, discriminator(real))
        weights = network.trainable_weights
        return value, list(zip(weights, tape.gradient(value, weights), strict=True))

    def apply_update(update):
        for weight, gradient in update:
            weight.assign_sub(LEARNING_RATE * gradient)

    for index in range(n_critic):
        real = images[index::n_critic]
        discriminator_loss, update = compute_update(discriminator, real, index)
        generator_loss, generator_update = compute_update(generator, real, index)
        apply_update(update)
    if not simultaneous:
        generator_loss, generator_update = compute_update(generator, real, "generator")
    apply_update(generator_update)
    weights = flatten_weights([*generator.weights, *discriminator.weights])
    return weights, [discriminator_loss, generator_loss]


@pytest.mark.parametrize("simultaneous", [False, True])
@pytest.mark.parametrize("loss", ["ksd_uniform", "mmd_repulsive", "vanilla"])
def test_step_matches_reference_algorithm(loss, simultaneous):
    images = make_float_images(12)
    gan = build_dense_gan(loss, n_critic=3, simultaneous=simultaneous)
    logs = gan.train_step(tf.constant(images))
    weights, values = run_reference_step(losses.get(loss), images, 3, simultaneous)
    np.testing.assert_allclose(flatten_weights(gan.trainable_weights), weights, atol=1e-5)
    np.testing.assert_allclose(list(logs.values()), values, atol=1e-5)
    assert list(logs) == ["discriminator_loss", "generator_loss"]


@pytest.mark.parametrize(
    ("simultaneous", "expected"),
    [(False, [0.024763, 0.135737, 3.545161]), (True, [0.024325, 0.228921, 3.520968])],
)
def test_seeded_results_match_first_release(simultaneous, expected):
    """The values are from version 0.1.0. They depend on every purpose that is hashed into a key."""
    options = {"n_critic": 2, "penalty": 1.0, "augment": 0.9, "seed": 7}
    gan = build_dense_gan("mmd_normal", simultaneous=simultaneous, **options)
    for _ in range(2):
        logs = gan.train_step(tf.constant(make_float_images(16)))
    actual = [*logs.values(), gan.ema_weights[0].numpy().sum()]
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_each_discriminator_update_receives_matching_images_and_labels():
    calls = []

    class Recorder(keras.layers.Layer):
        def call(self, x, label, training=False):
            if tf.executing_eagerly():
                calls.append((x.numpy()[:, 0].tolist(), label.numpy().tolist(), training))
            return x

    def build_network(*layers):
        x, label = keras.Input((1,)), keras.Input((), dtype="int32")
        outputs = layers[0](x, label) if layers else x
        return keras.Model([x, label], keras.layers.Dense(1)(outputs))

    gan = GAN(build_network(), build_network(Recorder()), n_critic=2)
    gan.compile("hinge")
    gan.train_step((tf.range(4.0)[:, None], tf.range(4)))
    assert [(x[:2], labels) for x, labels, _ in calls[:2]] == [
        ([0, 2], [0, 2, 0, 2]),
        ([1, 3], [1, 3, 1, 3]),
    ]
    assert calls[2][1] == [1, 3]
    assert [training for *_, training in calls] == [True, True, False]


def test_statistics_match_their_definitions():
    images = make_float_images(8)
    generator, discriminator = build_dense_networks()
    fake_images = generator(sample_latents(8, 0))
    with tf.GradientTape() as tape:
        tape.watch(fake_images)
        generator_loss = losses.get("ksd_uniform").generator(discriminator(fake_images))
    real, fake = discriminator(images).numpy(), discriminator(fake_images).numpy()
    real_distances, fake_distances = (cdist(x, [fake.mean(0)]) for x in (real, fake))
    expected = {
        "discriminator_accuracy": np.mean(real_distances > fake_distances.T),
        "real_spread": np.sqrt(cdist(real, real, "sqeuclidean").mean()),
        "fake_spread": np.sqrt(cdist(fake, fake, "sqeuclidean").mean()),
        "separation": np.linalg.norm(real.mean(0) - fake.mean(0))
        / np.sqrt(real.var(0).sum() + fake.var(0).sum()),
        "variance_ratio": np.var(fake_images, axis=0).mean() / images.var(axis=0).mean(),
        "fake_gradient_norm": np.linalg.norm(tape.gradient(generator_loss, fake_images)),
    }
    gan = GAN(generator, discriminator, simultaneous=True)
    gan.compile("ksd_uniform", keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()))
    actual = gan.run_step(tf.constant(images))
    assert tuple(actual) == STATISTICS
    assert {name: float(actual[name]) for name in expected} == pytest.approx(expected, rel=1e-4)


def test_loss_scaling_does_not_change_the_update():
    unscaled, scaled = (build_dense_gan(penalty=1.0) for _ in range(2))
    optimizers = (keras.optimizers.SGD(LEARNING_RATE) for _ in range(2))
    scaled.compile("ksd_uniform", *map(keras.optimizers.LossScaleOptimizer, optimizers))
    for gan in (unscaled, scaled):
        gan.train_step(tf.constant(make_float_images(8)))
    actual, expected = (flatten_weights(gan.trainable_weights) for gan in (scaled, unscaled))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("simultaneous", [False, True])
@pytest.mark.parametrize("loss", ["ksd_uniform", "mmd_repulsive", "hinge"])
def test_accumulation_matches_one_pass(loss, simultaneous):
    results = []
    for count in (1, 4):
        gan = build_dense_gan(
            loss,
            accumulation_steps=count,
            simultaneous=simultaneous,
            augment=0.9,
            penalty=0.5,
            regularizers=[JacobianPenalty(0.2, 0.3, stride=2)],
        )
        statistics = gan.run_step(tf.constant(make_float_images(8)))
        names = ("discriminator_loss", "generator_loss", "fake_gradient_norm")
        results.append([*flatten_weights(gan.trainable_weights), *map(statistics.get, names)])
    np.testing.assert_allclose(*results, atol=1e-5)


def test_second_accumulation_pass_repeats_the_first():
    outputs = []

    class Recorder(keras.layers.Layer):
        def call(self, x, training=False):
            if training and tf.executing_eagerly():
                outputs.append(x.numpy())
            return x

    stateful = [networks.SpectralDense(5), keras.layers.Dropout(0.5, seed=0), Recorder()]
    gan = build_dense_gan(hidden_layers=stateful, accumulation_steps=2)
    gan.train_step(tf.constant(make_float_images(8)))
    assert np.shape(outputs) == (4, 8, 5)  # two passes over two microbatches of real and fake
    np.testing.assert_array_equal(outputs[:2], outputs[2:])


def test_ema_has_its_half_life_and_its_own_batch_norm_statistics():
    gan = build_small_gan(average_half_life=0.5)
    expected = flatten_weights(gan.generator.trainable_weights)
    for step in (1, 2, 3):
        gan.train_on_batch(make_smooth_images(8))
        decay = 0.5 ** (1 / (0.5 * step))
        expected = decay * expected + (1 - decay) * flatten_weights(gan.generator.trainable_weights)
    ema_generator = gan.averaged_generator()
    np.testing.assert_allclose(
        flatten_weights(ema_generator.trainable_weights), expected, atol=1e-6
    )
    latents = np.random.default_rng(0).normal(size=(2000, 8))
    assert np.abs(ema_generator(latents) - ema_generator(latents, training=True)).mean() < 0.03


def test_fused_adam_matches_keras():
    results = []
    for optimizer_class in (FusedAdam, keras.optimizers.Adam):
        weight, optimizer = keras.Variable([1.0, -2.0]), optimizer_class(0.1, 0.5, 0.9)
        optimizer.build([weight])
        for _ in range(5):
            optimizer.apply([weight**3], [weight])
        results.append(weight.numpy())
    np.testing.assert_allclose(*results, rtol=1e-5)


def run_distributed_step(gan, batch):
    """Split `batch` over the replicas of `gan`, take one step, and return its losses."""
    strategy = gan.distribute_strategy

    def select_shard(context):
        count, index = context.num_replicas_in_sync, context.replica_id_in_sync_group
        return tuple(tf.constant(np.split(values, count)[index]) for values in batch)

    shards = strategy.experimental_distribute_values_from_function(select_shard)
    logs = tf.function(lambda: strategy.run(gan.train_step, (shards,)), autograph=False)()
    return np.array(list(strategy.experimental_local_results(logs)[-1].values()))


def assert_replicas_match_one_device(build_gan, batch, replica_count):
    """Compare the losses, and each network's change in one SGD step: its gradient."""
    results = []
    for count in (replica_count, 1):
        with devices.initialize_devices(count).strategy.scope():
            gan = build_gan()
        groups = (gan.generator.trainable_weights, gan.discriminator.trainable_weights)
        initial = [flatten_weights(weights) for weights in groups]
        values = run_distributed_step(gan, batch)
        changes = (flatten_weights(w) - before for w, before in zip(groups, initial, strict=True))
        results.append([values, *changes])
    for actual, expected in zip(*results, strict=True):
        assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected)


@pytest.mark.parametrize("loss", sorted(LOSSES.builtin_names))
def test_two_replicas_match_one_device(loss):
    options = {"n_critic": 2, "penalty": 10} if loss == "wasserstein" else {}
    build_gan = partial(build_dense_gan, loss, augment=0.5, **options)
    assert_replicas_match_one_device(build_gan, [make_float_images(16)], 2)


def test_four_replicas_with_batch_norm_match_one_device():
    build_gan = partial(build_small_gan, blueprint_fields={"classes": 3}, simultaneous=True)
    batch = (make_smooth_images(8), np.arange(8, dtype="i4") % 3)
    # TensorFlow allows one size of replica group in a process.
    with get_context("spawn").Pool(1) as pool:
        pool.apply_async(assert_replicas_match_one_device, (build_gan, batch, 4)).get(timeout=600)


def test_overflow_on_one_replica_skips_the_update_on_all():
    with devices.initialize_devices(2).strategy.scope():
        gan = GAN(*build_dense_networks())
        gan.compile("hinge", None, keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()))
    initial = flatten_weights(gan.discriminator.weights)
    images = make_float_images(8)
    images[4:] = np.inf
    run_distributed_step(gan, [images])
    np.testing.assert_array_equal(flatten_weights(gan.discriminator.weights), initial)


def test_variance_ratio_is_measured_before_augmentation():
    images = tf.constant(make_float_images(8))
    gans = (build_dense_gan(augment=probability, simultaneous=True) for probability in (None, 1.0))
    expected, actual = (float(gan.run_step(images)["variance_ratio"]) for gan in gans)
    assert actual == expected
