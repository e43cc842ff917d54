"""The reconstruction warm start, and the feature heads whose features it compares."""

import numpy as np
import pytest
import tensorflow as tf

import ksd_tf
from ksd_tf import networks
from ksd_tf.callbacks import augmentation
from ksd_tf.networks.feature_heads import Backbone, adapt_feature_scalers, expose_features
from ksd_tf.runs.run import Run
from ksd_tf.training.overfitting_probe import OverfittingProbe
from ksd_tf.training.reconstruction import Reconstruction
from tests.helpers import make_smooth_images

IMAGES = make_smooth_images(600, 32).astype(np.float32) / 127.5 - 1
SETTINGS = {"preset": "cpu_patch", "architecture": "patch", "width": 4, "latent_size": 8}


def create_reconstruction(images, labels=None):
    blueprint = networks.Blueprint(latent_size=16, classes=0 if labels is None else 2)
    reconstruction = Reconstruction(blueprint, weight=2.0, horizon=1000)
    reconstruction.adapt(reconstruction.create_descriptors(images).numpy(), labels, None)
    return reconstruction


def encode(reconstruction, images, labels=None, images_seen=0.0):
    noise = np.random.default_rng(0).normal(size=(len(images), 16)).astype(np.float32)
    codes, strength = (
        reconstruction.encode(images, (), labels),
        reconstruction.get_strength(images_seen),
    )
    latents, _ = reconstruction.generate(lambda x, training: x, codes, noise, None, None, strength)
    return latents.numpy(), noise


@pytest.mark.parametrize("image_count", [20, 600])
@pytest.mark.parametrize("images_seen", [0.0, 500.0])
def test_latents_keep_the_moments_of_the_prior(image_count, images_seen):
    images = IMAGES[:image_count]
    reconstruction = create_reconstruction(images)
    latents, _ = encode(reconstruction, np.resize(images, IMAGES.shape), None, images_seen)
    np.testing.assert_allclose(latents.mean(0), 0, atol=0.15)
    np.testing.assert_allclose(np.cov(latents.T), np.eye(16), atol=0.25)


def test_latents_do_not_reveal_the_class():
    labels = np.arange(600, dtype=np.int32) % 2
    images = IMAGES + labels[:, None, None, None].astype(np.float32)
    latents, _ = encode(create_reconstruction(images, labels), images, labels)
    np.testing.assert_allclose(latents[::2].mean(0), latents[1::2].mean(0), atol=0.15)


def test_codes_separate_images_that_differ_only_in_their_features():
    images = np.zeros((100, 32, 32, 3), np.float32)
    features = [np.random.default_rng(0).normal(size=(100, 1, 1, 1)).astype(np.float32)]
    reconstruction = Reconstruction(networks.Blueprint(latent_size=2), 1.0, 1, feature_size=1)
    reconstruction.adapt(reconstruction.create_descriptors(images, features).numpy(), None, None)
    codes = reconstruction.encode(images, features, None).numpy()
    signs = np.sign(features[0].ravel() - features[0].mean())
    assert abs(codes[:, 1] @ signs) == pytest.approx(100, abs=0.1)


def test_codes_and_loss_vanish_at_the_horizon():
    reconstruction = create_reconstruction(IMAGES)
    np.testing.assert_allclose(*encode(reconstruction, IMAGES, None, 1000.0), atol=1e-3)
    features = np.float32([[[[3, 0]]], [[[0, 5]]]])  # orthogonal, so their squared distance is 2
    pair = [IMAGES[:1], features[:1]], [IMAGES[:1] + 0.5, features[1:]]
    strengths = map(reconstruction.get_strength, (0.0, 500.0, 2000.0))
    actual = [reconstruction.compute_loss(*pair, 1.0, strength) for strength in strengths]
    np.testing.assert_allclose(actual, 2 * (3 * 0.5 + 2 * 2) * np.array([1, 0.5, 0]), atol=1e-4)


