"""Random numbers keyed by seed, step, purpose and index in the global batch.

They hold no state, so a resumed run and a run on more replicas sample the same numbers.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Self

import tensorflow as tf
from tensorflow import Tensor

from ksd_tf.files import compute_short_hash
from ksd_tf.training.sharding import Shard

type Path = tuple[int | str, ...]

MAX_STREAM_COUNT = 4096
_active_table: ContextVar[StreamTable | None] = ContextVar("active_table", default=None)


class StreamTable:
    """Holds each stream's hash in a variable, so that one traced step serves every seed."""

    def __init__(self) -> None:
        self._hashes = tf.Variable(tf.zeros(MAX_STREAM_COUNT, "int64"), trainable=False)
        self._indices: dict[Path, int] = {}

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make the current thread's `StatelessRNG`s read this table. Then call `set_seed`."""
        token = _active_table.set(self)
        try:
            yield
        finally:
            _active_table.reset(token)

    def read_hash(self, purposes: Path) -> Tensor:
        return self._hashes[self._indices.setdefault(purposes, len(self._indices))]

    def set_seed(self, seed: int) -> None:
        """Fill in the hashes of all streams that have been traced."""
        hashes = [_hash_path((seed, *purposes)) for purposes in self._indices]
        with tf.init_scope():
            self._hashes.assign(hashes + [0] * (MAX_STREAM_COUNT - len(hashes)))


@dataclass(frozen=True)
class StatelessRNG:
    """A stream of random numbers, with one row for each image.

    Attributes:
        path: The seed, then the purposes. It is hashed, so renaming a purpose changes every run.
        step: The training step.
        local_batch_size: Images in `shard`.
        shard: The part of the global batch to return rows for.
    """

    path: Path
    step: Tensor | int
    local_batch_size: Tensor | int
    shard: Shard = Shard()  # noqa: RUF009 (it is immutable)

    def fold_in(self, *purpose: int | str) -> Self:
        """Return an independent stream for `purpose`."""
        return replace(self, path=(*self.path, *purpose))

    def get_key(self) -> Tensor:
        """Return an int64 pair for TensorFlow's stateless functions, the same in every shard."""
        if table := _active_table.get():
            stream = table.read_hash(self.path[1:])
        else:
            stream = tf.constant(_hash_path(self.path), "int64")
        return tf.stack([stream, tf.cast(self.step, "int64")])

    def normal(self, *shape: int) -> Tensor:
        """Sample float32 (local_batch_size, *shape) from N(0, 1)."""
        return self._sample(tf.random.stateless_normal, shape)

    def uniform(self, *shape: int) -> Tensor:
        """Sample float32 (local_batch_size, *shape) from [0, 1)."""
        return self._sample(tf.random.stateless_uniform, shape)

    def _sample(self, sample_fn: Callable[..., Tensor], shape: tuple[int, ...]) -> Tensor:
        global_shape = [self.shard.count * self.local_batch_size, *shape]
        return self.shard.select(sample_fn(global_shape, self.get_key()))


def _hash_path(path: Path) -> int:
    return int(compute_short_hash(path, 15), 16)
