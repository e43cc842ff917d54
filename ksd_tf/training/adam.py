"""Adam in one operation for each weight, where Keras uses a dozen."""

from collections.abc import Sequence

import keras
import tensorflow as tf
from keras import ops
from tensorflow import Tensor

from ksd_tf.runtime.private_api import get_adam_moments


class FusedAdam(keras.optimizers.Adam):
    """Plain Adam, with no clipping or weight decay. Build it before `apply`.

    Each replica updates its own copy of the weights, and nothing is summed over replicas here:
    `GAN` sums the gradients of a whole update in one collective.
    """

    def __init__(
        self, learning_rate: float = 1e-3, beta_1: float = 0.9, beta_2: float = 0.999
    ) -> None:
        # Checkpoints name the variables after the optimizer.
        super().__init__(learning_rate, beta_1, beta_2, name="adam")

    def apply(self, grads: Sequence[Tensor], trainable_variables: Sequence[keras.Variable]) -> None:
        step = ops.cast(self.iterations + 1, "float32")
        shared_arguments = {
            "beta1_power": self.beta_1**step,
            "beta2_power": self.beta_2**step,
            "lr": ops.convert_to_tensor(self.learning_rate),
            "beta1": tf.constant(self.beta_1, "float32"),
            "beta2": tf.constant(self.beta_2, "float32"),
            "epsilon": tf.constant(self.epsilon),
        }
        for gradient, variable in zip(grads, trainable_variables, strict=True):
            momentum, velocity = get_adam_moments(self, variable)
            tf.raw_ops.ResourceApplyAdam(
                var=variable.handle,
                m=momentum.handle,
                v=velocity.handle,
                grad=gradient,
                **shared_arguments,
            )
        one = tf.ones((), self.iterations.dtype)
        tf.raw_ops.AssignAddVariableOp(resource=self.iterations.handle, value=one)
