"""The `data` command, the image cache, the validation split and TFDS."""

import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance

import ksd_tf
from ksd_tf.data import decode, image_dataset
from ksd_tf.data.image_dataset import ImageDataset
from ksd_tf.errors import DataError, UserError
from ksd_tf.outputs import create_output_directory
from tests.data_helpers import (
    encode_image,
    get_classes,
    load,
    make_images,
    write_files,
    write_images,
)
from tests.helpers import find_free_port, make_smooth_images, spawn_command, wait_for_exit

ALTERATIONS = [
    lambda image: Image.open(io.BytesIO(encode_image(image, "JPEG", quality=40))),
    lambda image: image.reduce(2).resize(image.size),
    lambda image: image.point(lambda level: min(level + 20, 255)),
    lambda image: ImageEnhance.Brightness(image).enhance(1.15),
]


def alter_images(images):
    altered = [ALTERATIONS[i % len(ALTERATIONS)](Image.fromarray(x)) for i, x in enumerate(images)]
    return np.array(altered)


def test_directory_and_its_zip_skip_the_same_files(cli):
    root = Path("my [photos]")
    images = write_images([*(f"café/{i}.JPG" for i in range(4)), "dog/x/no extension"], root)
    valid = (root / "café/0.JPG").read_bytes()
    files = {"._0.JPG": valid, "__MACOSX/a.png": valid, "Thumbs.db": b"x", "notes.txt": b"hello"}
    files |= {"empty.png": b"", "cut.png": valid[:200], "junk.jpeg": b"junk", "dog/copy.png": valid}
    write_files(files, root)
    create_output_directory(root / "samples")
    write_images("samples/fake.png", root)
    archive = shutil.make_archive("all", "zip", ".", root.name)
    (root / "dog/loop").symlink_to(root.resolve())
    for source in (root, archive):
        status, output, errors = cli("data", source, "--out", "out.npz", "--json")
        result = json.loads(output)
        assert (status, result["duplicates"], result["classes"]) == (0, 1, {"café": 4, "dog": 2})
        skipped = [Path(row["file"]).name for row in result["skipped"]]
        assert skipped == ["cut.png", "empty.png", "junk.jpeg"]
        assert "cut.png" in errors and Path(result["preview"]).exists()
        np.testing.assert_array_equal(np.load("out.npz")["images"], images[[0, 1, 2, 3, 0, 4]])
    assert len(load(root / "samples")) == 1


def test_summary_states_the_automatic_choices(cli):
    images = make_images(3, 120, 160, 1).astype(np.uint16) * 16
    names = ["train/a\x1b[2J/0.png", "train/b/0.png", "test/b/0.png"]
    _, output, _ = cli("data", write_files(dict(zip(names, images, strict=True))))
    for text in (
        "2 grayscale images at 64 px",
        "Split: train, without test",
        "0 is black and 4080 is white",
        "removes 25% of the area",
        "--resolution 64x48",
        "2 classes, from directory names",
        r"a\x1b[2J",
    ):
        assert text in output


def test_outputs_never_replace_or_join_the_input():
    write_images("a.png b.png")
    np.savez("images.npz", images=make_images(2))
    Path("link.npz").symlink_to("images.npz")
    Path("link.png").hardlink_to("set/a.png")
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    for source, option, path in [
        ("images.npz", "out", "link.npz"),
        ("images.npz", "preview", "images.npz"),
        ("set", "preview", "set/a.png"),
        ("set", "preview", "set/new.png"),
        ("set", "preview", "link.png"),
        ("set", "preview", "preview.jpg"),
    ]:
        with pytest.raises(UserError):
            ksd_tf.inspect_data(source, **{option: path})
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before
    ksd_tf.inspect_data("set", out="set/copy.npz")
    assert load("set").fingerprint() == load("set/copy.npz").fingerprint()


def test_empty_or_mostly_corrupt_directory_is_an_error():
    Path("set").mkdir()
    with pytest.raises(DataError, match="holds no images"):
        load("set")
    write_images("a.png")
    with pytest.raises(DataError, match=r"2 of the 3 .* b.png: it is empty"):
        load(write_files({"b.png": b"", "c.png": b""}))


