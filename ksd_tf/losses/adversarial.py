"""The loss factories. Each takes the kernel settings as keywords and returns a `Loss`.

A setting may be a variable, so that one compiled step serves every value of it.
"""

from dataclasses import replace
from functools import partial

import tensorflow as tf
from keras import ops
from tensorflow import Tensor

from ksd_tf.config.training import KernelLossConfig
from ksd_tf.losses import discrepancies
from ksd_tf.losses.discrepancies import Discrepancy, Score
from ksd_tf.losses.kernels import squared_distances
from ksd_tf.losses.loss import Loss, Scalar


def compute_bounded_discriminator_loss(
    dist: Discrepancy, real: Tensor, fake: Tensor, sigma: Scalar, b_l: Scalar, b_u: Scalar
) -> Tensor:
    """dist(real) - dist(fake), with s ≤ `b_u` between real outputs and s ≥ `b_l` between fakes."""
    s_real = ops.minimum(squared_distances(real), b_u)
    s_fake = ops.maximum(squared_distances(fake), b_l)
    return dist(real, s_real, sigma) - dist(fake, s_fake, sigma)


def compute_unbounded_discrepancy(dist: Discrepancy, outputs: Tensor, sigma: Scalar) -> Tensor:
    return dist(outputs, squared_distances(outputs), sigma)


def create_indirect_loss(
    dist: Discrepancy, *, sigma: Scalar, b_l: Scalar, b_u: Scalar, anchor: Scalar | None = None
) -> Loss:
    """D moves real outputs toward q and fake outputs away from it; G moves fakes toward q."""

    def compute_discriminator_loss(real: Tensor, fake: Tensor, _: Tensor) -> Tensor:
        loss = compute_bounded_discriminator_loss(dist, real, fake, sigma, b_l, b_u)
        if anchor is None:
            return loss
        return loss + anchor * ops.sum(ops.square(ops.mean(real, axis=0)))

    return Loss(
        compute_discriminator_loss,
        lambda real, fake, _: compute_unbounded_discrepancy(dist, fake, sigma),
    )


def create_stein_loss(dist: Discrepancy, **kernel: Scalar) -> Loss:
    """An indirect loss whose magnitude is the Stein kernel's at s = 0, d / σ²."""
    loss = create_indirect_loss(dist, **kernel)
    return replace(loss, scale_fn=lambda output_dim: output_dim / kernel["sigma"] ** 2)


def stein(score: Score, anchor: Scalar = 0.0, **kernel: Scalar) -> Loss:
    """Create the KSD loss for your own intermediate distribution q.

    Args:
        score: Maps outputs (B, d) to ∇ log q (B, d).
        anchor: Weight of |mean real output|² in L_D, which stops that mean from drifting.
        **kernel: Any of `sigma`, `b_l` and `b_u`, with the defaults of `ksd_normal`.

    Returns:
        The `Loss`.
    """
    settings = kernel | {"anchor": anchor}
    variables = {name: value for name, value in settings.items() if tf.is_tensor(value)}
    config = KernelLossConfig.from_dict({k: v for k, v in settings.items() if k not in variables})
    config.check_bounds()
    dist = partial(discrepancies.ksd, score=score)
    return create_stein_loss(dist, **config.model_dump() | variables)


def ksd_uniform(*, anchor: Scalar, **kernel: Scalar) -> Loss:
    return create_stein_loss(discrepancies.ksd_uniform, **kernel)


def ksd_normal(**kernel: Scalar) -> Loss:
    return create_stein_loss(discrepancies.ksd_normal, **kernel)


def mmd_delta(*, anchor: Scalar, **kernel: Scalar) -> Loss:
    return create_indirect_loss(discrepancies.mmd_delta, **kernel)


def mmd_normal(*, sigma: Scalar, b_l: Scalar, b_u: Scalar, anchor: Scalar) -> Loss:
    def create_discrepancy(fake: Tensor, seed: Tensor | None) -> Discrepancy:
        shape = tf.shape(fake)
        noise = tf.random.normal(shape) if seed is None else tf.random.stateless_normal(shape, seed)
        return partial(discrepancies.mmd, other=noise)

    return Loss(
        lambda real, fake, seed: compute_bounded_discriminator_loss(
            create_discrepancy(fake, seed), real, fake, sigma, b_l, b_u
        ),
        lambda real, fake, seed: compute_unbounded_discrepancy(
            create_discrepancy(fake, seed), fake, sigma
        ),
    )


def compute_squared_mmd(real: Tensor, fake: Tensor, sigma: Scalar) -> Tensor:
    return compute_unbounded_discrepancy(partial(discrepancies.mmd, other=real), fake, sigma)


def mmd_repulsive(*, sigma: Scalar, b_l: Scalar, b_u: Scalar, anchor: Scalar) -> Loss:
    return Loss(
        lambda real, fake, _: compute_bounded_discriminator_loss(
            discrepancies.compute_mean_kernel, real, fake, sigma, b_l, b_u
        ),
        lambda real, fake, _: compute_squared_mmd(real, fake, sigma),
        generator_needs_real=True,
    )


def mmd(*, sigma: Scalar, **_: Scalar) -> Loss:
    return Loss(
        lambda real, fake, _: -compute_squared_mmd(real, fake, sigma),
        lambda real, fake, _: compute_squared_mmd(real, fake, sigma),
        generator_needs_real=True,
    )


def wasserstein(**_: Scalar) -> Loss:
    return Loss(
        lambda real, fake, _: ops.mean(fake) - ops.mean(real),
        lambda real, fake, _: -ops.mean(fake),
        is_pairwise=False,
    )


def vanilla(**_: Scalar) -> Loss:
    return Loss(
        lambda real, fake, _: ops.mean(ops.softplus(-real)) + ops.mean(ops.softplus(fake)),
        lambda real, fake, _: ops.mean(ops.softplus(-fake)),
        is_pairwise=False,
    )


def hinge(**_: Scalar) -> Loss:
    return Loss(
        lambda real, fake, _: ops.mean(ops.relu(1 - real)) + ops.mean(ops.relu(1 + fake)),
        lambda real, fake, _: -ops.mean(fake),
        is_pairwise=False,
    )
