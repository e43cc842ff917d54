"""`Loss`, a pair of formulas on discriminator outputs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import tensorflow as tf
from tensorflow import Tensor

type Seed = int | Tensor | None
type Scalar = float | Tensor | tf.Variable
type Formula = Callable[[Tensor, Tensor, Tensor], Tensor]  # (real, fake, seed) -> scalar


@dataclass(frozen=True)
class Loss:
    """The discriminator's and the generator's loss.

    Attributes:
        discriminator_fn: Maps float32 outputs `real` and `fake`, both (B, d), and a seed to L_D.
            The seed is None or an int64 pair for TensorFlow's stateless random functions.
        generator_fn: Maps the same arguments to L_G.
        generator_needs_real: Whether `generator_fn` reads `real`. If not, it may receive None.
        is_pairwise: Whether the loss compares outputs within a batch, as a kernel loss does. If
            not, it must be a mean over the batch. Only pairwise losses get stabilizers.
        scale_fn: Maps d to the loss's magnitude, which is the unit of the stabilizers' weights.
        config: The arguments of `get`, if it created this loss. `gan.save` stores them.
    """

    discriminator_fn: Formula
    generator_fn: Formula
    generator_needs_real: bool = False
    is_pairwise: bool = True
    scale_fn: Callable[[int], Scalar] = lambda output_dim: 1.0
    config: dict[str, Any] | None = field(default=None, init=False, compare=False)

    @cached_property
    def _discriminator_fn(self) -> Formula:
        return _compile_formula(self.discriminator_fn)

    @cached_property
    def _generator_fn(self) -> Formula:
        return _compile_formula(self.generator_fn)

    def discriminator(self, real: Tensor, fake: Tensor, seed: Seed = None) -> Tensor:
        """Compute L_D.

        Args:
            real: Outputs (B, d) for real images, of any float type.
            fake: Outputs (B, d) for generated images.
            seed: An integer or a pair of integers that fixes the samples of a random loss.

        Returns:
            A float32 scalar.
        """
        return self._discriminator_fn(_cast_outputs(real), _cast_outputs(fake), _to_key(seed))

    def generator(self, fake: Tensor, real: Tensor | None = None, seed: Seed = None) -> Tensor:
        """Compute L_G, a float32 scalar. `real` is required only if `generator_needs_real`."""
        if not self.generator_needs_real:
            return self._generator_fn(None, _cast_outputs(fake), _to_key(seed))
        if real is None:
            raise ValueError("This generator loss compares fake outputs with real: pass `real`.")
        return self._generator_fn(_cast_outputs(real), _cast_outputs(fake), _to_key(seed))


def _compile_formula(formula: Formula) -> Formula:
    compiled = tf.function(lambda *args: formula(*args), autograph=False)
    # Inline `formula` when tracing. A nested tf.function passes shapes to its backward function,
    # so XLA treats its inputs as compile-time constants and recompiles on every batch.
    return lambda *args: (formula if tf.inside_function() else compiled)(*args)


def _cast_outputs(values: Tensor) -> Tensor:
    outputs = tf.cast(values, "float32")
    if outputs.shape.rank != 2:
        raise ValueError(f"Expected discriminator outputs of shape (B, d); got {outputs.shape}.")
    return outputs


def _to_key(seed: Seed) -> Tensor | None:
    return None if seed is None else tf.broadcast_to(tf.cast(seed, "int64"), [2])
