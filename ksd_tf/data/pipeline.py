"""The input of the training step. A step's batch depends on the seed and the step alone.

The host prepares a chunk of many steps at once, and the step selects its batch on the device.
"""

import tempfile
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from ksd_tf.data.image_dataset import ImageDataset

MAX_CHUNK_STEPS = 1024
MAX_CHUNK_IMAGES = 2**18
STREAMED_CHUNK_BYTES = 2**25
CHUNKS_PER_ITERATOR = 64
TENSOR_ALIGNMENT = 64  # bytes; TensorFlow's kernels abort on any other


class Chunk(NamedTuple):
    """One replica's input for S consecutive steps of B images each.

    Indices and labels are int64, because TensorFlow keeps int32 tensors in host memory.
    """

    images: Tensor  # uint8 (N, H, W, C or more): the whole dataset, or only this chunk's images
    indices: Tensor  # (S, B), into `images`
    flips: Tensor  # bool (S, B)
    labels: Tensor  # (S, B)


def load_batch(chunk: Chunk, offset: Tensor, channels: int, mirror: bool) -> tuple[Tensor, Tensor]:
    """Return the uint8 images (B, H, W, `channels`) and labels (B,) of step `offset` of `chunk`."""
    images = tf.gather(chunk.images, tf.gather(chunk.indices, offset))[..., :channels]
    if mirror:
        # On a CPU, `reverse` is fast only at rank 3, and `tf.where` selects single bytes.
        rows = tf.reshape(images, (-1, *images.shape[2:]))
        flipped = tf.reshape(tf.reverse(rows, [1]), images.shape)
        images = tf.raw_ops.Select(condition=tf.gather(chunk.flips, offset), x=flipped, y=images)
    return images, tf.gather(chunk.labels, offset)


