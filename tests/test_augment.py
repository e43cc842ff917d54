from functools import partial
from itertools import permutations

import numpy as np
import pytest
import tensorflow as tf

from ksd_tf.training import augment
from ksd_tf.training.rng import StatelessRNG
from ksd_tf.training.sharding import Shard
from tests.helpers import make_smooth_images

IMAGE = make_smooth_images(1)[0].astype(np.float32) / 255 - 0.3


def apply(transform, images, probability, seed=0):
    rng = StatelessRNG((seed,), 0, len(images), Shard.from_replica_context())
    return transform(tf.constant(images), probability, rng).numpy()


def augment_fully(images, probability, rng):
    return augment.augment(images, probability, rng, "full")


def repeat_image(image, count=2000):
    return np.repeat(image[None], count, axis=0)


@pytest.mark.parametrize("probability", [0.0, 0.5])
def test_shift_applies_to_the_stated_fraction_of_images(probability):
    images = np.random.default_rng(0).uniform(-1, 1, (2000, 16, 16, 3)).astype(np.float32)
    actual = apply(augment.augment, images, probability)
    padded = np.pad(images, [(0, 0), (2, 2), (2, 2), (0, 0)], "reflect")
    fractions = np.zeros((5, 5))
    for i, j in np.ndindex(5, 5):
        fractions[i, j] = (actual == padded[:, i : i + 16, j : j + 16]).all(axis=(1, 2, 3)).mean()
    expected = np.full((5, 5), probability / 25)
    expected[2, 2] += 1 - probability
    assert fractions.sum() == pytest.approx(1)
    np.testing.assert_allclose(fractions, expected, atol=0.02 + 0.02 * expected.max())


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("policy", ["lossless", "full"])
def test_policy_is_the_identity_at_probability_zero(policy, channels):
    transform = partial(augment.augment, policy=policy)
    images = np.random.default_rng(0).uniform(-1, 1, (4, 16, 32, channels)).astype(np.float32)
    np.testing.assert_allclose(apply(transform, images, 0.0), images, atol=1e-5)
    assert np.abs(apply(transform, images, 0.8) - images).mean() > 0.2


@pytest.mark.parametrize(
    ("transform", "leak"),
    [
        (augment.warp_images, lambda image: image[:, ::-1]),
        (augment.warp_images, np.rot90),
        (augment.transform_colors, lambda image: np.roll(image, 1, axis=-1)),
        (augment.transform_colors, lambda image: image - 2 * image.mean(-1, keepdims=True)),
    ],
    ids=["flip", "rotation", "hue", "luma"],
)
def test_transformations_leak_only_if_they_always_apply(transform, leak):
    """A generator could learn `leak(image)` if both had the same augmented distribution."""

    def compute_t_statistic(function, probability):
        a, b = (
            apply(function, repeat_image(image, 8000), probability, seed)
            for seed, image in enumerate((IMAGE, leak(IMAGE)))
        )
        # Their components along the difference between the two images.
        a, b = ((x * (IMAGE - leak(IMAGE))).sum(axis=(1, 2, 3)) for x in (a, b))
        return (a.mean() - b.mean()) / np.sqrt((a.var() + b.var()) / len(a))

    assert abs(compute_t_statistic(transform, 1.0)) < 3
    assert compute_t_statistic(transform, augment.MAX_AUGMENT_PROBABILITY) > 3
    assert compute_t_statistic(augment_fully, 0.5) > 4


@pytest.mark.parametrize("transform", augment.POLICIES["full"])
def test_each_transformation_leaves_the_image_as_its_most_likely_output(transform):
    """So the image can be recovered from the distribution of its augmentations."""
    outputs = apply(transform, repeat_image(IMAGE), 0.5).reshape(2000, -1).round(3) + 0.0
    values, counts = np.unique(outputs, axis=0, return_counts=True)
    np.testing.assert_allclose(values[counts.argmax()], IMAGE.ravel(), atol=1e-3)
    assert len(values) > 10


def assert_output_frequencies(transform, variants, expected):
    """The first variant is the original. It is the most frequent, so no other one leaks."""
    outputs = apply(transform, repeat_image(IMAGE, 8000), 0.8)
    fractions = [np.isclose(outputs, x).all(axis=(1, 2, 3)).mean() for x in variants]
    np.testing.assert_allclose(fractions, expected, atol=0.02)
    assert sum(fractions) == pytest.approx(1) and np.argmax(fractions) == 0


def test_flips_and_transposition_are_independent():
    flips = [IMAGE[::rows, ::columns] for rows in (1, -1) for columns in (1, -1)]
    variants = flips + [image.swapaxes(0, 1) for image in flips]
    expected = np.kron(np.kron([0.6, 0.4], [0.6, 0.4]), [0.6, 0.4])
    assert_output_frequencies(augment.flip_images, variants, expected)


def test_channel_order_and_sign_are_independent():
    variants = [sign * IMAGE[..., order] for sign in (1, -1) for order in permutations(range(3))]
    expected = np.kron([0.6, 0.4], 0.2 * np.eye(6)[0] + 0.8 / 6)
    assert_output_frequencies(augment.permute_colors, variants, expected)


def test_background_shows_through_in_proportion_to_transparency():
    image = np.array([[[0.5, 0, -1, alpha] for alpha in (-1, 0, 1)]], np.float32)
    outputs = apply(augment.fill_background, repeat_image(image), 0.5)[:, 0]
    is_filled = (outputs[..., 3] == 1).all(axis=1)
    assert is_filled.mean() == pytest.approx(0.5, abs=0.05)
    assert (outputs[~is_filled] == image).all()
    background, blend, opaque = outputs[is_filled, :, :3].swapaxes(0, 1)
    np.testing.assert_allclose(opaque, np.broadcast_to([0.5, 0, -1], opaque.shape), atol=1e-6)
    np.testing.assert_allclose(blend, (background + opaque) / 2, atol=1e-6)
    np.testing.assert_allclose(background.std(axis=0), 3**-0.5, atol=0.05)  # uniform in [-1, 1]


@pytest.mark.parametrize("transform", [augment.transform_colors, augment.permute_colors])
def test_color_transformation_keeps_alpha(transform):
    images = np.random.default_rng(0).uniform(-1, 1, (8, 16, 16, 4)).astype(np.float32)
    actual = apply(transform, images, 1.0)
    np.testing.assert_array_equal(actual[..., 3], images[..., 3])


def test_probability_follows_the_overfitting_score_within_its_limits():
    update = augment.update_augment_probability
    assert update(0.3, 0.9, 5000) == pytest.approx(0.4)
    assert update(0.3, 0.0, 5000) == pytest.approx(0.2)
    assert (update(0.0, 0.0, 5000), update(0.8, 1.0, 5000)) == (0, 0.8)
