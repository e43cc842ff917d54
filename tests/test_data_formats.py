"""The readers: arrays, HDF5, tar, Parquet, zip and a user's own."""

import io
import json
import tarfile
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

import ksd_tf
from ksd_tf.data import limits
from ksd_tf.data.datasets import locate_dataset
from ksd_tf.data.readers import READERS
from ksd_tf.errors import DataError, SettingsError
from tests.data_helpers import encode_image, get_classes, load, make_images, write_files, write_tar

IMAGES = make_images(6)
LABELS = np.array([0, 1, 1, 0, 1, 0])
CLASSES = ["cat", "dog", "dog", "cat", "dog", "cat"]


def write_npz(arrays):
    np.savez("data.npz", **arrays)
    return "data.npz"


def write_hdf5(arrays):
    with h5py.File("data.h5", "w") as file:
        for key, array in arrays.items():
            file[key] = array.astype(object) if array.dtype.kind == "U" else array
    return "data.h5"


def write_parquet(path, columns, features=None, **options):
    metadata = features and {"huggingface": json.dumps({"info": {"features": features}})}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata=metadata), path, **options)
    return path


def encode_column(images):
    return [{"bytes": encode_image(image), "path": None} for image in images]


ARRAY_CASES = {
    "positional": {"arr_0": IMAGES, "arr_1": LABELS},
    "keras": {"x_train": IMAGES, "y_train": LABELS, "x_test": IMAGES[:2], "y_test": LABELS[:2]},
    "medmnist": {"train_images": IMAGES, "train_labels": LABELS[:, None], "val_images": IMAGES[:1]},
    "camel_case": {"trainX": IMAGES, "trainY": LABELS.astype("f4"), "testX": IMAGES[:1]},
    "groups": {"train/data": IMAGES, "train/label": LABELS, "test/data": IMAGES[:1]},
    "channels_first": {"X": IMAGES.transpose(0, 3, 1, 2), "y": np.eye(2)[LABELS]},
    "matlab": {"X": IMAGES.transpose(1, 2, 3, 0), "y": LABELS[None]},
    "unit_floats": {"imgs": IMAGES / 255, "masks": IMAGES[..., 0], "targets": LABELS},
    "signed_floats": {"faces": (IMAGES / 127.5 - 1).astype("f4"), "labels": LABELS},
    "float_levels": {"images": IMAGES.astype("f2"), "labels": LABELS},
    "int64_levels": {"images": IMAGES.astype("i8"), "labels": LABELS},
    "12_bit": {"images": IMAGES.astype(">u2") * 16, "labels": LABELS},
}


@pytest.mark.parametrize("write", [write_npz, write_hdf5, dict])
@pytest.mark.parametrize("case", ARRAY_CASES)
def test_array_conventions_give_the_same_dataset(case, write):
    dataset = load(write(ARRAY_CASES[case]))
    np.testing.assert_array_equal(dataset[:], IMAGES)
    assert dataset.labels.tolist() == LABELS.tolist()


@pytest.mark.parametrize("write", [write_npz, write_hdf5])
def test_array_splits_names_and_keys(write):
    arrays = {"train_set_x": IMAGES[:4], "test_set_x": IMAGES[4:], "train_set_y": LABELS[:4]}
    arrays |= {"test_set_y": LABELS[4:], "list_classes": np.array(["cat", "dog"])}
    path = write(arrays | {"train_age": np.arange(4), "train_depth": IMAGES[:4, ..., 0]})
    assert get_classes(load(path, split="all")) == CLASSES
    np.testing.assert_array_equal(load(path, split="all")[:], IMAGES)
    assert get_classes(load(path, label_column="age")) == list("0123")
    np.testing.assert_array_equal(load(path, image_key="train_depth")[:], IMAGES[:4, ..., :1])


