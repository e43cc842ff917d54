import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import stats

import ksd_tf
from ksd_tf.data.image_dataset import ImageDataset
from ksd_tf.errors import OutputError
from ksd_tf.image_grid import to_pil_image
from ksd_tf.metrics.memorization import NearDuplicateDetector, compute_rate_upper_bound
from ksd_tf.runs.run import Run
from tests.helpers import make_smooth_images


def recompress_image(image, quality):
    to_pil_image(image).save(file := io.BytesIO(), "JPEG", quality=quality)
    return np.atleast_3d(Image.open(file))


def plant_copies(images):
    """Return five kinds of copy of each image."""
    return np.concat(
        [
            images,
            images[:, :, ::-1],
            np.roll(images, (1, -2), axis=(1, 2)),
            [recompress_image(x, 75) for x in images],
            [recompress_image(x, 50) for x in images],
        ]
    )


@pytest.mark.parametrize("name", ["cifar100", "mnist"])
@pytest.mark.parametrize("held_out", [1000, 0])
def test_planted_copies_are_found_and_unseen_images_pass(real_data, name, held_out):
    images = np.load(real_data / f"data/{name}_train.npz")["images"]
    train, unseen = images[:10_000], images[-3000:]
    np.savez("train", images=train)
    np.savez("validation", images=images[10_000:11_000])
    np.savez("samples", images=np.concat([plant_copies(train[:100]), unseen]))
    validation = {"held_out": "validation.npz"} if held_out else {}
    is_flagged = np.isin(
        np.arange(3500),
        ksd_tf.audit(train="train.npz", samples="samples.npz", **validation)["flagged"],
    )
    assert is_flagged[:500].reshape(5, 100).mean(axis=1).min() >= 0.95
    false_positives = stats.binomtest(int(is_flagged[500:].sum()), 3000, alternative="less")
    assert false_positives.proportion_ci().high <= 0.01


def test_each_copy_is_shown_beside_its_source_despite_duplicates(cli):
    train = make_smooth_images(60, 32)
    np.savez("train", images=np.concat([train, train]))
    np.savez(
        "samples", images=np.concat([make_smooth_images(4, 32, seed=1), plant_copies(train[[7]])])
    )
    status, out, _ = cli(
        "audit", "--train=train.npz", "--samples=samples.npz", "--out=a.png", "--json"
    )
    result = json.loads(out)
    assert (status, result["flagged"], result["sources"]) == (0, [4, 5, 6, 7, 8], [7] * 5)
    np.testing.assert_array_equal(
        np.asarray(Image.open("a.png"))[:32, :64], np.hstack([train[7]] * 2)
    )


def test_a_plain_sample_is_no_copy_of_the_only_plain_training_image():
    plain = np.zeros((2, 32, 32, 3), np.uint8)
    plain[0, 8:12, 8:12], plain[1, 20:24, 18:22] = 60, 60
    np.savez("train", images=np.concat([make_smooth_images(60, 32), plain[:1]]))
    np.savez("samples", images=plain)
    assert ksd_tf.audit(train="train.npz", samples="samples.npz")["flagged"] == [0]


def make_near_duplicates(images, copy_count):
    """Return `copy_count` recompressed, resized or brightened versions of each image."""
    size = images.shape[1:3]
    edits = [
        lambda x: recompress_image(x, 75),
        lambda x: np.atleast_3d(to_pil_image(x).resize((20, 20)).resize(size)),
        lambda x: (x + 20.0).clip(0, 255).astype(np.uint8),
        lambda x: recompress_image(x, 30),
        lambda x: (x * 1.15).clip(0, 255).astype(np.uint8),
    ]
    return np.array(
        [
            recompress_image(edits[(i + copy) % len(edits)](image), 100 - copy)
            for i, image in enumerate(images)
            for copy in range(copy_count)
        ]
    )


@pytest.mark.parametrize("name", ["cifar100", "mnist"])
@pytest.mark.parametrize(("source_count", "copy_count"), [(15, 1), (1000, 1), (70, 14)])
def test_near_duplicates_in_the_training_set_do_not_hide_copies(
    real_data, name, source_count, copy_count
):
    images = np.load(real_data / f"data/{name}_train.npz")["images"]
    train = np.concat([images[:2000], make_near_duplicates(images[:source_count], copy_count)])
    samples = np.concat([plant_copies(images[:100]), images[-2000:]])
    is_flagged = np.isin(np.arange(2500), ksd_tf.audit(train=train, samples=samples)["flagged"])
    assert is_flagged[:500].reshape(5, 100).mean(axis=1).min() >= 0.95
    assert is_flagged[500:].mean() <= 0.01


