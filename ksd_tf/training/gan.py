"""Algorithm 1 of the paper, as a Keras model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf
from keras import ops
from keras.optimizers import Optimizer
from keras.saving import deserialize_keras_object, serialize_keras_object
from tensorflow import Tensor

from ksd_tf import losses
from ksd_tf.config.training import AugmentPolicy
from ksd_tf.losses.regularizers import GradientPenalty, Regularizer, Weight, is_zero_weight
from ksd_tf.networks.sampler import from_uint8
from ksd_tf.training.augment import augment
from ksd_tf.training.batch_filter import BatchFilter
from ksd_tf.training.ema import EMAGenerator
from ksd_tf.training.reconstruction import Reconstruction
from ksd_tf.training.rng import StatelessRNG
from ksd_tf.training.schedules import Hyperparameters
from ksd_tf.training.sharding import Shard
from ksd_tf.training.statistics import LOSS_NAMES, finalize_statistics
from ksd_tf.training.update import DISCRIMINATOR, GENERATOR, Update, UpdateBatch

MIN_BATCH_SIZE = 2  # a kernel loss averages over pairs


@keras.saving.register_keras_serializable("ksd_tf")
class GAN(keras.Model):
    """Trains any Keras generator against any discriminator with outputs (B, d).

    A batch is `images` or `(images, labels)`, with n_critic · B images: uint8, or floats in
    [-1, 1]. Image i goes to discriminator update i mod n_critic, so replicas can split a batch
    anywhere between such groups. `fit` skips a batch that leaves an update fewer than 2 images, or
    that the replicas cannot split evenly.

    Args:
        generator: Maps latents (B, latent_size), or `[latents, labels]`, to images.
        discriminator: Maps images, or `[images, labels]`, to outputs (B, d).
        n_critic: Discriminator updates for each generator update.
        penalty: Weight of the gradient penalty: a number, or a schedule over images seen.
        regularizers: Further terms of the discriminator's loss, from `losses.regularizers`.
        regularizer_interval: Apply the regularizers once in this many steps, multiplied by it.
        augment: Probability of differentiable augmentation, or None for none.
        augment_policy: The transformations: "shift" or "full".
        simultaneous: Update the generator in the same pass as the last discriminator update.
        accumulation_steps: Microbatches that each replica splits an update into, to save memory.
            The loss still sees the global batch; batch norm sees one microbatch.
        average_half_life: Half-life of the generator's EMA, as a fraction of the steps so far.
        seed: Seed of the latents and of all other random numbers in a step.
        **kwargs: Passed to `keras.Model`.
    """

    train_function: Any

    def __init__(
        self,
        generator: keras.Model,
        discriminator: keras.Model,
        *,
        n_critic: int = 1,
        penalty: Weight = 0.0,
        regularizers: Sequence[Regularizer] = (),
        regularizer_interval: int = 1,
        augment: float | None = None,
        augment_policy: AugmentPolicy = "shift",
        simultaneous: bool = False,
        accumulation_steps: int = 1,
        average_half_life: float = 0.05,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not getattr(generator, "inputs", None) or not discriminator.built:
            raise ValueError("Expected networks with known inputs: start each with keras.Input.")
        counts = {
            "n_critic": n_critic,
            "regularizer_interval": regularizer_interval,
            "accumulation_steps": accumulation_steps,
        }
        for name, count in counts.items():
            if count < 1:
                raise ValueError(f"{name} must be at least 1; got {count}.")
        self.generator, self.discriminator = generator, discriminator
        self.n_critic, self.simultaneous = n_critic, simultaneous
        penalties = [] if is_zero_weight(penalty) else [GradientPenalty(penalty)]
        self.regularizers: Sequence[Regularizer] = [*penalties, *regularizers]
        self.regularizer_interval = regularizer_interval
        self.accumulation_steps = accumulation_steps
        self.average_half_life, self.seed = average_half_life, seed
        self.augments, self.augment_policy = augment is not None, augment_policy
        self.reconstruction: Reconstruction | None = None
        self.hyperparameters: Hyperparameters | None = None
        add_state = partial(self.add_weight, trainable=False, autocast=False)
        self.step = add_state((), "zeros", dtype="int64", name="step")
        self.augment_probability = add_state(
            (), keras.initializers.Constant(augment or 0.0), name="augment_probability"
        )
        self.ema_weights = [add_state(w.shape, "zeros") for w in generator.trainable_weights]
        for ema_weight, weight in zip(self.ema_weights, generator.trainable_weights, strict=True):
            ema_weight.assign(weight.numpy())
        self.built = True

    def compile(
        self,
        loss: losses.Loss | str = "ksd_uniform",
        generator_optimizer: Optimizer | None = None,
        discriminator_optimizer: Optimizer | None = None,
        **kwargs: Any,
    ) -> None:
        """Set the loss and the optimizers.

        Args:
            loss: A `Loss`, or a registered loss's name.
            generator_optimizer: Default: the paper's Adam. It may have a learning-rate schedule.
            discriminator_optimizer: Default: the paper's Adam.
            **kwargs: Passed to `keras.Model.compile`.
        """
        super().compile(optimizer=None, **kwargs)
        self.objective = losses.get(loss) if isinstance(loss, str) else loss
        self.generator_optimizer = generator_optimizer or keras.optimizers.Adam(2e-4, 0.5)
        self.discriminator_optimizer = discriminator_optimizer or keras.optimizers.Adam(5e-4, 0.5)
        for optimizer, network in (
            (self.generator_optimizer, self.generator),
            (self.discriminator_optimizer, self.discriminator),
        ):
            if not optimizer.built:
                optimizer.build(network.trainable_weights)

    def call(self, inputs: Any, training: bool = False) -> Tensor:
        return self.generator(inputs, training=training)

    def averaged_generator(self, labels: np.ndarray | None = None) -> keras.Model:
        """Return a copy of the generator with the EMA weights.

        Args:
            labels: Typical labels (N,), for the batch-norm statistics of a conditional generator.
        """
        copy = keras.models.clone_model(self.generator)
        copy.set_weights(self.generator.get_weights())
        return EMAGenerator(copy, labels).update(self.ema_weights)

    def augment_images(self, images: Tensor, rng: StatelessRNG) -> Tensor:
        """Return `images` (B, H, W, C) as the discriminator receives them."""
        if not self.augments:
            return images
        return augment(
            images, self.augment_probability, rng.fold_in("augment"), self.augment_policy
        )

    def train_step(self, batch: Any) -> dict[str, Tensor]:
        """Take one step on this replica's `batch`, and return the two losses."""
        statistics = self.run_step(batch)
        return {name: statistics[name] for name in LOSS_NAMES}

    def run_step(self, batch: Any) -> dict[str, Tensor]:
        """Take one step on this replica's `batch`, and return a scalar for each of `STATISTICS`."""
        images, labels, _ = keras.utils.unpack_x_y_sample_weight(batch)
        if images.dtype == tf.uint8:
            images = from_uint8(images)
        images = ops.cast(images, self.generator.outputs[0].dtype)
        n, step, shard = self.n_critic, tf.identity(self.step.value), Shard.from_replica_context()
        size = ops.shape(images)[0] // (n * self.accumulation_steps) * self.accumulation_steps
        rng = StatelessRNG((self.seed,), step, size, shard)
        images_seen = tf.cast(step * tf.cast(size * n * shard.count, "int64"), "float32")
        if self.hyperparameters:
            self.hyperparameters.apply_schedules(images_seen)

        for i in range(n):
            indices = slice(i, size * n, n)
            update_batch = UpdateBatch(
                real=images[indices],
                labels=None if labels is None else labels[indices],
                real_rng=rng.fold_in(i, "real"),
                rng=rng.fold_in(i),
                images_seen=images_seen,
            )
            is_shared = self.simultaneous and i == n - 1
            roles = (DISCRIMINATOR, GENERATOR) if is_shared else (DISCRIMINATOR,)
            statistics = Update(self, *roles).run(update_batch)
        if not self.simultaneous:
            update_batch = replace(update_batch, rng=rng.fold_in("generator"))
            statistics |= Update(self, GENERATOR).run(update_batch)

        decay = 0.5 ** (1 / (self.average_half_life * ops.cast(step + 1, "float32")))
        alpha = 1 - decay
        for ema, weight in zip(self.ema_weights, self.generator.trainable_weights, strict=True):
            ema.assign_add(alpha * (weight.value - ema.value))
        self.step.assign(step + 1)
        return finalize_statistics(statistics)

    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Train as `keras.Model.fit` does. Raises ValueError if every batch is too small."""
        return self._require_progress(partial(super().fit, *args, **kwargs))

    def train_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        """Take one step as `keras.Model` does. Raises ValueError if the batch is too small."""
        return self._require_progress(partial(super().train_on_batch, *args, **kwargs))

    def _require_progress[T](self, train: Callable[[], T]) -> T:
        first_step = int(self.step.numpy())
        if batch_filter := self.train_function:
            batch_filter.skip_reason = None
        result = train()
        reason = getattr(self.train_function, "skip_reason", None)
        if reason and int(self.step.numpy()) == first_step:
            raise ValueError(reason)
        return result

    def make_train_function(self, force: bool = False) -> None:
        if self.objective is None:
            raise ValueError(
                "This GAN was saved with a loss that has no registered name. Call "
                "`gan.compile(loss, gan.generator_optimizer, gan.discriminator_optimizer)`."
            )
        if force or not isinstance(getattr(self, "train_function", None), BatchFilter):
            super().make_train_function(force=True)
            strategy = self.distribute_strategy
            size = max(self.accumulation_steps, -(-MIN_BATCH_SIZE // strategy.num_replicas_in_sync))
            self.train_function = BatchFilter(
                self.train_function, strategy, self.steps_per_execution, self.n_critic * size
            )

    def get_config(self) -> dict[str, Any]:
        objects = {
            "generator": self.generator,
            "discriminator": self.discriminator,
            "regularizers": list(self.regularizers),
        }
        return serialize_keras_object(objects) | {
            "name": self.name,
            "n_critic": self.n_critic,
            "regularizer_interval": self.regularizer_interval,
            "augment": float(self.augment_probability.numpy()) if self.augments else None,
            "augment_policy": self.augment_policy,
            "simultaneous": self.simultaneous,
            "accumulation_steps": self.accumulation_steps,
            "average_half_life": self.average_half_life,
            "seed": self.seed,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        arguments = deserialize_keras_object(config, custom_objects)
        for role in (GENERATOR, DISCRIMINATOR):
            if not arguments[role].built:  # Keras defers this for a nested Sequential
                arguments[role].build_from_config(config[role]["build_config"])
        return cls(**arguments)

    def get_compile_config(self) -> dict[str, Any]:
        if not self.compiled:
            return {}
        return {
            "loss": self.objective and self.objective.config,
            "generator_optimizer": serialize_keras_object(self.generator_optimizer),
            "discriminator_optimizer": serialize_keras_object(self.discriminator_optimizer),
            "jit_compile": self.jit_compile,
        }

    def compile_from_config(self, config: dict[str, Any]) -> None:
        arguments = deserialize_keras_object(config)
        # A loss's code is never stored. The optimizers are restored even if the loss cannot be.
        self.compile(**arguments | {"loss": arguments["loss"] and losses.get(**arguments["loss"])})
