"""One update of the discriminator, the generator or both, over replicas and microbatches."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

import keras
import tensorflow as tf
from keras import ops
from keras.optimizers import LossScaleOptimizer, Optimizer
from tensorflow import Tensor

from ksd_tf.config.training import AugmentPolicy
from ksd_tf.losses import Loss
from ksd_tf.losses.regularizers import Regularizer, RegularizerInputs
from ksd_tf.networks.feature_heads import expose_features, get_pixel_discriminator
from ksd_tf.networks.sampler import pack_inputs
from ksd_tf.training import sharding, statistics
from ksd_tf.training.adam import FusedAdam
from ksd_tf.training.reconstruction import Reconstruction
from ksd_tf.training.rng import StatelessRNG
from ksd_tf.training.sharding import Shard

DISCRIMINATOR, GENERATOR = "discriminator", "generator"

type Statistics = dict[str, Tensor]
type Gradients = dict[str, list[Tensor]]  # by role


class AdversarialModel(Protocol):
    """The parts of `GAN` that an update uses."""

    generator: keras.Model
    discriminator: keras.Model
    generator_optimizer: Optimizer
    discriminator_optimizer: Optimizer
    objective: Loss
    regularizers: Sequence[Regularizer]
    regularizer_interval: int
    accumulation_steps: int
    augment_policy: AugmentPolicy
    reconstruction: Reconstruction | None

    def augment_images(self, images: Tensor, rng: StatelessRNG) -> Tensor: ...


@dataclass(frozen=True)
class UpdateBatch:
    """One shard's input to an update.

    Attributes:
        real: Real images (B, H, W, C) in [-1, 1], before augmentation.
        labels: Labels (B,) of the real and of the generated images, or None.
        real_rng: Random numbers for the augmentation of `real`.
        rng: All other random numbers.
        images_seen: Real images in all earlier steps.
    """

    real: Tensor
    labels: Tensor | None
    real_rng: StatelessRNG
    rng: StatelessRNG
    images_seen: Tensor

    def select(self, microbatch: Shard) -> Self:
        """Return one microbatch of this batch."""
        size = self.rng.local_batch_size // microbatch.count
        shard = self.rng.shard.subdivide(microbatch)
        return replace(
            self,
            real=microbatch.select(self.real),
            labels=None if self.labels is None else microbatch.select(self.labels),
            real_rng=replace(self.real_rng, local_batch_size=size, shard=shard),
            rng=replace(self.rng, local_batch_size=size, shard=shard),
        )


class _ForwardPass(NamedTuple):
    generated: Tensor  # before augmentation
    real: Tensor
    fake: Tensor
    outputs: list[Tensor]  # for the fakes and, if a loss needs them, for the real images
    reconstruction_loss: Tensor | None = None


class Update:
    """Updates the networks in `roles`, from one shared pass.

    A pairwise loss needs the outputs of the global batch. Every shard computes that whole loss,
    and backpropagates only its own rows of the loss's gradient. So an update takes two
    collectives: one gathers the outputs, and one sums the gradients.

    Args:
        model: The networks, optimizers, loss and regularizers.
        *roles: `DISCRIMINATOR`, `GENERATOR` or both.
    """

    def __init__(self, model: AdversarialModel, *roles: str) -> None:
        self._model, self._roles = model, roles
        self._weights = {role: getattr(model, role).trainable_weights for role in roles}
        self._optimizers = {role: getattr(model, f"{role}_optimizer") for role in roles}

    def run(self, batch: UpdateBatch) -> Statistics:
        """Apply the update, and return its losses and statistics, equal on all replicas."""
        if self._model.accumulation_steps == 1:
            gradients, values = self._compute_gradients(batch)
        else:
            gradients, values = self._accumulate_gradients(batch)
        gradients, values = self._sum_replicas(gradients, values)
        for role, optimizer in self._optimizers.items():
            optimizer.apply(gradients[role], self._weights[role])
        return values

    def _accumulate_gradients(self, batch: UpdateBatch) -> tuple[Gradients, Statistics]:
        model, count, global_outputs = self._model, self._model.accumulation_steps, None
        if model.objective.is_pairwise:
            # The second pass must repeat the first: rewind power iterations and dropout seeds.
            networks = (model.generator, model.discriminator)
            state = [v for network in networks for v in network.non_trainable_variables]
            initial_values = [tf.identity(variable.value) for variable in state]
            local_outputs = sharding.concatenate_microbatches(
                lambda microbatch: self._run_networks(batch.select(microbatch)).outputs, count
            )
            for variable, value in zip(state, initial_values, strict=True):
                tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)
            global_outputs = sharding.gather_replicas(local_outputs)
        names = {
            DISCRIMINATOR: statistics.DISCRIMINATOR_STATISTICS,
            GENERATOR: statistics.GENERATOR_MOMENTS,
        }
        zeros = (
            {role: _create_zeros(weights) for role, weights in self._weights.items()},
            {name: tf.zeros(()) for role in self._roles for name in names[role]},
        )
        return sharding.sum_microbatches(
            lambda microbatch: self._compute_gradients(batch.select(microbatch), global_outputs),
            count,
            zeros,
        )

    def _compute_gradients(
        self, batch: UpdateBatch, global_outputs: list[Tensor] | None = None
    ) -> tuple[Gradients, Statistics]:
        """Return this shard's terms of the sums over all shards."""
        shard, is_pairwise = batch.rng.shard, self._model.objective.is_pairwise
        # On a shared tape, D's loss would backpropagate through G, whose collectives always run.
        with ExitStack() as stack:
            tapes = {r: stack.enter_context(_create_tape(w)) for r, w in self._weights.items()}
            forward = self._run_networks(batch)
        outputs = forward.outputs
        if is_pairwise:
            outputs = global_outputs or sharding.gather_replicas(outputs)

        def backpropagate_loss(role: str, *more_sources: Tensor) -> tuple[Tensor, list[Tensor]]:
            loss, output_gradients = self._differentiate_loss(role, outputs, batch)
            local_gradients = [
                self._optimizers[role].scale_loss(
                    shard.select(gradient) if is_pairwise else gradient / shard.count
                )
                for gradient in output_gradients
            ]
            targets = forward.outputs[: len(local_gradients)]
            sources = [*self._weights[role], *more_sources]
            if role == GENERATOR and forward.reconstruction_loss is not None:
                loss += forward.reconstruction_loss
                targets.append(forward.reconstruction_loss)
                local_gradients.append(self._optimizers[role].scale_loss(tf.ones(()) / shard.count))
            return loss, _backpropagate(tapes[role], targets, sources, local_gradients)

        gradients, values = {}, {}
        if DISCRIMINATOR in self._roles:
            terms = backpropagate_loss(DISCRIMINATOR)
            if self._model.regularizers:
                terms = self._add_regularizers(*terms, forward, batch)
            values["discriminator_loss"], gradients[DISCRIMINATOR] = terms
            values |= statistics.compute_output_statistics(real=outputs[1], fake=outputs[0])
        if GENERATOR in self._roles:
            values["generator_loss"], gradients[GENERATOR] = backpropagate_loss(
                GENERATOR, forward.fake
            )
            loss_scale = self._optimizers[GENERATOR].scale_loss(tf.ones(()))
            fake_gradient = tf.cast(gradients[GENERATOR].pop(), "float32") / loss_scale
            values["squared_gradient_norm"] = shard.count * 2 * tf.nn.l2_loss(fake_gradient)
            values["real_variance"] = statistics.compute_pixel_variance(batch.real)
            values["fake_variance"] = statistics.compute_pixel_variance(forward.generated)
        return gradients, {name: value / shard.count for name, value in values.items()}

    def _run_networks(self, batch: UpdateBatch) -> _ForwardPass:
        model, labels = self._model, batch.labels
        latents = batch.rng.fold_in("latent").normal(model.generator.inputs[0].shape[-1])
        real = model.augment_images(batch.real, batch.real_rng)
        if GENERATOR in self._roles and model.reconstruction is not None:
            return self._run_paired_networks(model.reconstruction, batch, latents, real)
        generated = model.generator(pack_inputs(latents, labels), training=True)
        fake = model.augment_images(generated, batch.rng)
        training = DISCRIMINATOR in self._roles
        if GENERATOR not in self._roles:  # no gradient reaches the fakes, so one call serves both
            all_labels = None if labels is None else ops.concatenate([labels, labels])
            all_outputs = self._run_discriminator(ops.concatenate([real, fake]), all_labels, True)
            outputs = list(ops.split(all_outputs, 2))
        else:
            needs_real = training or model.objective.generator_needs_real
            batches = [real, fake] if needs_real else [fake]
            outputs = [self._run_discriminator(images, labels, training) for images in batches]
        return _ForwardPass(generated, real, fake, outputs[::-1])

    def _run_paired_networks(
        self, reconstruction: Reconstruction, batch: UpdateBatch, noise: Tensor, real: Tensor
    ) -> _ForwardPass:
        """Generate each fake from its real image's code. `real` is the augmented `batch.real`."""
        model, discriminator = self._model, expose_features(self._model.discriminator)

        def run_discriminator(images: Tensor, training: bool) -> list[Tensor]:
            inputs = pack_inputs(images, batch.labels)
            return tf.nest.flatten(discriminator(inputs, training=training))

        real_outputs, *real_features = run_discriminator(real, DISCRIMINATOR in self._roles)
        # A shift barely changes pooled features, so only other policies need a second pass.
        is_shifted = real is batch.real or model.augment_policy == "shift"
        features = real_features if is_shifted else run_discriminator(batch.real, False)[1:]
        codes = reconstruction.encode(batch.real, features, batch.labels)
        strength = reconstruction.get_strength(batch.images_seen)
        generated, mask = reconstruction.generate(
            model.generator, codes, noise, batch.labels, batch.rng, strength
        )
        fake = model.augment_images(generated, batch.real_rng)  # as its real image was
        fake_outputs, *fake_features = run_discriminator(fake, DISCRIMINATOR in self._roles)
        loss = reconstruction.compute_loss(
            [real, *real_features], [fake, *fake_features], mask, strength
        )
        outputs = [ops.cast(x, "float32") for x in (fake_outputs, real_outputs)]
        scale = model.objective.scale_fn(reconstruction.output_dim)
        return _ForwardPass(generated, real, fake, outputs, scale * loss)

    def _run_discriminator(
        self, images: Tensor, labels: Tensor | None, training: bool = False
    ) -> Tensor:
        outputs = self._model.discriminator(pack_inputs(images, labels), training=training)
        return ops.cast(outputs, "float32")

    def _differentiate_loss(
        self, role: str, outputs: list[Tensor], batch: UpdateBatch
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the loss of `role`, and its gradients for the outputs that `role` affects."""
        objective, key = self._model.objective, batch.rng.get_key()
        fake, real = (*outputs, None)[:2]
        sources = outputs if role == DISCRIMINATOR else [fake]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(sources)
            if role == DISCRIMINATOR:
                loss = objective.discriminator(real, fake, key)
            else:
                loss = objective.generator(fake, real, key)
        return loss, _backpropagate(tape, loss, sources)

    def _add_regularizers(
        self, loss: Tensor, gradients: list[Tensor], forward: _ForwardPass, batch: UpdateBatch
    ) -> tuple[Tensor, list[Tensor]]:
        model, weights = self._model, self._weights[DISCRIMINATOR]
        inputs = RegularizerInputs(
            forward.real, forward.fake, batch.labels, batch.rng, batch.images_seen
        )

        def run_pixel_discriminator(images: Tensor, labels: Tensor | None) -> Tensor:
            # Spectral norm bounds the feature heads, and nothing can change the frozen backbone.
            network = get_pixel_discriminator(model.discriminator)
            return ops.cast(network(pack_inputs(images, labels), training=False), "float32")

        def add_terms() -> tuple[Tensor, list[Tensor]]:
            with _create_tape(weights) as tape:
                terms = [term(run_pixel_discriminator, inputs) for term in model.regularizers]
                total = model.regularizer_interval * tf.add_n(terms)
            scale = model.discriminator_optimizer.scale_loss(tf.constant(1 / batch.rng.shard.count))
            increments = _backpropagate(tape, total, weights, scale)
            return loss + total, [a + b for a, b in zip(gradients, increments, strict=True)]

        if model.regularizer_interval == 1:
            return add_terms()
        is_due = tf.equal(batch.rng.step % model.regularizer_interval, 0)
        return tf.cond(is_due, add_terms, lambda: (loss, gradients))

    def _sum_replicas(
        self, gradients: Gradients, values: Statistics
    ) -> tuple[Gradients, Statistics]:
        """Sum all but the gradients of stock Keras optimizers, which sum their own."""
        if tf.distribute.get_replica_context().num_replicas_in_sync == 1:
            return gradients, values
        packed, norms = {}, {}
        for role, optimizer in self._optimizers.items():
            if isinstance(getattr(optimizer, "inner_optimizer", optimizer), FusedAdam):
                packed[role] = gradients[role]
            elif isinstance(optimizer, LossScaleOptimizer):
                norms[role] = tf.linalg.global_norm(gradients[role])
        packed, norms, values = sharding.sum_replicas((packed, norms, values))
        for role, norm in norms.items():
            # Keras looks for overflow on the first replica only, so make any overflow reach it.
            gradients[role][0] += 0 * norm
        return gradients | packed, values


def _create_tape(weights: Sequence[keras.Variable]) -> tf.GradientTape:
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch([weight.value for weight in weights])
    return tape


def _create_zeros(weights: Sequence[keras.Variable]) -> list[Tensor]:
    return [tf.zeros(weight.shape, weight.value.dtype) for weight in weights]


def _backpropagate(
    tape: tf.GradientTape, target: Any, sources: Sequence[Any], output_gradients: Any = None
) -> list[Tensor]:
    """Return dense gradients with the static shapes of `sources`, and zeros for unused ones."""
    gradients = tape.gradient(target, sources, output_gradients)
    dense = [
        tf.zeros_like(source) if gradient is None else tf.convert_to_tensor(gradient)
        for gradient, source in zip(gradients, sources, strict=True)
    ]
    for gradient, source in zip(dense, sources, strict=True):
        gradient.set_shape(source.shape)
    return dense