class InputPipeline:
    """Endless batches, reshuffled each epoch, of which each replica receives only its shard.

    A dataset of at most `max_resident_bytes` stays on the devices. A larger one streams through
    `tf.data`, whose threads read ahead without Python.

    Args:
        dataset: The training images.
        batch_size: Images in one step, over all replicas.
        seed: Seed of the order and of the horizontal flips.
        max_resident_bytes: Memory that the dataset may take on each device.
        devices: Device names of this process's replicas.
        first_replica: Index of the first of those among the replicas of all workers.
        replica_count: Replicas of all workers.
    """

    def __init__(
        self,
        dataset: ImageDataset,
        batch_size: int,
        *,
        seed: int = 0,
        max_resident_bytes: float = float("inf"),
        devices: Sequence[str] = ("/CPU:0",),
        first_replica: int = 0,
        replica_count: int = 1,
    ) -> None:
        self._batch_size, self._devices, self._replica_count = batch_size, devices, replica_count
        self._local_replicas = slice(first_replica, first_replica + len(devices))
        self._shuffle_epoch = lru_cache(maxsize=2)(partial(_shuffle_epoch, len(dataset), seed))
        labels = np.zeros(len(dataset)) if dataset.labels is None else dataset.labels
        self._labels = labels.astype(np.int64)
        self._store, self._rows = _share_images(dataset)
        self.chunk_steps = min(max(MAX_CHUNK_IMAGES // batch_size, 1), MAX_CHUNK_STEPS)
        image_bytes = self._store.shape[1:].num_elements()
        self.is_resident = len(dataset) * image_bytes <= max_resident_bytes
        if self.is_resident:
            self._resident_images = self._upload_images()
        else:
            step_bytes = image_bytes * batch_size // replica_count
            self.chunk_steps = min(max(STREAMED_CHUNK_BYTES // step_bytes, 1), self.chunk_steps)
        self._chunk_index: int | None = None
        self._chunks: list[Chunk] = []
        self._stream: Iterator[Sequence[Tensor]] = iter(())

    def get_chunks(self, chunk_index: int) -> list[Chunk]:
        """Return each local replica's chunk that starts at step `chunk_index · chunk_steps`."""
        if chunk_index != self._chunk_index:
            indices, flips = self._get_order(chunk_index, 1)[:, 0]
            if self.is_resident:
                images, rows = self._resident_images, self._rows[indices]
            else:
                images = self._read_stream(chunk_index)
                rows = np.broadcast_to(np.arange(indices[0].size), (len(indices), indices[0].size))
            fields = (images, rows.reshape(indices.shape), flips == 1, self._labels[indices])
            self._chunks = [
                Chunk(*(_copy_to_device(value, device) for value in values))
                for device, *values in zip(self._devices, *fields, strict=True)
            ]
            self._chunk_index = chunk_index
        return self._chunks

    def _get_order(self, first_chunk: int, chunk_count: int) -> np.ndarray:
        """Return dataset indices and flips, (2, chunks, local replicas, steps, local batch)."""
        epoch_size, chunk_size = len(self._labels), self.chunk_steps * self._batch_size
        start, stop = first_chunk * chunk_size, (first_chunk + chunk_count) * chunk_size
        parts = [
            self._shuffle_epoch(first // epoch_size)[:, max(start - first, 0) : stop - first]
            for first in range(start - start % epoch_size, stop, epoch_size)
        ]
        shape = (2, chunk_count, self.chunk_steps, self._replica_count, -1)
        return np.concat(parts, axis=1).reshape(shape).swapaxes(2, 3)[:, :, self._local_replicas]

    def _upload_images(self) -> Sequence[Tensor]:
        images = self._store
        if any(tf.DeviceSpec.from_string(name).device_type != "CPU" for name in self._devices):
            with tf.device("/CPU:0"):  # leave out the images of other splits
                images = tf.gather(images, self._rows)
            self._rows = np.arange(len(self._rows))
        return [_copy_to_device(images, device) for device in self._devices]

    def _read_stream(self, chunk_index: int) -> Sequence[Tensor]:
        if chunk_index - 1 == self._chunk_index and (images := next(self._stream, None)):
            return images
        # NumPy defines the order, so each iterator receives it for a finite number of chunks.
        rows = self._rows[self._get_order(chunk_index, CHUNKS_PER_ITERATOR)[0]]
        store = self._store

        @tf.autograph.experimental.do_not_convert
        def gather_images(chunk_rows: Tensor) -> tuple[Tensor, ...]:
            return tuple(tf.gather(store, shard_rows) for shard_rows in tf.unstack(chunk_rows))

        with tf.device("/CPU:0"):
            chunks = tf.data.Dataset.from_tensor_slices(rows.reshape(*rows.shape[:2], -1))
            self._stream = iter(chunks.map(gather_images, num_parallel_calls=2).prefetch(1))
        return next(self._stream)


def _shuffle_epoch(image_count: int, seed: int, epoch: int) -> np.ndarray:
    """Return (2, image_count): the image at each index of the epoch, and whether to flip it."""
    rng = np.random.RandomState([seed, epoch])
    return np.stack([rng.permutation(image_count), rng.randint(2, size=image_count)], dtype="int64")


def _copy_to_device(value: Tensor | np.ndarray, device: str) -> Tensor:
    with tf.device(device):
        return tf.identity(value)


def _share_images(dataset: ImageDataset) -> tuple[Tensor, np.ndarray]:
    """Return a host tensor that shares the dataset's memory or file, and each image's row in it."""
    store, rows = dataset.store, dataset.rows
    if not store.flags.c_contiguous or store.ctypes.data % TENSOR_ALIGNMENT:
        with tempfile.TemporaryFile() as file:
            for images in dataset.chunks("Copying images"):
                file.write(np.ascontiguousarray(images))
            file.flush()
            store = np.memmap(file, np.uint8, "r", shape=(len(dataset), *dataset.spec))
        rows = np.arange(len(dataset))
    # TensorFlow's DLPack cannot mark a buffer read-only. No operation writes to this one.
    interface = store.__array_interface__ | {"data": (store.ctypes.data, False)}
    view = np.asarray(SimpleNamespace(__array_interface__=interface, owner=store))
    return tf.experimental.dlpack.from_dlpack(view.__dlpack__()), rows.astype(np.int64)
