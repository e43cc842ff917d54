"""The plain recipe for 32 px: uniform KSD on a narrow DCGAN in stock Keras, with an EMA generator.

Usage: dcgan.py DATA.npz SAMPLES.npz SECONDS SEED
"""

import os
import sys
import time

os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"  # the same kernels that ksd-tf uses

import keras
import numpy as np
import tensorflow as tf
from keras import layers

WIDTH, OUTPUT_DIM, BATCH_SIZE, LATENT_SIZE, TOTAL_GAIN = 16, 16, 64, 128, 16
data_path, samples_path, seconds, seed = sys.argv[1:]
keras.utils.set_random_seed(int(seed))
images = np.load(data_path)["images"]

generator = keras.Sequential([keras.Input((LATENT_SIZE,)), layers.Dense(128 * WIDTH)])
generator.add(layers.Reshape((4, 4, 8 * WIDTH)))
for factor in (4, 2, 1):
    generator.add(layers.Conv2DTranspose(factor * WIDTH, 4, 2, "same", use_bias=False))
    generator.add(layers.BatchNormalization(momentum=0.9))
    generator.add(layers.ReLU())
generator.add(layers.Conv2D(images.shape[-1], 3, padding="same", activation="tanh"))

discriminator = keras.Sequential([keras.Input(images.shape[1:])])
shapes = [(1, 3, 1), *((factor, *shape) for factor in (2, 4, 8) for shape in ((4, 2), (3, 1)))]
for factor, kernel_size, strides in shapes:
    conv = layers.Conv2D(factor * WIDTH, kernel_size, strides, "same")
    discriminator.add(layers.SpectralNormalization(conv))
    discriminator.add(layers.Rescaling(TOTAL_GAIN ** (1 / len(shapes))))
    discriminator.add(layers.LeakyReLU(0.1))
discriminator.add(layers.Flatten())
discriminator.add(layers.SpectralNormalization(layers.Dense(OUTPUT_DIM)))
generator_optimizer = keras.optimizers.Adam(2e-4, 0.5, use_ema=True, ema_momentum=0.98)
discriminator_optimizer = keras.optimizers.Adam(5e-4, 0.5)


def compute_ksd(outputs, low=0.0, high=np.inf):
    s = tf.clip_by_value(tf.reduce_sum((outputs[:, None] - outputs) ** 2, -1), low, high)
    return tf.reduce_mean(tf.exp(-s / 2) * (OUTPUT_DIM - s) * (1 - tf.eye(BATCH_SIZE)))


def generate_images():
    return generator(tf.random.normal((BATCH_SIZE, LATENT_SIZE)), training=True)


@tf.function
def train_step(real):
    batch = tf.concat([tf.cast(real, "float32") / 127.5 - 1, generate_images()], 0)
    with tf.GradientTape() as tape:
        real_outputs, fake_outputs = tf.split(discriminator(batch, training=True), 2)
        loss = compute_ksd(real_outputs, high=2.0) - compute_ksd(fake_outputs, low=0.5)
    weights = discriminator.trainable_weights
    discriminator_optimizer.apply(tape.gradient(loss, weights), weights)
    with tf.GradientTape() as tape:
        loss = compute_ksd(discriminator(generate_images()))
    weights = generator.trainable_weights
    generator_optimizer.apply(tape.gradient(loss, weights), weights)


train_step(images[:BATCH_SIZE])  # ksd-tf's budget leaves out compilation too
deadline = time.monotonic() + float(seconds)
while time.monotonic() < deadline:
    train_step(images[np.random.randint(len(images), size=BATCH_SIZE)])
generator_optimizer.finalize_variable_values(generator.trainable_weights)
samples = np.concat([generate_images() for _ in range(32)])
np.savez(samples_path, images=np.rint((samples + 1) * 127.5).astype(np.uint8))
print(int(generator_optimizer.iterations))
