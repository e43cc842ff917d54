import logging

import numpy as np
import pytest

import ksd_tf
from ksd_tf.commands.planning import plan_run
from ksd_tf.config import resolve
from ksd_tf.config.automatic import RunContext, has_small_parallel_operations
from ksd_tf.config.image_spec import ImageSpec
from ksd_tf.pretrained import weights
from tests.helpers import TINY, make_smooth_images


def resolve_settings(size, image_count=1000, gpu_count=0, **overrides):
    spec = ImageSpec(size, size, 3)
    context = RunContext(spec, image_count, False, gpu_count, lambda: True)
    return resolve.validate_settings(resolve.merge_defaults(overrides, context))


@pytest.mark.parametrize(
    ("size", "arguments", "expected"),
    [
        (32, {"max_minutes": 60}, "cpu_long"),
        (32, {"max_minutes": 59}, "cpu"),
        (32, {"max_minutes": 60, "steps": 10**6}, "cpu"),
        (32, {"max_minutes": 60, "preset": "cpu"}, "cpu"),
        (32, {"max_minutes": 60, "architecture": "resnet"}, "cpu"),
        (32, {"max_minutes": 60, "image_count": 100}, "cpu"),
        (16, {"max_minutes": 60}, "tiny"),
        (48, {"max_minutes": 60}, "cpu_patch"),
        (32, {"gpu_count": 3}, "gpu"),
    ],
)
def test_preset_follows_data_device_and_time_budget(size, arguments, expected):
    assert resolve_settings(size, **{"image_count": 10_000} | arguments).preset == expected


@pytest.mark.parametrize("gpu_count", [0, 1])
def test_steps_change_no_other_setting(gpu_count):
    short, long = (resolve_settings(64, gpu_count=gpu_count, steps=n) for n in (10, 10**8))
    assert short.model_dump(exclude={"steps"}) == long.model_dump(exclude={"steps"})


def test_paper_preset_keeps_the_literal_loss():
    settings = resolve_settings(64, preset="paper")
    assert not any([settings.barrier, settings.logit, settings.reconstruction, settings.r1])
    assert (settings.feature_discriminator, settings.width) == ("none", 64)


def test_mixture_has_a_shorter_latent_for_fewer_images():
    sizes = [resolve_settings(64, count).latent_size for count in (10, 100, 10_000)]
    assert sizes == [8, 12, 24]
    assert resolve_settings(64, architecture="patch").latent_size == 64


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, True),
        ({"augment": False}, False),
        ({"augment_policy": "lossless"}, False),
        ({"augment_policy": "lossless", "reconstruction": 0.0}, True),
    ],
    ids=str,
)
def test_only_lossless_augmentation_is_constant_in_a_warm_start(overrides, expected):
    assert resolve_settings(64, **overrides).has_adaptive_augmentation == expected


@pytest.mark.parametrize("size", [64, 256])
def test_graphics_get_a_palette_and_gradients_do_not_even_on_a_plain_background(size):
    rng = np.random.default_rng(0)
    blocks = rng.integers(0, 256, (16, 8, 8, 3), np.uint8).repeat(size // 8, 1).repeat(size // 8, 2)
    # At 256 px, three in four adjacent pixels of this gradient are equal.
    gradients = blocks // 2 + (np.arange(size) * 64 // size).astype(np.uint8)[:, None]
    cutouts = gradients.copy()
    cutouts[:, : size // 2] = 255
    for images, expected in ((blocks, "palette"), (gradients, "mixture"), (cutouts, "mixture")):
        np.savez("images.npz", images=images)
        overrides = {"dataset": "images.npz", "resolution": size, "feature_discriminator": "none"}
        settings = plan_run(overrides).run.settings
        assert (settings.architecture, settings.latent_size) == (expected, 8)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"resolution": 32}, True),
        ({"resolution": 32, "preset": "paper"}, False),
        ({"resolution": 64}, False),
        ({"resolution": 64, "deterministic": True}, True),
        ({"resolution": 128, "feature_discriminator": "none"}, False),
    ],
    ids=str,
)
def test_thread_choice_is_the_same_before_and_after_the_data_is_read(overrides, expected):
    before = resolve.resolve_static_settings(overrides)
    after = resolve_settings(overrides["resolution"], **overrides)
    assert [has_small_parallel_operations(x) for x in (before, after)] == [expected] * 2


def test_style_penalty_scales_with_the_pixel_count():
    assert [resolve_settings(size, gpu_count=1).r1 for size in (32, 128)] == [0.25, 4]
    assert resolve_settings(32, gpu_count=1, r1=0.0).r1 == 0


def test_automatic_feature_discriminator_needs_large_images_and_never_runs_on_digits():
    selected = [resolve_settings(size, feature_discriminator="auto") for size in (32, 64)]
    assert [settings.feature_discriminator for settings in selected] == ["none", "resnet18"]
    settings = plan_run({"dataset": "digits", "resolution": 64}).run.settings
    assert (settings.preset, settings.feature_discriminator) == ("cpu_patch", "none")


def test_offline_run_trains_without_the_backbone_unless_it_is_requested(monkeypatch, caplog):
    def fail_download(self):
        raise weights.DownloadError("Could not download")

    monkeypatch.setattr(weights.PretrainedWeights, "download", fail_download)
    monkeypatch.setattr(logging.getLogger("ksd_tf"), "propagate", True)
    np.savez("data", images=make_smooth_images(20, 48))
    assert plan_run({"dataset": "data.npz"}).run.settings.feature_discriminator == "none"
    assert "without the feature discriminator" in caplog.text
    with pytest.raises(weights.DownloadError):
        ksd_tf.train(**TINY | {"feature_discriminator": "resnet18"}, dataset="data.npz", out="run")