def test_npy_with_labels_and_binary_images():
    np.save("x.npy", IMAGES[..., 0] > 127)
    np.save("y.npy", np.array(CLASSES))
    dataset = load("x.npy", label_source="y.npy")
    np.testing.assert_array_equal(dataset[:], (IMAGES[..., :1] > 127) * 255)
    assert get_classes(locate_dataset("x.npy").load(dataset.preprocessing)) == CLASSES
    np.testing.assert_array_equal(load(IMAGES[..., 0] // 128)[:], dataset[:])
    with pytest.raises(DataError, match=r"one of x\.npy, y\.npy, give its path"):
        load(".")


def test_loaded_images_survive_overwriting_their_file():
    np.save("x.npy", IMAGES)
    dataset = load("x.npy")
    np.save("x.npy", 255 - IMAGES)
    np.testing.assert_array_equal(dataset[:], IMAGES)


@pytest.mark.parametrize(
    ("arrays", "message", "settings"),
    [
        ({"a": IMAGES, "b": IMAGES}, "--image-key from a, b", {"image_key": "b"}),
        ({"x": make_images(2, 3, 20)}, "NHWC or --array-layout NCHW", {"array_layout": "NHWC"}),
        ({"x": make_images(16, 16, 99)[..., 0]}, "--array-layout HWN", {"array_layout": "HWN"}),
        ({"x": IMAGES / 51 - 2}, "--intensity-window=-2,3", {"intensity_window": "-2,3"}),
        ({"x": IMAGES[0]}, "looks like one image", None),
        ({"x": IMAGES.reshape(6, -1)}, r"shape \(6, 768\)", None),
        ({"x": IMAGES[..., :2]}, "no axis has 1, 3 or 4", None),
        ({"x": IMAGES[:0]}, r"shape \(0, 16, 16, 3\)", None),
        ({"x": IMAGES * np.nan}, "NaN", None),
        ({"x": IMAGES.astype(object)}, "is object", None),
        ({"y": LABELS}, r"It has: y \(6,\)", None),
    ],
)
def test_ambiguous_array_names_the_flag_that_resolves_it(arrays, message, settings):
    with pytest.raises(DataError, match=message):
        load(write_npz(arrays))
    if settings:
        assert len(load("data.npz", **settings))


class Tripwire:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"labels": LABELS[:2]}, "one for each image"),
        ({"labels": LABELS / 2}, "fractional"),
        ({"labels": np.ones((6, 2))}, "not one-hot"),
        ({"labels": LABELS, "class_names": np.array(["a"])}, "to index"),
        ({"labels": np.array([Tripwire()] * 6)}, "never unpickled"),
        ({"digit": LABELS}, "--label-column from digit"),
    ],
)
def test_bad_label_array_keeps_the_images(arrays, message):
    dataset = load(write_npz({"images": IMAGES} | arrays))
    assert len(dataset) == 6 and message in dataset.label_error
    assert not Path("unpickled").exists()


def test_npy_is_never_unpickled():
    np.save("x.npy", np.array([Tripwire()]))
    with pytest.raises(DataError, match="never unpickled"):
        load("x.npy")
    assert not Path("unpickled").exists()


def test_array_source_is_saved_with_the_same_content():
    source = locate_dataset((IMAGES / 255, CLASSES))
    assert source == locate_dataset((IMAGES / 255, CLASSES)) != locate_dataset(IMAGES / 255)
    saved = load(source.save(Path("run/dataset.npz")))
    assert saved.fingerprint(True) == load(source).fingerprint(True)
    assert get_classes(saved) == CLASSES


@pytest.mark.parametrize("kind", ["link", "soft_link", "virtual", "raw"])
def test_hdf5_data_in_other_files_is_not_followed(kind):
    write_hdf5({"images": IMAGES})
    IMAGES.tofile("raw.bin")
    with h5py.File("referrer.h5", "w") as file:
        if kind == "virtual":
            layout = h5py.VirtualLayout(IMAGES.shape, np.uint8)
            layout[:] = h5py.VirtualSource("data.h5", "images", IMAGES.shape)
            file.create_virtual_dataset("images", layout)
        elif kind == "raw":
            file.create_dataset(
                "images", IMAGES.shape, "u1", external=[("raw.bin", 0, IMAGES.size)]
            )
        elif kind == "link":
            file["images"] = h5py.ExternalLink("data.h5", "images")
        else:
            file["root"], file["images"] = (
                h5py.ExternalLink("data.h5", "/"),
                h5py.SoftLink("/root/images"),
            )
    with h5py.File("referrer.h5") as file:
        np.testing.assert_array_equal(file["images"], IMAGES)
    with pytest.raises(DataError, match="other files, which are not followed"):
        load("referrer.h5")


@pytest.mark.parametrize("compression", ["", "gz", "bz2", "xz", "zst"])
def test_tar_of_class_directories(compression):
    files = {f"./pets/{CLASSES[i]}/{i}.png": image for i, image in enumerate(IMAGES)}
    files |= {"./pets/cat/._0.png": b"resource fork"}
    dataset = load(write_tar(f"set.tar.{compression}".rstrip("."), files, f"w:{compression}"))
    np.testing.assert_array_equal(dataset[:], IMAGES[[0, 3, 5, 1, 2, 4]])
    assert get_classes(dataset) == sorted(CLASSES) and not dataset.skipped


