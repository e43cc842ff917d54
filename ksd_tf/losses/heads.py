"""Apply a loss to each head of a discriminator that has several."""

from dataclasses import replace

import tensorflow as tf
from tensorflow import Tensor

from ksd_tf.losses.loss import Formula, Loss


def average_over_heads(loss: Loss, output_dim: int) -> Loss:
    """Return `loss` for outputs (B, heads · `output_dim`): the mean of each head's own loss."""

    def map_formula(formula: Formula) -> Formula:
        def compute_mean(real: Tensor | None, fake: Tensor, seed: Tensor) -> Tensor:
            if fake.shape[-1] == output_dim:
                return formula(real, fake, seed)
            heads = [_split_heads(x, output_dim) for x in (fake if real is None else real, fake)]
            return tf.reduce_mean(tf.vectorized_map(lambda x: formula(x[0], x[1], seed), heads))

        return compute_mean

    return replace(
        loss,
        discriminator_fn=map_formula(loss.discriminator_fn),
        generator_fn=map_formula(loss.generator_fn),
    )


def _split_heads(outputs: Tensor, output_dim: int) -> Tensor:
    """(B, heads · d) to (heads, B, d)."""
    head_count = outputs.shape[-1] // output_dim
    return tf.transpose(tf.reshape(outputs, (-1, head_count, output_dim)), (1, 0, 2))
