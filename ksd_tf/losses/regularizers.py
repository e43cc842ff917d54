"""Terms that are added to the discriminator's loss, for any output dimension d."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import keras
import tensorflow as tf
from keras import ops
from tensorflow import Tensor

type Discriminator = Callable[[Tensor, Tensor | None], Tensor]  # (images, labels) -> (B, d)
type Weight = float | tf.Variable | Callable[[Tensor], Tensor]  # a schedule over images seen
type Regularizer = Callable[[Discriminator, RegularizerInputs], Tensor]


class RandomSource(Protocol):
    """Random numbers with one row for each image of the batch."""

    def fold_in(self, *purpose: int | str) -> Self: ...
    def normal(self, *shape: int) -> Tensor: ...
    def uniform(self, *shape: int) -> Tensor: ...


class RegularizerInputs(NamedTuple):
    """What a regularizer receives beside the discriminator. It returns a weighted batch mean.

    Attributes:
        real: Real images (B, H, W, C), after augmentation.
        fake: Generated images (B, H, W, C), after augmentation.
        labels: Their labels (B,), or None.
        rng: Random numbers for this update.
        images_seen: Real images in all earlier steps, as a float32 scalar.
    """

    real: Tensor
    fake: Tensor
    labels: Tensor | None
    rng: RandomSource
    images_seen: Tensor


@keras.saving.register_keras_serializable("ksd_tf")
class GradientPenalty:
    """weight · mean (|∇ₓ v·D(x)| - 1)², of Gulrajani et al. (2017), with v a random unit vector.

    Each x lies between a real and a generated image.

    Args:
        weight: A number, a variable, or a schedule that maps images seen to a number.
    """

    def __init__(self, weight: Weight) -> None:
        self.weight = weight

    def __call__(self, discriminator: Discriminator, inputs: RegularizerInputs) -> Tensor:
        real, fake, rng = inputs.real, inputs.fake, inputs.rng
        alpha = ops.cast(rng.fold_in("mix").uniform(*[1] * (real.shape.rank - 1)), real.dtype)
        squared_norms = _compute_squared_gradient_norms(
            discriminator,
            fake + alpha * (real - fake),
            inputs.labels,
            lambda output_dim: ops.normalize(rng.fold_in("direction").normal(output_dim)),
        )
        # The offset keeps the root differentiable where the gradient vanishes.
        penalty = ops.mean(ops.square(ops.sqrt(squared_norms + 1e-12) - 1))
        return _evaluate_weight(self.weight, inputs.images_seen) * penalty

    def get_config(self) -> dict[str, Any]:
        return {"weight": self.weight}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**keras.saving.deserialize_keras_object(config))


@keras.saving.register_keras_serializable("ksd_tf")
class JacobianPenalty:
    """R1 and R2 of Mescheder et al. (2018): the mean squared Frobenius norm of D's Jacobian.

    It is estimated without bias as |∇ₓ v·D(x)|², where v holds random signs. That has less
    variance than a normal v, and is exact for d = 1.

    Args:
        r1: Weight at real images: a number, a variable, or a schedule over images seen.
        r2: Weight at generated images.
        stride: Use every `stride`-th image of the batch.
    """

    def __init__(self, r1: Weight = 0.0, r2: Weight = 0.0, stride: int = 4) -> None:
        self.r1, self.r2, self.stride = r1, r2, stride

    def __call__(self, discriminator: Discriminator, inputs: RegularizerInputs) -> Tensor:
        candidates = (("r1", self.r1, inputs.real), ("r2", self.r2, inputs.fake))
        terms = [term for term in candidates if not is_zero_weight(term[1])]
        if not terms:
            return tf.zeros(())
        names, weights, images = zip(*terms, strict=True)

        def concatenate(batches: Any) -> Tensor:  # one pass serves both terms
            return tf.concat([batch[:: self.stride] for batch in batches], axis=0)

        def sample_signs(output_dim: int) -> Tensor:
            uniform = concatenate(inputs.rng.fold_in(name).uniform(output_dim) for name in names)
            return tf.where(uniform < 0.5, -1.0, 1.0)

        labels = None if inputs.labels is None else concatenate([inputs.labels] * len(terms))
        squared_norms = _compute_squared_gradient_norms(
            discriminator, concatenate(images), labels, sample_signs
        )
        return sum(
            _evaluate_weight(weight, inputs.images_seen) * ops.mean(norms)
            for weight, norms in zip(weights, tf.split(squared_norms, len(terms)), strict=True)
        )

    def get_config(self) -> dict[str, Any]:
        return {"r1": self.r1, "r2": self.r2, "stride": self.stride}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**keras.saving.deserialize_keras_object(config))


def is_zero_weight(weight: Weight) -> bool:
    """Return whether `weight` is the constant 0, so that its term need not be computed."""
    return isinstance(weight, int | float) and weight == 0


def _evaluate_weight(weight: Weight, images_seen: Tensor) -> Tensor:
    return ops.cast(weight(images_seen) if callable(weight) else weight, "float32")


def _compute_squared_gradient_norms(
    discriminator: Discriminator,
    images: Tensor,
    labels: Tensor | None,
    sample_directions: Callable[[int], Tensor],
) -> Tensor:
    """Return |∇ₓ v·D(x)|² (B,), for the rows v of `sample_directions(d)`."""
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(images)
        outputs = discriminator(images, labels)
        projected = outputs * sample_directions(outputs.shape[-1])
    squares = ops.square(ops.cast(tape.gradient(projected, images), "float32"))
    return ops.sum(squares, axis=tuple(range(1, images.shape.rank)))
