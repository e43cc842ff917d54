"""Models and executors that are quick to build, for the tests of the training step."""

from dataclasses import replace

import keras
import numpy as np

from ksd_tf import GAN
from ksd_tf.commands.planning import plan_run, read_overrides
from ksd_tf.training.executor import TrainStepExecutor
from tests.helpers import TINY, make_smooth_images

IMAGE_SHAPE, LATENT_SIZE, LEARNING_RATE = (4, 4, 1), 3, 0.1
RUN_SETTINGS = TINY | {
    "preset": "tiny",
    "architecture": "compact",
    "feature_discriminator": "none",
    "hold_out": False,
    "barrier": 0,
    "out": "unused",
}


def make_float_images(count):
    return np.random.default_rng(0).uniform(-1, 1, (count, *IMAGE_SHAPE)).astype(np.float32)


def build_dense_networks(output_dim=2, hidden_layers=()):
    """Networks on 4 x 4 images, with weights that do not depend on Keras's initializers."""
    layers = keras.layers
    generator = keras.Sequential(
        [keras.Input((LATENT_SIZE,)), layers.Dense(16, "tanh"), layers.Reshape(IMAGE_SHAPE)]
    )
    hidden = [layers.Flatten(), layers.Dense(5, "tanh"), *hidden_layers]
    discriminator = keras.Sequential([keras.Input(IMAGE_SHAPE), *hidden, layers.Dense(output_dim)])
    rng = np.random.RandomState(0)
    for weight in (*generator.trainable_weights, *discriminator.trainable_weights):
        weight.assign(0.4 * rng.randn(*weight.shape))
    return generator, discriminator


def build_dense_gan(loss="ksd_uniform", hidden_layers=(), **options):
    """With SGD, so that a step changes each weight by its gradient."""
    gan = GAN(*build_dense_networks(hidden_layers=hidden_layers), **options)
    gan.compile(loss, *(keras.optimizers.SGD(LEARNING_RATE) for _ in range(2)))
    return gan


def create_plan(image_count=20, resolution=16, **settings):
    dataset = (make_smooth_images(image_count, resolution), np.arange(image_count) % 3)
    settings = {k: v for k, v in (RUN_SETTINGS | settings).items() if v is not None}
    overrides, source = read_overrides(settings | {"dataset": dataset})
    return plan_run(overrides, source=source)


def create_executor(force_xla=False, **settings):
    plan = create_plan(**settings)
    devices = replace(plan.devices, force_xla=force_xla)
    return TrainStepExecutor(plan.run, plan.images, devices, plan.run.settings.precision)