def test_warm_start_teaches_the_colors_and_resumes_exactly():
    colors = np.random.default_rng(0).integers(0, 256, (64, 1, 1, 3), np.uint8)
    images = np.broadcast_to(colors, (64, 16, 16, 3))
    options = SETTINGS | {"dataset": images, "augment": False, "generator_rate": 0.01}
    options["precision"] = "float32"
    for out, steps in (("uninterrupted", 300), ("resumed", 150), ("resumed", 300)):
        ksd_tf.train(**options, out=out, steps=steps, score_every=1000)
    uninterrupted, resumed = (
        Run.open(name).load_checkpoint().arrays for name in ("uninterrupted", "resumed")
    )
    np.testing.assert_equal(uninterrupted["generator"], resumed["generator"])

    means, projection = (
        uninterrupted["reconstruction"][f"reconstruction/{k}"] for k in ("means", "projection")
    )
    real = images.astype(np.float32) / 127.5 - 1
    fake = ksd_tf.load_run("uninterrupted").generator((real.reshape(64, -1) - means) @ projection)
    assert np.corrcoef(np.mean(fake, (1, 2)).ravel(), colors.ravel())[0, 1] > 0.8


def test_backbone_composites_alpha_over_white(real_data):
    rgba = np.concat([IMAGES[:2], np.zeros((2, 32, 32, 1), np.float32)], axis=-1)
    for actual, expected in zip(Backbone()(rgba), Backbone()((IMAGES[:2] + 1) / 2), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("resolution", "channels", "dtype", "patch_count"),
    [(16, 1, "float32", 16), ("80x48", 4, "mixed_bfloat16", 15)],
)
def test_feature_heads_add_one_head_for_each_patch_and_stage(
    real_data, resolution, channels, dtype, patch_count
):
    blueprint = networks.Blueprint(
        resolution=resolution, channels=channels, dtype=dtype, classes=2, width=2, outputs=5,
        feature_discriminator="resnet18",
    )  # fmt: skip
    discriminator = networks.discriminator(blueprint)
    images = np.random.default_rng(0).uniform(-1, 1, (2, *blueprint.image_shape)).astype("f4")
    adapt_feature_scalers(discriminator, images)
    outputs, *features = expose_features(discriminator)([tf.constant(images), tf.constant([0, 1])])
    assert outputs.shape == (2, 4 * patch_count * 5)
    scaled = discriminator.get_layer("feature_head_0_scaler")(features[0]).numpy().astype("f4")
    np.testing.assert_allclose(scaled.mean((0, 1, 2)), 0, atol=0.02)
    assert 0.1 < scaled.std() <= 0.25
    assert discriminator.count_params() < 500_000  # the backbone's 2.8 million are not variables


def test_run_with_feature_discriminator_exports_and_names_its_backbone(real_data, tmp_path):
    dataset = (make_smooth_images(24, 48), np.arange(24) % 2)
    options = {
        "width": 2,
        "batch_size": 4,
        "conditional": True,
        "r1": 1.0,
        "augment_policy": "full",
    }
    result = ksd_tf.train(dataset=dataset, steps=2, out="run", **options)
    assert Run.open("run").settings.feature_discriminator == "resnet18"
    model_card = (tmp_path / result["export"] / "assets.extra/model_card.md").read_text()
    assert "timm/resnet18" in model_card


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_lossless_augmentation_keeps_its_probability_during_a_warm_start(precision, monkeypatch):
    monkeypatch.setattr(augmentation, "IMAGES_PER_UPDATE", 8)
    monkeypatch.setattr(OverfittingProbe, "measure_overfitting", lambda *_: 0.0)
    colors = make_smooth_images(60, 32)[:, :16]
    options = {"preset": "cpu_patch", "width": 2, "augment_policy": "lossless", "steps": 2}
    images = np.concat([colors, colors[..., :1]], axis=-1)
    ksd_tf.train(dataset=images, precision=precision, out="run", **options)
    run = Run.open("run")
    assert run.data.held_out and run.data.channels == 4
    assert run.load_checkpoint().progress.curve()[-1]["augmentation"] == pytest.approx(0.8)
