import dataclasses
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import ksd_tf
from ksd_tf import networks
from ksd_tf.errors import RunError, SettingsError
from ksd_tf.inference.networks import get_network_config
from ksd_tf.inference.variables import assign_variables, get_named_variables, read_variables
from ksd_tf.runs.run import Run, lock_directory

FORMAT_1 = Path(__file__).parent / "fixtures/format-1"


@pytest.fixture(scope="module")
def model(trained):
    return ksd_tf.load_run(trained["run"])


def test_load_run_generates_images_without_importing_training():
    code = (
        "import sys, numpy, ksd_tf\n"
        "model = ksd_tf.load_run(sys.argv[1])\n"
        "numpy.save('images', model.generate_images(numpy.load(sys.argv[2])['seeds']))\n"
        "model.discriminator\n"
        "assert not {'ksd_tf.training', 'ksd_tf.callbacks'} & set(sys.modules)"
    )
    subprocess.run(
        [sys.executable, "-c", code, FORMAT_1 / "run", FORMAT_1 / "samples.npz"], check=True
    )
    expected = np.load(FORMAT_1 / "samples.npz")["images"].astype(int)
    np.testing.assert_allclose(np.load("images.npy"), expected, atol=1)


def test_generate_images_equals_sample(model):
    ksd_tf.sample(model.run.directory, seed=3, count=4, truncation=0.5, out="samples.npz")
    actual = model.generate_images([3, 4, 5, 6], truncation=0.5)
    np.testing.assert_array_equal(actual, np.load("samples.npz")["images"], strict=True)
    assert model.generate_images([]).shape == (0, 16, 16, 3)


def test_labels_are_indices_or_names(model):
    names = model.run.data.class_names
    expected = model.generate_images([1, 2], labels=[2, 2])
    for labels in (2, names[2], [names[2]] * 2):
        np.testing.assert_array_equal(model.generate_images([1, 2], labels), expected)
    assert (model.generate_images([1, 2], labels=0) != expected).any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seeds": [0.5]}, "seeds must be"),
        ({"seeds": [2**63]}, "seeds must be"),
        ({"seeds": [[1]]}, "seeds must be"),
        ({"labels": [3]}, "from 0 to 2"),
        ({"labels": [-1]}, "from 0 to 2"),
        ({"labels": [0, 1]}, r"shape \(2,\)"),
        ({"labels": "cat"}, "Unknown class 'cat'"),
        ({"truncation": np.nan}, "truncation must be"),
    ],
)
def test_invalid_arguments_are_named(model, arguments, message):
    with pytest.raises(SettingsError, match=message):
        model.generate_images(**{"seeds": [1]} | arguments)


def test_sampling_a_locked_run_writes_nothing_and_builds_no_discriminator(monkeypatch):
    shutil.copytree(FORMAT_1 / "run", "run")
    monkeypatch.delattr(networks, "discriminator")
    with lock_directory(Path("run")):
        before = {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")}
        assert ksd_tf.load_run("run").generate_images([0]).shape == (1, 16, 16, 1)
        assert {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")} == before


def test_blueprint_field_without_a_setting_raises(monkeypatch):
    fields = [("depth", int, dataclasses.field(default=3))]
    extended = dataclasses.make_dataclass("B", fields, bases=(networks.Blueprint,), frozen=True)
    monkeypatch.setattr(networks, "Blueprint", extended)
    with pytest.raises(AttributeError, match="depth"):
        get_network_config(Run.open(FORMAT_1 / "run"))


class ScaledBlock(keras.layers.Layer):
    def build(self, input_shape):
        self.dense = keras.layers.Dense(2)
        self.dense.build(input_shape)
        self.scale = self.add_weight((), "ones")

    def call(self, x):
        return self.scale * self.dense(x)


def build_unnamed_network():
    x = inputs = keras.Input((2,))
    for _ in range(2):
        nested = keras.Input((2,))
        x = keras.Model(nested, keras.layers.Dense(2, name="shared_name")(nested))(x)
        x = ScaledBlock()(keras.layers.Dense(2, use_bias=False)(x))
    return keras.Model(inputs, x)


def test_automatic_layer_names_give_the_same_keys_in_every_build():
    first, second = build_unnamed_network(), build_unnamed_network()
    assert [v.path for v in first.variables] != [v.path for v in second.variables]
    arrays = read_variables(get_named_variables(first))
    assert len(arrays) == len(first.variables)
    assert {"dense_1/kernel", "scaled_block_1/dense/bias", "scaled_block/variable"} < set(arrays)
    assign_variables(get_named_variables(second), dict(reversed(arrays.items())), "generator")
    np.testing.assert_array_equal(first(np.ones((1, 2))), second(np.ones((1, 2))))


def test_reordered_layers_of_one_shape_load_by_name():
    def build(*names):
        layers = [keras.layers.Dense(2, name=name) for name in names]
        inputs = keras.Input((2,))
        return keras.Model(inputs, layers[1](layers[0](inputs)))

    saved, reordered = build("a", "b"), build("b", "a")
    arrays = read_variables(get_named_variables(saved))
    assign_variables(get_named_variables(reordered), arrays, "generator")
    np.testing.assert_array_equal(reordered.get_layer("a").kernel, saved.get_layer("a").kernel)
    with pytest.raises(RunError, match="'generator/b/bias' is not in the network"):
        assign_variables(get_named_variables(build("a", "c")), arrays, "generator")
    with pytest.raises(RunError, match=r"'g/a/bias' has shape \(3,\); expected \(2,\)"):
        assign_variables(get_named_variables(saved), arrays | {"a/bias": np.ones(3)}, "g")