def test_tar_links_are_resolved_only_inside_the_archive():
    write_files({"outside.png": IMAGES[5]}, ".")
    links = [
        ("b/hard.png", "a/0.png", tarfile.LNKTYPE),
        ("b/soft.png", "../a/1.png", tarfile.SYMTYPE),
        ("c/absolute.png", str(Path("outside.png").resolve()), tarfile.SYMTYPE),
        ("c/loop.png", "loop.png", tarfile.SYMTYPE),
        ("relative.png", "outside.png", tarfile.SYMTYPE),
    ]
    dataset = load(write_tar("set.tar", {"a/0.png": IMAGES[0], "a/1.png": IMAGES[1]}, links=links))
    np.testing.assert_array_equal(dataset[:], IMAGES[[0, 1, 0, 1]])
    assert list(dataset.skipped) == ["c/absolute.png", "c/loop.png", "relative.png"]


@pytest.mark.parametrize(("suffix", "template"), [("cls", "{}\n"), ("json", '{{"label": {}}}')])
def test_webdataset_shards(suffix, template):
    shards = {"train-000000": (0, 1), "train-000001": (2, 3), "test-000000": (4, 5)}
    for name, indices in shards.items():
        files = {f"{index % 2}.png": IMAGES[index] for index in indices}
        files |= {f"{index % 2}.{suffix}": template.format(LABELS[index]) for index in indices}
        write_tar(f"set/{name}.tar", files)
    dataset = load("set")
    np.testing.assert_array_equal(dataset[:], IMAGES[:4])
    assert dataset.labels.tolist() == LABELS[:4].tolist() and dataset.unused_splits == ("test",)


def test_tar_names_are_classes_unless_they_are_shards():
    for name in ("set/n01440764", "set/n01443537", "shards/00000", "shards/00001"):
        write_tar(f"{name}.tar", {"0.png": IMAGES[0]})
    assert get_classes(load("set")) == ["n01440764", "n01443537"]
    assert load("shards").labels is None


def test_webdataset_with_masks_needs_image_key():
    names = [f"{index}.{suffix}" for index in range(3) for suffix in ("jpg", "mask.png")]
    write_tar("set.tar", dict(zip(names, IMAGES, strict=True)))
    with pytest.raises(DataError, match=r"--image-key from '\*\.jpg', '\*\.mask\.png'"):
        load("set.tar")
    np.testing.assert_array_equal(load("set.tar", image_key="*.jpg")[:], IMAGES[::2])


def test_hugging_face_parquet_repository():
    features = {"img": {"_type": "Image"}, "pet": {"names": ["cat", "dog"], "_type": "ClassLabel"}}
    shards = {"train-00000-of-00002-1f": [0, 1], "train-00001-of-00002-9c": [2, 3]}
    for name, rows in (shards | {"test-00000-of-00001-ab": [4, 5]}).items():
        columns = {"img": encode_column(IMAGES[rows]), "pet": LABELS[rows], "row": rows}
        write_parquet(f"set/data/{name}.parquet", columns, features, row_group_size=1)
    dataset = load(write_files({"README.md": "# Pets", "logo.png": IMAGES[0, :4, :4]}))
    np.testing.assert_array_equal(dataset[:], IMAGES[:4])
    assert get_classes(dataset) == CLASSES[:4] and dataset.label_origin == "the column pet"
    assert get_classes(load("set", split="test", label_column="row")) == ["4", "5"]


def test_parquet_with_several_choices_names_them():
    content = [encode_image(image) for image in IMAGES]
    features = {name: {"names": ["a", "b"]} for name in ("fine_label", "coarse_label")}
    columns = {"left": content, "right": content[::-1], "fine_label": LABELS}
    write_parquet("set.parquet", columns | {"coarse_label": [-1] * 6}, features)
    with pytest.raises(DataError, match="--image-key: left, right"):
        load("set.parquet")
    dataset = load("set.parquet", image_key="right")
    np.testing.assert_array_equal(dataset[:], IMAGES[::-1])
    assert "--label-column from fine_label, coarse_label" in dataset.label_error
    assert "-1" in load("set.parquet", image_key="left", label_column="coarse_label").label_error


