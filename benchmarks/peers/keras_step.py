"""One step of the paper's networks in stock Keras and float32. Prints milliseconds."""

import time

import keras
import tensorflow as tf
from keras import layers

BATCH_SIZE, WIDTHS = 64, (64, 128, 256, 512)

generator_layers = [keras.Input((128,)), layers.Dense(16 * 512), layers.Reshape((4, 4, 512))]
for width in reversed(WIDTHS[:-1]):
    upsample = layers.Conv2DTranspose(width, 4, 2, "same", use_bias=False)
    generator_layers += [upsample, layers.BatchNormalization(), layers.ReLU()]
generator = keras.Sequential(
    [*generator_layers, layers.Conv2D(3, 3, padding="same", activation="tanh")]
)
discriminator_layers = [keras.Input((32, 32, 3))]
for shape in [(64, 3, 1), *(s for w in WIDTHS[1:] for s in ((w, 4, 2), (w, 3, 1)))]:
    discriminator_layers += [
        layers.SpectralNormalization(layers.Conv2D(*shape, "same")),
        layers.LeakyReLU(0.1),
    ]
discriminator = keras.Sequential(
    [*discriminator_layers, layers.Flatten(), layers.SpectralNormalization(layers.Dense(16))]
)
generator_optimizer, discriminator_optimizer = (keras.optimizers.Adam(2e-4, 0.5) for _ in range(2))


def compute_ksd(outputs, lower=0.0, upper=float("inf")):
    s = tf.clip_by_value(
        tf.reduce_sum(tf.square(outputs[:, None] - outputs[None]), -1), lower, upper
    )
    return tf.reduce_mean(tf.exp(-s / 2) * (16 - s))


@tf.function(autograph=False)
def run_step(real):
    fake = generator(tf.random.normal((BATCH_SIZE, 128)), training=True)
    with tf.GradientTape() as tape:
        outputs = discriminator(tf.concat([real, fake], 0), training=True)
        loss = compute_ksd(outputs[:BATCH_SIZE], upper=2) - compute_ksd(
            outputs[BATCH_SIZE:], lower=0.5
        )
    discriminator_optimizer.apply(
        tape.gradient(loss, discriminator.trainable_weights), discriminator.trainable_weights
    )
    with tf.GradientTape() as tape:
        loss = compute_ksd(
            discriminator(generator(tf.random.normal((BATCH_SIZE, 128)), training=True))
        )
    generator_optimizer.apply(
        tape.gradient(loss, generator.trainable_weights), generator.trainable_weights
    )


real, durations = tf.random.uniform((BATCH_SIZE, 32, 32, 3)), []
for _ in range(10):
    start = time.perf_counter()
    run_step(real)
    durations.append(time.perf_counter() - start)
print(1000 * min(durations))
