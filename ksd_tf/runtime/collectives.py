"""Sum or gather a float32 tensor of static shape over the replicas, in one collective."""

from collections.abc import Callable
from itertools import count

import tensorflow as tf
from tensorflow import Tensor

from ksd_tf.runtime.private_api import call_with_custom_gradient

# A ring gather takes half the round trips of a ring reduction, but with n workers it sends
# about n - 2 more copies of the tensor. This limits their elements.
MAX_EXTRA_ELEMENTS = 2**15
GROUP_KEY = 2**20  # strategies count theirs from 1
_instance_keys = count(2**20)  # equal on all workers, which trace the same collectives in order


def all_reduce_sum(tensor: Tensor) -> Tensor:
    """Return the differentiable sum of `tensor` over the replicas."""
    context = tf.distribute.get_replica_context()
    extra_element_count = (context.num_replicas_in_sync - 2) * (tensor.shape.num_elements() or 0)
    if not _is_cpu_cluster(context.strategy) or extra_element_count > MAX_EXTRA_ELEMENTS:
        return tf.ensure_shape(context.all_reduce("sum", tensor), tensor.shape)

    def gather_and_sum(local: Tensor) -> tuple[Tensor, Callable[[Tensor], list[Tensor]]]:
        return tf.reduce_sum(all_gather(local), axis=0), lambda gradient: [all_reduce_sum(gradient)]

    return call_with_custom_gradient(gather_and_sum, tensor)


def all_gather(tensor: Tensor) -> Tensor:
    """Stack each replica's `tensor` on a new first axis. Do not differentiate the result."""
    # `context.all_gather` takes a second collective to exchange shapes, and loses the static shape.
    context = tf.distribute.get_replica_context()
    replica_count = context.num_replicas_in_sync
    if not _is_cpu_cluster(context.strategy):
        is_local = tf.equal(tf.range(replica_count), context.replica_id_in_sync_group)
        mask = tf.reshape(is_local, [replica_count] + [1] * tensor.shape.rank)
        return all_reduce_sum(tf.where(mask, tensor, 0.0))
    gathered = tf.raw_ops.CollectiveGatherV2(
        input=tensor[None],
        group_size=replica_count,
        group_key=GROUP_KEY,
        instance_key=next(_instance_keys),
        ordering_token=[],
    )
    return tf.ensure_shape(gathered, [replica_count, *tensor.shape])


def _is_cpu_cluster(strategy: tf.distribute.Strategy) -> bool:
    return isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy) and (
        tf.DeviceSpec.from_string(strategy.extended.worker_devices[0]).device_type == "CPU"
    )
