"""`evaluate`, and the feature extractors' interface."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import ksd_tf
from ksd_tf.config.features import FEATURE_EXTRACTORS
from ksd_tf.config.options.evaluate import EvaluateOptions
from ksd_tf.config.options.studies import TuneOptions
from ksd_tf.data.image_dataset import ImageDataset
from ksd_tf.errors import DataError, SettingsError
from ksd_tf.metrics.features.extractor import Extractor, get_builtin_extractor
from ksd_tf.runs.run import Run
from tests.helpers import make_smooth_images


def evaluate_arrays(real, fake, **options):
    return ksd_tf.evaluate(real=real, fake=fake, **{"features": "builtin"} | options)


@pytest.fixture
def register_features():
    """A function that registers a network as the features `custom`, until the test ends."""
    yield lambda network, **options: ksd_tf.register_features("custom", network, **options)
    FEATURE_EXTRACTORS.pop("custom", None)


def compute_mean_color(images, weights):
    return tf.reduce_mean(images, axis=(1, 2))


@pytest.mark.parametrize(
    ("options", "dataset_name", "feature_discriminator", "expected"),
    [
        (EvaluateOptions(), "mnist", "none", ("resnet18", 10_000, 10_000)),
        (EvaluateOptions(), "digits", "none", ("builtin", 10_000, 10_000)),
        (EvaluateOptions(), "/photos", "resnet18", ("dinov2", 1000, 1000)),
        (EvaluateOptions(features="dinov2"), "mnist", "none", ("dinov2", 10_000, 10_000)),
        (EvaluateOptions(features="inception"), "mnist", "resnet18", ("inception", 50_000, 50_000)),
        (TuneOptions(), "mnist", "none", ("resnet18", 2000, 10_000)),
        (TuneOptions(), "/photos", "resnet18", ("dinov2", 500, 1000)),
        (
            TuneOptions(features="inception", count=50_000),
            "a",
            "none",
            ("inception", 50_000, 50_000),
        ),
    ],
)
def test_default_features_and_counts(options, dataset_name, feature_discriminator, expected):
    resolved = options.resolve_scoring(dataset_name, feature_discriminator)
    assert (resolved.features, resolved.count, resolved.real_count) == expected


def test_metrics_ignore_order_and_follow_a_file_changed_in_place():
    real, fake = make_smooth_images(300), make_smooth_images(120, seed=1)

    def evaluate_files(real, fake):
        np.savez("real", images=real)
        np.savez("fake", images=fake)
        return evaluate_arrays("real.npz", "fake.npz", count=100)

    result = evaluate_files(real, fake)
    assert evaluate_files(real[::-1], fake[::-1]) == result
    worse = evaluate_files(real, fake // 2)
    assert worse["frechet"] > 3 * result["frechet"] and worse["precision"] < result["precision"]
    assert "fid" not in result
    assert result["available"] == {"real": 300, "fake": 120}
    # Stored results are matched by protocol, so RGB square images must gain no key.
    assert result["protocol"] | {"real_fingerprint": None} == {
        "features": "builtin",
        "weights": "d03ce5ef91cd7be23f89fec5e292f79f47e753571e6b7832b17baeedd7c9418b",
        "resizing": "bilinear to 32 px",
        "real": "real.npz",
        "split": "all",
        "crop": 1.0,
        "resolution": 16,
        "real_fingerprint": None,
        "real_count": 300,
        "fake_count": 100,
    }


def test_builtin_features_match_the_released_values():
    image = (np.indices((40, 40, 3)) ** 2).sum(axis=0)[None].astype(np.uint8)
    expected = json.loads((Path(__file__).parent / "fixtures/features.json").read_text())["builtin"]
    actual = get_builtin_extractor()(image)["features"][0]
    np.testing.assert_allclose([*actual[:6], *actual[6::16]], expected, atol=1e-4)


def test_the_baseline_compares_disjoint_real_images_at_the_same_counts():
    real, fake = make_smooth_images(100), make_smooth_images(10, seed=1)
    result = evaluate_arrays(real, fake, real_count=50)
    assert (result["floor"]["real_count"], result["floor"]["fake_count"]) == (50, 10)
    assert "matched" not in result["floor"]
    shuffled = ImageDataset.from_array(real).sample()
    expected = evaluate_arrays(shuffled[:50], shuffled[50:60])["frechet"]
    assert result["floor"]["frechet"] == pytest.approx(expected, rel=1e-4)

    baseline = evaluate_arrays(real, fake)["floor"]
    assert (baseline["real_count"], baseline["fake_count"]) == (90, 10)
    for actual, other in ((baseline, shuffled[90:]), (baseline["matched"], fake)):
        expected = evaluate_arrays(shuffled[:90], other)["frechet"]
        assert actual["frechet"] == pytest.approx(expected, rel=1e-4)
    with pytest.raises(DataError, match="at least 6"):
        evaluate_arrays(real, fake[:3])


def test_fakes_without_labels_take_the_class_of_their_neighbors():
    real, fake = make_smooth_images(40), make_smooth_images(13, seed=1)
    real[:20] //= 8
    fake[:3] //= 8
    result = evaluate_arrays((real, np.array(["dark", "light"]).repeat(20)), fake)
    dark, light = result["by_class"]
    assert dark == {"class": "dark", "real_count": 20, "fake_count": 3}
    expected = evaluate_arrays(real[20:], fake[3:])["frechet"]
    assert light["frechet"] == pytest.approx(expected, rel=1e-4)


def test_grayscale_is_repeated_and_fakes_are_resized_to_the_real_size():
    gray = make_smooth_images(50, 32)[..., :1]
    assert evaluate_arrays(gray, gray.repeat(3, axis=-1))["frechet"] < 1e-4
    assert evaluate_arrays(gray, make_smooth_images(50, 64))["protocol"]["resolution"] == 32


def test_rgba_is_composited_over_white_at_any_aspect_ratio():
    rgb, alpha = make_smooth_images(20, 48)[:, :32], np.zeros((20, 32, 48, 1), np.uint8)
    alpha[:, 4:28, 10:44] = 255
    over_white = np.where(alpha, rgb, 255).astype(np.uint8)
    result = evaluate_arrays(np.concat([rgb, alpha], axis=-1), over_white, resolution="48x32")
    assert result["frechet"] < 1e-4
    assert (result["protocol"]["background"], result["protocol"]["resolution"]) == (
        "white",
        "48x32",
    )


def test_a_corrupt_feature_cache_is_recomputed():
    real, fake = make_smooth_images(40), make_smooth_images(40, seed=1)
    result = evaluate_arrays(real, fake)
    paths = list(Path(os.environ["KSD_TF_CACHE"], "features").glob("*.npz"))
    for path in paths:
        path.write_bytes(path.read_bytes()[:500])
    assert paths and evaluate_arrays(real, fake) == result


def test_registered_features_are_used_and_never_cached_by_default(register_features):
    real = make_smooth_images(20) // 2
    register_features(compute_mean_color)
    assert evaluate_arrays(real, real + 10, features="custom")["frechet"] == pytest.approx(
        300, 1e-3
    )
    register_features(lambda images, weights: 2 * compute_mean_color(images, weights))
    assert evaluate_arrays(real, real + 10, features="custom")["frechet"] == pytest.approx(
        1200, 1e-3
    )
    register_features(lambda images, weights: images)
    with pytest.raises(DataError, match=r"shape \(B, d\)"):
        evaluate_arrays(real, real, features="custom")
    with pytest.raises(SettingsError, match="Did you mean 'dinov2'"):
        evaluate_arrays(real, real, features="dino2")


@pytest.mark.parametrize("is_enabled", [False, True])
def test_tf32_is_off_during_extraction_and_restored(register_features, is_enabled):
    is_tf32_enabled = tf.config.experimental.tensor_float_32_execution_enabled

    def extract_tf32_state(images, weights):
        state = tf.numpy_function(lambda: np.float32(is_tf32_enabled()), [], "float32")
        return state * tf.ones_like(images[:, 0, 0])

    register_features(extract_tf32_state)
    tf.config.experimental.enable_tensor_float_32_execution(is_enabled)
    assert not Extractor("custom")(make_smooth_images(2))["features"].any()
    assert is_tf32_enabled() == is_enabled


def test_large_images_are_extracted_in_small_batches(register_features):
    def extract_batch_size(images, weights):
        return tf.cast(tf.shape(images)[0], "float32") * tf.ones_like(images[:, 0, 0])

    register_features(extract_batch_size)
    images = np.broadcast_to(np.uint8(0), (6, 1024, 1024, 3))
    assert Extractor("custom")(images)["features"].max() == 2


def test_a_run_reports_how_many_real_images_it_trained_on(trained, source, cli):
    run, images = Run.open(trained["run"]), np.load(source)["images"]
    np.savez("mixed", images=np.concat([make_smooth_images(30, seed=1), images]))
    status, out, _ = cli(
        "evaluate", run.directory, "--real=mixed.npz", "--features=builtin", "--count=20"
    )
    assert status == 0 and "trained on 190 of these 230 real images" in out  # 5% are held out
    options = {"features": "builtin", "count": 20}
    result = ksd_tf.evaluate(run.directory, real=make_smooth_images(30, seed=1), **options)
    assert result["trained_on"] == 0

    model = ksd_tf.load_run(run.directory)
    stored = run.get_results("evaluation", model.weights_hash, model.step)
    assert result["protocol"] in [other["protocol"] for other in stored]
    assert run.get_results("evaluation", "0" * 64, model.step) == []
    with pytest.raises(SettingsError, match="remove resolution"):
        ksd_tf.evaluate(run.directory, resolution=32, **options)
