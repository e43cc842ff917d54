"""Split a global batch over replicas and microbatches, and combine their results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import tensorflow as tf
from tensorflow import Tensor

from ksd_tf.runtime.collectives import all_gather, all_reduce_sum


@dataclass(frozen=True)
class Shard:
    """Part `index` of `count` equal, consecutive parts of a batch."""

    index: Tensor | int = 0
    count: int = 1

    @classmethod
    def from_replica_context(cls) -> Self:
        """Return the current replica's part of the global batch."""
        context = tf.distribute.get_replica_context()
        count = context.num_replicas_in_sync
        return cls() if count == 1 else cls(context.replica_id_in_sync_group, count)

    def subdivide(self, part: Self) -> Self:
        """Return `part` of this shard, as a part of the whole batch."""
        return type(self)(self.index * part.count + part.index, self.count * part.count)

    def select(self, batch: Tensor) -> Tensor:
        """Map (B, ...) to this shard's rows, (B / count, ...)."""
        if self.count == 1:
            return batch
        return tf.gather(tf.reshape(batch, [self.count, -1, *batch.shape[1:]]), self.index)


def gather_replicas(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Concatenate each of `tensors`, all (B, d), over the replicas, in one collective."""
    if tf.distribute.get_replica_context().num_replicas_in_sync == 1:
        return list(tensors)
    gathered = all_gather(tf.stack(tensors))
    return [tf.reshape(x, [-1, x.shape[-1]]) for x in tf.unstack(gathered, axis=1)]


def sum_replicas[T](structure: T) -> T:
    """Sum a nested structure of float tensors over the replicas, packed into one collective."""
    if tf.distribute.get_replica_context().num_replicas_in_sync == 1:
        return structure
    tensors = tf.nest.flatten(structure)
    packed = tf.concat([tf.reshape(tf.cast(x, "float32"), [-1]) for x in tensors], axis=0)
    parts = tf.split(all_reduce_sum(packed), [x.shape.num_elements() for x in tensors])
    sums = [tf.cast(tf.reshape(p, x.shape), x.dtype) for p, x in zip(parts, tensors, strict=True)]
    return tf.nest.pack_sequence_as(structure, sums)


def concatenate_microbatches(function: Callable[[Shard], list[Tensor]], count: int) -> list[Tensor]:
    """Call `function` on one microbatch at a time, and concatenate its float32 (b, d) results."""
    results = tf.map_fn(
        lambda index: tf.stack(function(Shard(index, count))),
        tf.range(count),
        fn_output_signature=tf.float32,
        parallel_iterations=1,
    )
    return [tf.reshape(x, [-1, results.shape[-1]]) for x in tf.unstack(results, axis=1)]


def sum_microbatches[T](function: Callable[[Shard], T], count: int, zeros: T) -> T:
    """Call `function` on one microbatch at a time, and add its results to `zeros`."""

    def add_microbatch(index: Tensor, sums: T) -> tuple[Tensor, T]:
        def add(total: Tensor, term: Tensor) -> Tensor:
            return tf.ensure_shape(total + term, total.shape)

        return index + 1, tf.nest.map_structure(add, sums, function(Shard(index, count)))

    return tf.while_loop(
        lambda index, _: index < count, add_microbatch, (0, zeros), parallel_iterations=1
    )[1]
