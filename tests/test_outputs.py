"""No output replaces an input, becomes training data, or overwrites another tool's files."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ksd_tf
from ksd_tf import files, outputs
from ksd_tf.errors import OutputError
from tests.helpers import TINY, make_smooth_images


@pytest.fixture
def inputs():
    """A file, and a dataset directory with links to a directory and a file outside it."""
    for name in ("photos/cats/1.png", "linked/2.png", "other/3.png", "other/4.png", "set.npz"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)
    Path("photos/dogs").symlink_to("../linked")
    Path("photos/3.png").symlink_to("../other/3.png")
    Path("photos/loop").symlink_to("..")
    Path("alias").symlink_to("photos")
    Path("symlink.npz").symlink_to("set.npz")
    Path("hardlink.npz").hardlink_to("set.npz")
    Path("hardlink.png").hardlink_to("photos/cats/1.png")
    outputs.create_output_directory(Path("photos/samples"))
    return ["photos", Path("set.npz"), None, "cifar10"]


def read_tree(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "path",
    [
        "set.npz",
        "photos/../set.npz",
        "symlink.npz",
        "hardlink.npz",
        "hardlink.png",
        "photos/cats/1.png",
        "photos/new.png",
        "photos/new/new.png",
        "alias/new.png",
        "photos/dogs/new.png",
        "linked/new.png",
        "other/3.png",
        "photos/3.png",
        "other",
    ],
)
def test_file_that_would_change_an_input_is_rejected(path, inputs):
    with pytest.raises(OutputError):
        outputs.require_output_file(path, inputs)


@pytest.mark.parametrize(
    "path", ["new.png", "other/4.png", "photos/samples/new.png", "photos/export.npz", "a/b.png"]
)
def test_unrelated_file_is_accepted(path, inputs):
    assert outputs.require_output_file(path, inputs) == Path(path)


@pytest.mark.parametrize("path", ["photos", "alias", "photos/cats", "linked", "set.npz/new"])
def test_directory_that_holds_inputs_is_rejected(path, inputs):
    with pytest.raises(OutputError):
        outputs.require_output_directory(path, inputs)


@pytest.mark.parametrize(
    ("path", "is_marked"),
    [("photos/new", True), ("linked/new", True), ("new", False), ("other", False)],
)
def test_directory_is_marked_only_inside_a_dataset(path, is_marked, inputs):
    outputs.create_output_directory(outputs.require_output_directory(path, inputs), inputs)
    assert outputs.is_output_directory(path) == is_marked


def test_directory_with_the_users_files_is_never_marked(inputs):
    outputs.create_output_directory(Path("other"))
    assert sorted(os.listdir("other")) == ["3.png", "4.png"]


@pytest.mark.parametrize("command", ["train", "tune", "compare"])
@pytest.mark.parametrize(
    "name", ["run.json", "study.json", "table.tex", "previews/mine.png", "photo.png"]
)
def test_directory_with_other_work_is_left_unchanged(command, name, cli):
    (path := Path("project", name)).parent.mkdir(parents=True)
    path.write_text(json.dumps({"format_version": 1, "tool": "another"}))
    before = read_tree("project")
    exit_status, _, stderr = cli(command, "--out=project", "--steps=1", "--loss=mmd")
    assert exit_status and "new or empty directory" in stderr
    assert read_tree("project") == before


@pytest.mark.parametrize(
    "arguments",
    [
        "sample run --out link.npz",
        "sample run --out run/checkpoints/step-0000000030.npz",
        "sample run --out run/previews",
        "data link.npz --out link.npz",
        "audit run --out link.png",
        "data link.npz --preview link.png",
    ],
)
def test_commands_do_not_overwrite_the_inputs_of_their_run(arguments, trained, source, cli):
    shutil.copytree(trained["run"], "run")
    Path("link.npz").symlink_to(source)
    Path("link.png").hardlink_to(source)
    before = source.read_bytes(), read_tree("run")
    exit_status, _, stderr = cli(*arguments.split())
    assert exit_status and "input" in stderr
    assert (source.read_bytes(), read_tree("run")) == before


def test_default_outputs_inside_the_dataset_never_become_training_data(train_eagerly):
    for index, image in enumerate(make_smooth_images(20)):
        Image.fromarray(image).save(f"{index}.png")
    run = ksd_tf.train(**TINY, dataset=".", steps=1)["run"]
    assert ksd_tf.train(out=run, steps=2)["export"].endswith("2")
    ksd_tf.sample(run, count=3)
    ksd_tf.sample(run, count=3, out="fakes/today")
    with pytest.raises(OutputError):
        ksd_tf.sample(run, out="grid.png")
    assert len(list(Path().glob("*/*/seed-*.png"))) == 6
    result = ksd_tf.inspect_data(".", out="all.npz")
    assert (result["count"], result["skipped"]) == (20, [])
    assert len(np.load("all.npz")["images"]) == 20


def test_atomic_write_retries_while_windows_denies_the_rename(monkeypatch):
    replace, errors = Path.replace, [PermissionError(13, "in use")] * 2

    def replace_after_errors(source, destination):
        if errors:
            raise errors.pop()
        return replace(source, destination)

    monkeypatch.setattr(Path, "replace", replace_after_errors)
    files.write_json(Path("record.json"), 1)
    assert read_tree(".") == {Path("record.json"): b"1\n"}
