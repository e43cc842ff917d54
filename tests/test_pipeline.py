import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from ksd_tf.data import pipeline
from ksd_tf.data.image_dataset import ImageDataset
from ksd_tf.data.pipeline import InputPipeline, load_batch
from tests.helpers import make_smooth_images

IMAGES, BATCH_SIZE, SEED = make_smooth_images(10), 4, 3
DATASET = ImageDataset.from_array(IMAGES, labels=np.arange(10, dtype="i4"))


@pytest.fixture(autouse=True)
def _use_short_chunks(monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_CHUNK_STEPS", 3)
    monkeypatch.setattr(pipeline, "CHUNKS_PER_ITERATOR", 2)


def load_step(source, step, mirror=True, channels=3):
    chunk_index, offset = divmod(step, source.chunk_steps)
    shards = [load_batch(x, offset, channels, mirror) for x in source.get_chunks(chunk_index)]
    return [np.concat(part) for part in zip(*shards, strict=True)]


def get_expected_batch(step):
    """The order of version 0.1.0, on which stored runs depend."""
    images, labels = [], []
    for position in range(step * BATCH_SIZE, (step + 1) * BATCH_SIZE):
        rng = np.random.RandomState([SEED, position // 10])
        index, is_flipped = (
            x[position % 10] for x in (rng.permutation(10), rng.randint(2, size=10))
        )
        images.append(IMAGES[index][:, ::-1] if is_flipped else IMAGES[index])
        labels.append(index)
    return [np.array(images), np.array(labels)]


@pytest.mark.parametrize("max_resident_bytes", [IMAGES.nbytes, IMAGES.nbytes - 1])
def test_batch_depends_only_on_seed_and_step(max_resident_bytes):
    source = InputPipeline(DATASET, BATCH_SIZE, seed=SEED, max_resident_bytes=max_resident_bytes)
    assert source.is_resident == (max_resident_bytes == IMAGES.nbytes)
    for step in (*range(14), 1_000_001, 4, 12):
        np.testing.assert_equal(load_step(source, step), get_expected_batch(step))
    images, labels = load_step(source, 5, mirror=False)
    np.testing.assert_array_equal(images, IMAGES[labels])


@pytest.mark.parametrize("max_resident_bytes", [np.inf, 0])
def test_each_replica_receives_only_its_shard(max_resident_bytes):
    options = {"seed": SEED, "max_resident_bytes": max_resident_bytes, "replica_count": 4}
    second_worker = InputPipeline(
        DATASET, BATCH_SIZE, devices=["/CPU:0", "/CPU:1"], first_replica=2, **options
    )
    np.testing.assert_equal(load_step(second_worker, 7), [x[2:] for x in get_expected_batch(7)])
    chunk = second_worker.get_chunks(0)[1]
    assert chunk.images.device.endswith("CPU:1")
    assert len(chunk.images) == (10 if max_resident_bytes else 3)


def test_any_memory_layout_gives_the_selected_rows_and_channels():
    grayscale = IMAGES[..., :1].repeat(3, axis=-1)
    np.save("images.npy", grayscale)
    unaligned = np.frombuffer(b"\0" + grayscale.tobytes(), np.uint8, offset=1)
    channels_first = np.moveaxis(np.moveaxis(grayscale, -1, 1).copy(), 1, -1)
    subset = ImageDataset.from_array(grayscale, labels=DATASET.labels).select([7, 2, 9, 4])
    for store in (np.load("images.npy", "r"), unaligned.reshape(IMAGES.shape), channels_first):
        source = InputPipeline(replace(subset, store=store), BATCH_SIZE)
        images, labels = load_step(source, 0, mirror=False, channels=1)
        assert sorted(labels) == [2, 4, 7, 9]
        np.testing.assert_array_equal(images, IMAGES[labels, ..., :1])


def test_mapped_file_is_not_copied():
    store = np.lib.format.open_memmap("images.npy", "w+", np.uint8, IMAGES.shape)
    source = InputPipeline(replace(DATASET, store=np.load("images.npy", "r")), BATCH_SIZE)
    assert not load_step(source, 0)[0].any()
    store[:] = 7
    assert (load_step(source, 0)[0] == 7).all()


def test_process_exits_while_images_are_prefetched():
    code = """
import numpy as np
from ksd_tf.data.image_dataset import ImageDataset
from ksd_tf.data.pipeline import InputPipeline

dataset = ImageDataset.from_array(np.zeros((64, 128, 128, 3), "u1"))
source = InputPipeline(dataset, 8, max_resident_bytes=0)
source.get_chunks(0)
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=200)