def test_cache_decodes_once_survives_interruption_and_detects_changes(monkeypatch):
    images, calls = write_images([f"{index}.png" for index in range(6)]), []
    settings = {"resolution": 16, "pixel_art": False}
    decode_images = decode.decode_images

    def count_calls(file, draft_size):
        calls.append(file.name)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return decode_images(file, draft_size)

    monkeypatch.setattr(decode, "decode_images", count_calls)
    monkeypatch.setattr(image_dataset, "BYTES_PER_CHUNK", 2 * images[0].size)
    monkeypatch.setattr("ksd_tf.data.image_files.FILES_PER_CHUNK", 1)
    with pytest.raises(KeyboardInterrupt):
        load("set", **settings)
    np.testing.assert_array_equal(load("set", **settings)[:], images)
    assert len(calls) == 4 + 4  # two images were committed before the interruption
    before = Path("set/1.png").stat()
    shutil.copyfile("set/0.png", "set/1.png")
    os.utime("set/1.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    np.testing.assert_array_equal(load("set", **settings)[:], images[[0, 0, 2, 3, 4, 5]])
    assert len(calls) == 9


def test_cache_gains_channels_without_changing_loaded_datasets():
    gray, color, transparent = (make_images(1, channels=count)[0] for count in (1, 3, 4))
    transparent[..., 3] |= 1
    first = load(write_files({"a.png": gray}))
    second = load(write_files({"b.png": color}))
    third = load(write_files({"c.png": transparent}))
    np.testing.assert_array_equal(first[:], [gray])
    np.testing.assert_array_equal(second[:], [gray.repeat(3, axis=-1), color])
    np.testing.assert_array_equal(third[:2][..., :3], second[:])
    np.testing.assert_array_equal(third[2], transparent)


@given(st.integers(0, 1000))
def test_split_ignores_order_and_keeps_duplicates_together(seed):
    images = make_images(200, seed=seed).repeat(2, axis=0)
    train, validation = ImageDataset.from_array(images).split()
    assert len(validation) == 20 and not set(train.digests) & set(validation.digests)
    shuffled = ImageDataset.from_array(np.random.default_rng(seed).permutation(images))
    np.testing.assert_array_equal(shuffled.split()[0][:], train[:])


@pytest.mark.parametrize(("count", "copy_count"), [(60, 60), (2000, 1000)])
def test_near_duplicates_are_counted_and_stay_in_one_split(count, copy_count):
    originals = make_smooth_images(count, 32)
    images = np.concat([originals, alter_images(originals[:copy_count])])
    train, validation = load(images).split()
    assert len(validation) >= len(images) // 20 - 1
    assert (validation.rows >= count).any()
    assert not set(train.rows % count) & set(validation.rows % count)
    assert ksd_tf.inspect_data(images)["near_duplicates"] == copy_count


def test_near_duplicates_of_photos_but_not_similar_digits(real_data):
    photos = np.load(real_data / "data/cifar100_train.npz")["images"][:3000]
    groups = load(np.concat([photos, alter_images(photos[:1000])])).group_near_duplicates()
    assert (groups[:1000] == groups[3000:]).mean() >= 0.99
    assert len(np.unique(groups[:3000])) >= 2970
    digits = load(np.load(real_data / "data/mnist_train.npz")["images"][:3000])
    assert len(np.unique(digits.group_near_duplicates())) >= 2970


def test_large_group_and_flat_images():
    rng = np.random.default_rng(0)
    frames = make_smooth_images(1, 32) // 2 + rng.integers(0, 3, (600, 32, 32, 3), np.uint8)
    flat = np.arange(20, dtype=np.uint8)[:, None, None, None] * np.ones((32, 32, 3), np.uint8)
    groups = load(np.concat([frames, flat])).group_near_duplicates()
    assert (len(set(groups[:600])), len(set(groups[600:]))) == (1, 20)


def test_tfds_splits_and_labels(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    images = make_images(5)

    class TestShapes(tfds.core.GeneratorBasedBuilder):
        VERSION = "1.0.0"

        def _info(self):
            features = {
                "image": tfds.features.Image(shape=(16, 16, 3)),
                "label": tfds.features.ClassLabel(names=list("abcde")),
                "attributes": {"Odd": np.bool_},
            }
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, manager):
            return {
                "test": self._generate_examples([4]),
                "train": self._generate_examples(range(4)),
            }

        def _generate_examples(self, indices):
            for i in indices:
                yield i, {"image": images[i], "label": i, "attributes": {"Odd": bool(i % 2)}}

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    for _ in ("prepared", "cached"):
        dataset = load("test_shapes")
        np.testing.assert_array_equal(dataset[:], images[dataset.labels])
        assert sorted(get_classes(dataset)) == list("abcd")
    dataset = load("test_shapes", split="all", label_column="Odd")
    assert sorted(get_classes(dataset)) == ["Odd"] * 2 + ["not_Odd"] * 3
    with pytest.raises(DataError, match="Did you mean 'cifar100'"):
        load("cifar1000")


def test_failed_download_gives_advice(tmp_path):
    proxy = f"http://127.0.0.1:{find_free_port()}"  # nothing listens, so no request is sent on
    env = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    env |= {"TFDS_DATA_DIR": str(tmp_path), "http_proxy": proxy, "https_proxy": proxy}
    _, errors = wait_for_exit(spawn_command("data", "cifar10", env=env), 1)
    assert "Could not download cifar10" in errors and "TFDS_DATA_DIR" in errors
