import shutil

import keras
import numpy as np
import pytest

from ksd_tf import networks
from ksd_tf.errors import SettingsError
from ksd_tf.inference.variables import get_named_variables
from ksd_tf.runs.run import Run
from ksd_tf.training.transfer import WeightAdapter
from tests.helpers import make_smooth_images
from tests.training_helpers import train_without_export

LATENTS = np.random.default_rng(0).normal(size=(2, 4)).astype(np.float32)


def build_pair(build, source, target, source_classes="", target_classes=""):
    """Return a network with random weights, and another that received them."""
    keras.utils.set_random_seed(0)
    common = {"width": 2, "latent_size": 4, "outputs": 2, "resolution": 16, "gain": 1.0}
    blueprints = [
        networks.Blueprint(**common | values, spectral_norm="none", classes=len(classes))
        for values, classes in ((source, source_classes), (source | target, target_classes))
    ]
    parent, child = map(build, blueprints)
    for weight in parent.trainable_weights:  # biases and class tables start at 0
        weight.assign_add(keras.random.normal(weight.shape, stddev=0.1))
    adapter = WeightAdapter(*blueprints, list(source_classes), list(target_classes))
    weights = get_named_variables(parent)
    for name, variable in get_named_variables(child).items():
        if name in weights:
            variable.assign(adapter.adapt_weight(name, weights[name].numpy(), variable.numpy()))
    return parent, child


@pytest.mark.parametrize("architecture", ["compact", "style"])
def test_generator_converts_to_grayscale_and_rgba(architecture):
    source = {"architecture": architecture}
    parent, child = build_pair(networks.generator, source, {"channels": 1})
    luma = np.arctanh(parent(LATENTS)) @ [[0.299], [0.587], [0.114]]
    np.testing.assert_allclose(child(LATENTS), np.tanh(luma), atol=1e-4)

    parent, child = build_pair(networks.generator, source, {"channels": 4})
    np.testing.assert_allclose(child(LATENTS)[..., :3], parent(LATENTS), atol=1e-5)
    assert 0.9 < np.median(child(LATENTS)[..., 3]) < 0.99


@pytest.mark.parametrize("architecture", ["compact", "style"])
def test_discriminator_reads_grayscale_and_rgba_as_color(architecture):
    source = {"architecture": architecture}
    rgba = np.random.default_rng(0).uniform(-1, 1, (2, 16, 16, 4)).astype(np.float32)
    parent, child = build_pair(networks.discriminator, source, {"channels": 1})
    np.testing.assert_allclose(child(rgba[..., :1]), parent(rgba[..., [0, 0, 0]]), atol=1e-5)
    parent, child = build_pair(networks.discriminator, source, {"channels": 4})
    np.testing.assert_allclose(child(rgba), parent(rgba[..., :3]), atol=1e-5)


def test_classes_are_matched_by_name():
    images = np.random.default_rng(0).uniform(-1, 1, (2, 16, 16, 3)).astype(np.float32)
    for build, inputs in ((networks.generator, LATENTS), (networks.discriminator, images)):
        parent, child = build_pair(build, {"architecture": "compact"}, {}, "abc", "caxy")
        expected = parent([inputs, np.array([2, 0])])
        np.testing.assert_allclose(child([inputs, np.array([0, 1])]), expected, atol=1e-5)
    # The discriminator is linear in its class weights, so a new class gets the mean output.
    expected = np.mean([parent([images, np.full(2, label)]) for label in range(3)], axis=0)
    np.testing.assert_allclose(child([images, np.array([2, 3])]), expected, atol=1e-5)


def test_palette_generator_keeps_its_colors_in_rgba():
    parent, child = build_pair(networks.generator, {"architecture": "palette"}, {"channels": 4})
    np.testing.assert_allclose(child(LATENTS)[..., :3], parent(LATENTS), atol=1e-5)
    np.testing.assert_allclose(child(LATENTS)[..., 3], np.tanh(2), atol=1e-5)


@pytest.mark.parametrize("architecture", ["mixture", "palette"])
def test_generator_keeps_the_prior_of_each_class(architecture):
    def build(blueprint):
        generator = networks.generator(blueprint)
        codes = np.random.default_rng(blueprint.classes).normal(size=(90, 4))
        prior = generator.get_layer("mapping").get_layer("prior")
        prior.adapt(codes, codes[:, :3].argmax(axis=1), 0.2)
        return generator

    parent, child = build_pair(build, {"architecture": architecture}, {}, "abc", "caxy")
    expected = parent([LATENTS, np.array([2, 0])])
    np.testing.assert_allclose(child([LATENTS, np.array([0, 1])]), expected, atol=1e-5)


def test_style_generator_starts_as_its_upsampled_parent():
    parent, child = build_pair(
        networks.generator, {"architecture": "style", "width": 4}, {"resolution": 32, "width": 2}
    )
    get_named_variables(child)["stage_3_to_image/kernel"].assign(np.zeros((1, 1, 2, 3)))
    expected = keras.ops.image.resize(np.arctanh(parent(LATENTS)), (32, 32), "bilinear")
    interior = np.s_[:, 1:-1, 1:-1]
    np.testing.assert_allclose(child(LATENTS)[interior], np.tanh(expected)[interior], atol=1e-4)


def test_wider_feature_map_keeps_each_position_and_filter():
    source = networks.Blueprint(resolution=16, latent_size=1)
    adapter = WeightAdapter(source, networks.Blueprint(resolution="64x32", latent_size=1), [], [])
    weight = np.arange(4 * 4 * 2.0)
    actual = adapter.adapt_weight("projection/bias", weight, np.full(4 * 8 * 3, -1.0))
    np.testing.assert_array_equal(
        actual.reshape(4, 8, 3)[..., :2], weight.reshape(4, 4, 2).repeat(2, axis=1)
    )
    assert (actual.reshape(4, 8, 3)[..., 2] < 0).all()


def test_fine_tuning_changes_resolution_channels_and_classes_at_once(trained):
    shutil.copytree(trained["run"], "parent")
    np.savez("new.npz", images=make_smooth_images(30, 32)[..., :1], labels=np.arange(30) % 5)
    rates = {"generator_rate": 1e-9, "discriminator_rate": 1e-9}
    history = train_without_export(
        fine_tune="parent", dataset="new.npz", resolution=32, max_minutes=1e-6, out="child", **rates
    )
    parent, child = (
        Run.open(directory).load_checkpoint().arrays for directory in ("parent", "child")
    )
    assert history.step == child["counters"]["step"] == 1
    for group, name in (("generator", "stage_1/kernel"), ("discriminator", "stage_0/kernel")):
        np.testing.assert_allclose(child[group][name], parent[group][name], atol=1e-6)
    assert child["generator"]["to_image/bias"].shape == (1,)
    with pytest.raises(SettingsError, match="width is 4, not 8"):
        train_without_export(fine_tune="parent", width=8)