def test_parquet_paths_are_not_followed():
    write_files({"outside.png": IMAGES[1]}, ".")
    column = encode_column(IMAGES)
    column[1:3] = [{"bytes": None, "path": str(Path("outside.png").resolve())}, None]
    dataset = load(write_parquet("set.parquet", {"image": column, "label": CLASSES}))
    np.testing.assert_array_equal(dataset[:], IMAGES[[0, 3, 4, 5]])
    assert get_classes(dataset) == ["cat", "cat", "dog", "cat"]
    assert len(dataset.skipped) == 2 and "not followed" in str(dataset.skipped)


def test_archive_members_are_never_extracted(tmp_path):
    with zipfile.ZipFile("set.zip", "w") as archive:
        archive.writestr("../escaped.png", encode_image(IMAGES[0]))
    write_tar("set.tgz", {"../escaped.png": IMAGES[0]}, "w:gz")
    assert len(load("set.zip")) == len(load("set.tgz")) == 1
    assert not (tmp_path.parent / "escaped.png").exists()


@pytest.mark.parametrize(
    "name", ["set.zip", "set.npz", "set.tgz", "set.h5", "set.parquet", "set.tif"]
)
def test_expansion_limit_covers_every_format(name, monkeypatch):
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 1000)
    zeros = np.zeros((2, 2000, 1000), np.uint8)
    with zipfile.ZipFile("set.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.bmp", zeros.tobytes())
    np.savez_compressed("set.npz", images=zeros)
    write_tar("set.tgz", {"a.bmp": zeros.tobytes()}, "w:gz")
    with h5py.File("set.h5", "w") as file:
        file.create_dataset("images", zeros.shape, np.uint8)
    write_parquet("set.parquet", {"image": [bytes(1000)] * 5000})
    tifffile.imwrite("set.tif", zeros, compression="zstd", photometric="minisblack")
    with pytest.raises(DataError, match="200 times"):
        load(name)


def create_valid_files():
    np.savez_compressed(npz := io.BytesIO(), images=IMAGES[:1])
    write_tar("valid.tgz", {"0.png": IMAGES[0]}, "w:gz")
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as writer:
        writer.writestr("0.png", encode_image(IMAGES[0]))
    return {"npz": npz.getvalue(), "tgz": Path("valid.tgz").read_bytes(), "zip": archive.getvalue()}


@pytest.mark.parametrize("suffix", ["npz", "tgz", "zip"])
@given(position=st.integers(0, 1200), mask=st.integers(1, 255))
def test_corrupt_file_is_read_correctly_or_rejected(suffix, position, mask):
    content = bytearray(create_valid_files()[suffix])
    content[position % len(content)] ^= mask
    Path(f"corrupt.{suffix}").write_bytes(content)
    try:
        np.testing.assert_array_equal(load(f"corrupt.{suffix}")[:], IMAGES[:1])
    except DataError as error:
        assert f"corrupt.{suffix}" in str(error)


@pytest.mark.parametrize("name", ["x.tar", "x.tgz", "data.h5", "x.parquet", "x.npy", "data.npz"])
def test_truncated_file_is_rejected(name):
    files = {f"{index}.png": image for index, image in enumerate(IMAGES)}
    write_tar("x.tar", files)
    write_tar("x.tgz", files, "w:gz")
    write_hdf5({"images": IMAGES})
    write_npz({"images": IMAGES})
    write_parquet("x.parquet", {"image": encode_column(IMAGES)})
    np.save("x.npy", IMAGES)
    Path(name).write_bytes(Path(name).read_bytes()[:3072])  # in the tar, between two members
    with pytest.raises(DataError, match=name):
        load(name)


def test_registered_reader_gets_detection_and_preprocessing(request):
    IMAGES.transpose(0, 3, 1, 2).tofile("pets.RAW8")
    with pytest.raises(DataError, match="add --plugin"):
        load("pets.RAW8")

    def read_raw(path, config):
        return np.fromfile(path, np.uint8).reshape(-1, 3, 16, 16), CLASSES

    ksd_tf.register_reader("raw", read_raw, ".raw8")
    request.addfinalizer(lambda: READERS.pop("raw"))
    np.testing.assert_array_equal(load("pets.RAW8")[:], IMAGES)
    result = ksd_tf.inspect_data("pets.RAW8", resolution="32x16")
    assert (result["resolution"], result["classes"]) == ("32x16", {"cat": 3, "dog": 3})
    with pytest.raises(SettingsError, match="already reads"):
        ksd_tf.register_reader("other", read_raw, ["npz"])