def test_near_duplicates_in_the_validation_set_do_not_lower_the_threshold():
    train, unseen = make_smooth_images(300, 32), make_smooth_images(60, 32, seed=1)
    clean = ksd_tf.audit(train=train, held_out=unseen, samples=unseen[:2])["calibration"]
    validation = np.concat([unseen, make_near_duplicates(train[:30], 1)])
    result = ksd_tf.audit(train=train, held_out=validation, samples=plant_copies(train[:4]))
    assert result["calibration"]["threshold"] > 0.9 * clean["threshold"]
    assert result["sources"] == [0, 1, 2, 3] * 5
    assert (clean["held_out"], clean["leave_one_out"]) == (60, 300)


def test_rgba_and_non_square_images_ignore_hidden_colors():
    rgb, alpha = make_smooth_images(45, 48)[:, :32], np.zeros((45, 32, 48, 1), np.uint8)
    alpha[:, 4:28, 4:44] = 255
    rgba = np.concat([rgb, alpha], axis=-1)
    over_white = np.where(alpha, rgb, 255).astype(np.uint8)
    samples = np.concat([over_white[40:], plant_copies(over_white[[3]])])
    result = ksd_tf.audit(train=rgba[:40], samples=samples, resolution="48x32")
    assert (result["flagged"], result["sources"]) == ([5, 6, 7, 8, 9], [3] * 5)


def create_detector(*image_arrays):
    return NearDuplicateDetector(ImageDataset.from_array(np.concat(image_arrays)))


def test_many_versions_of_a_training_image_do_not_raise_the_ratio_of_its_copy():
    train = make_smooth_images(60, 32)
    copy, versions = recompress_image(train[0], 50)[None], make_near_duplicates(train[:1], 14)
    expected = create_detector(train).match(copy).ratio
    assert create_detector(train, versions).match(copy).ratio < 1.1 * expected


def test_variations_of_a_common_image_are_not_flagged():
    images = make_smooth_images(1, 32, seed=1) // 5 * 4 + make_smooth_images(120, 32) // 5
    assert create_detector(images[:100]).match(images[100:]).ratio.min() > 0.5


def test_the_threshold_admits_half_of_the_false_positives_that_the_bound_allows(monkeypatch):
    # Up to 4 of 1,000 keep the 95% bound under 1%. That is 5 counts, so 2 are admitted.
    ratios, detector = np.linspace(0.3, 0.5, 1000), create_detector(make_smooth_images(20))
    monkeypatch.setattr(detector, "_compute_null_ratios", lambda images: ratios[::-1])
    calibration = detector.calibrate(None)
    expected = stats.binomtest(2, 1000, alternative="less").proportion_ci().high
    assert calibration.threshold == ratios[2]
    assert calibration.false_alarm_bound == pytest.approx(expected)


def test_a_sample_within_half_a_gray_level_is_flagged_at_any_ratio():
    blank = np.full((1, 32, 32, 3), 200, np.uint8)
    almost_blank = blank.copy()
    almost_blank[0, 8:16, 8:24] += 1
    train = np.concat([make_smooth_images(30, 32), blank])
    result = ksd_tf.audit(train=train, samples=almost_blank)
    assert result["flagged"] == [0] and result["ratios"][0] > result["calibration"]["threshold"]


def test_rate_upper_bound_matches_scipy():
    expected = stats.binomtest(3, 500, alternative="less").proportion_ci(0.95).high
    assert compute_rate_upper_bound(np.array(3), 500) == pytest.approx(expected)


@pytest.mark.parametrize("out", ["train/0.png", "train/new.png", "samples.npz", "grid.jpg"])
def test_out_never_replaces_an_input_and_is_a_png(out):
    Path("train").mkdir()
    for index, image in enumerate(images := make_smooth_images(20)):
        to_pil_image(image).save(f"train/{index}.png")
    np.savez("samples", images=images)
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    with pytest.raises(OutputError):
        ksd_tf.audit(train="train", samples="samples.npz", out=out)
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


def test_an_audit_of_a_run_is_stored_under_its_weights(trained):
    result, model = ksd_tf.audit(trained["run"], count=30), ksd_tf.load_run(trained["run"])
    run = Run.open(trained["run"])
    (stored,) = run.get_results("audit", model.weights_hash, model.step)
    assert stored["calibration"] == result["calibration"] and stored["count"] == 30
    assert run.get_results("audit", "0" * 64, model.step) == []
    with pytest.raises(OutputError):
        ksd_tf.audit(trained["run"], out=run.settings.dataset)
