"""Terms that keep a kernel loss from saturating. Each wraps a `Loss` and returns another."""

from dataclasses import replace

from keras import ops
from tensorflow import Tensor

from ksd_tf.losses.kernels import pair_mean, squared_distances
from ksd_tf.losses.loss import Loss, Scalar


def add_barrier(loss: Loss, weight: Scalar, b_u: Scalar) -> Loss:
    """Add weight · ⟨relu(√s - √(2 b_u))⟩ over fake pairs to L_D, in units of `loss.scale_fn`.

    The term is 0 while fake outputs are within the kernel's range. Beyond it the kernel has no
    gradient, and this one, which never vanishes, moves them back.
    """

    def compute_discriminator_loss(real: Tensor, fake: Tensor, seed: Tensor) -> Tensor:
        distances = ops.sqrt(squared_distances(fake) + 1e-6)
        barrier = pair_mean(ops.relu(distances - ops.sqrt(2.0 * b_u)))
        scale = weight * loss.scale_fn(fake.shape[-1])
        return loss.discriminator_fn(real, fake, seed) + scale * barrier

    return replace(loss, discriminator_fn=compute_discriminator_loss)


def add_logit(loss: Loss, weight: Scalar) -> Loss:
    """Give the first output a relativistic logistic loss, and the others to `loss`.

    An indirect generator loss measures only the spread of fake outputs. This term also tells the
    generator where real outputs lie. `weight` is in units of `loss.scale_fn`.
    """

    def compute_logistic_loss(higher: Tensor, lower: Tensor) -> Tensor:
        scale = weight * loss.scale_fn(higher.shape[-1] - 1)
        return scale * ops.mean(ops.softplus(ops.transpose(lower[:, :1]) - higher[:, :1]))

    return replace(
        loss,
        discriminator_fn=lambda real, fake, seed: (
            loss.discriminator_fn(real[:, 1:], fake[:, 1:], seed)
            + compute_logistic_loss(real, fake)
        ),
        generator_fn=lambda real, fake, seed: (
            loss.generator_fn(real[:, 1:], fake[:, 1:], seed) + compute_logistic_loss(fake, real)
        ),
        generator_needs_real=True,
    )
