"""The mixture prior, and the architecture and warm start that use it."""

import keras
import numpy as np
import pytest
from scipy import stats

import ksd_tf
from ksd_tf import networks
from ksd_tf.inference.variables import get_named_variables
from ksd_tf.networks.mixture_prior import MixturePrior
from ksd_tf.training.mixture_reconstruction import MixtureReconstruction
from ksd_tf.training.rng import StatelessRNG

CENTERS = np.array([[-2.0, 0, 0], [2, 1, 0], [0, -2, 1]])
LATENTS = np.random.default_rng(0).normal(size=(4000, 3)).astype(np.float32)


def fit_prior(codes, labels=None, num_classes=0):
    prior = MixturePrior(num_classes)
    prior.build((None, codes.shape[1]))
    prior.adapt(codes, labels, noise_std=0.2)
    return prior


def find_nearest_center(samples):
    distances = np.linalg.norm(np.asarray(samples)[:, None] - CENTERS, axis=-1)
    return distances.argmin(axis=1), distances.min(axis=1)


def test_prior_is_the_identity_until_it_is_fitted():
    np.testing.assert_allclose(MixturePrior()(LATENTS), LATENTS, atol=1e-4)


def test_one_component_gives_the_normal_distribution_of_the_noisy_codes():
    codes = np.random.default_rng(1).normal([1, -1, 0], [2, 0.5, 0], (19, 3))
    expected = codes.mean(axis=0) + LATENTS * np.sqrt(codes.var(axis=0) + 0.2**2)
    np.testing.assert_allclose(fit_prior(codes)(LATENTS), expected, atol=1e-3)


def test_samples_fall_in_the_clusters_in_their_proportions():
    indices, distances = find_nearest_center(fit_prior(CENTERS.repeat([50, 30, 20], 0))(LATENTS))
    np.testing.assert_allclose(np.bincount(indices) / len(indices), [0.5, 0.3, 0.2], atol=0.04)
    assert np.median(distances) == pytest.approx(0.2 * stats.chi(3).median(), rel=0.15)
    assert np.mean(distances > 1) < 0.03


def test_each_class_samples_its_own_clusters():
    prior = fit_prior(CENTERS.repeat(100, 0), np.repeat([0, 0, 1], 100), num_classes=3)
    for label, expected in enumerate([[0.5, 0.5, 0], [0, 0, 1], [1 / 3] * 3]):  # 2 has no code
        indices, _ = find_nearest_center(prior(LATENTS, np.full(len(LATENTS), label)))
        frequencies = np.bincount(indices, minlength=3) / len(indices)
        np.testing.assert_allclose(frequencies, expected, atol=0.04)


def test_map_is_continuous_between_clusters():
    path = np.linspace([-1, 0, 0], [1, 0.5, 0], 100_000, dtype=np.float32)
    samples = fit_prior(CENTERS.repeat(30, 0))(path).numpy()
    assert list(find_nearest_center(samples[[0, -1]])[0]) == [0, 1]
    assert np.linalg.norm(np.diff(samples, axis=0), axis=1).max() < 0.05


def test_no_component_stores_the_code_of_an_outlier():
    outlier = np.array([[9.0, 9, 9]])
    prior = fit_prior(np.concat([CENTERS.repeat(30, 0), outlier]))
    assert np.linalg.norm(prior.means.numpy() * prior.scale.numpy() - outlier, axis=1).min() > 5


@pytest.mark.parametrize("strength", [0.0, 0.75, 1.0])
def test_only_images_generated_from_codes_count_in_the_loss(strength):
    blueprint = networks.Blueprint(architecture="mixture", resolution=16, width=2, latent_size=3)
    generator, noise = networks.generator(blueprint), LATENTS[:400]
    codes = np.full_like(noise, 5)
    images, mask = MixtureReconstruction(blueprint, 1.0, 1).generate(
        generator, codes, noise, None, StatelessRNG((0,), 0, len(noise)), strength
    )
    assert np.mean(mask) == pytest.approx(max(strength, 0.5), abs=0.1)
    w = np.where(np.asarray(mask)[:, None] == 1, codes + 0.2 * noise, noise)
    expected = generator.get_layer("synthesis")([w, w], training=True)
    np.testing.assert_allclose(images, expected, atol=1e-3)


def test_faded_loss_compares_only_the_codes_of_paired_images():
    blueprint = networks.Blueprint(architecture="mixture", resolution=16, width=2, latent_size=1)
    reconstruction = MixtureReconstruction(blueprint, 2.0, 1)
    # Their only principal component is the gray level, whose standard deviation is 0.5.
    images = np.full((40, 16, 16, 3), np.tile([-0.5, 0.5], 20)[:, None, None, None], np.float32)
    descriptors = reconstruction.create_descriptors(images).numpy()
    reconstruction.adapt(descriptors, None, networks.generator(blueprint))
    stripes, mask = np.float32([0.3, -0.3] * 8)[:, None], np.float32([1, 0] * 20)
    for change, expected in ((stripes, 0), (0.25, 2 * 0.5 * (0.25 / 0.5) ** 2)):
        loss = reconstruction.compute_loss([images], [images + change], mask, 0.0)
        assert float(loss) == pytest.approx(expected, abs=1e-3)


def test_discriminator_ignores_only_the_colors_of_transparent_pixels():
    blueprint = networks.Blueprint(architecture="mixture", resolution=16, width=4, channels=4)
    discriminator = networks.discriminator(blueprint)
    colors = np.random.default_rng(0).uniform(-1, 1, (2, 16, 16, 3)).astype(np.float32)
    transparent, opaque = (
        discriminator(np.pad(colors, [(0, 0)] * 3 + [(0, 1)], constant_values=alpha))
        for alpha in (-1, 1)
    )
    np.testing.assert_allclose(*transparent, atol=1e-5)
    assert np.abs(opaque[0] - opaque[1]).max() > 0.01


def test_palette_blends_its_colors_by_the_softmax_of_its_masks():
    blueprint = networks.Blueprint(architecture="palette", resolution=16, width=2, latent_size=3)
    generator = networks.generator(blueprint)
    variables, rng = get_named_variables(generator), np.random.default_rng(0)
    colors, logits = rng.uniform(-0.9, 0.9, (8, 3)), rng.normal(size=8)
    for layer, bias in (("palette_to_image", np.arctanh(colors)), ("masks", logits / 2)):
        variables[f"{layer}/kernel"].assign(np.zeros(variables[f"{layer}/kernel"].shape))
        variables[f"{layer}/bias"].assign(bias)
    expected = np.broadcast_to(np.average(colors, 0, np.exp(logits)), (2, 16, 16, 3))
    np.testing.assert_allclose(generator(LATENTS[:2]), expected, atol=1e-5)

    generator.save("generator.keras")
    loaded = keras.saving.load_model("generator.keras")
    np.testing.assert_allclose(loaded(LATENTS[:2]), expected, atol=1e-5)


def test_run_samples_the_modes_of_its_data_and_exports_its_prior():
    colors = np.uint8([[230, 20, 20], [20, 230, 20], [20, 20, 230]])
    noise = np.random.default_rng(0).integers(0, 10, (120, 16, 16, 3), np.uint8)
    result = ksd_tf.train(
        dataset=colors.repeat(40, 0)[:, None, None] + noise, out="run", steps=200, score_every=1000,
        preset="cpu_patch", width=4, latent_size=2, augment=False, generator_rate=0.01,
    )  # fmt: skip
    model = ksd_tf.load_run("run")
    images = model.generate_images(range(300))
    errors = np.abs(images.mean(axis=(1, 2))[:, None] - colors).max(axis=-1)
    assert np.mean(errors.min(axis=1) < 50) > 0.9
    np.testing.assert_allclose(np.bincount(errors.argmin(axis=1)) / 300, 1 / 3, atol=0.1)
    assert result["export_error"]["max"] <= 1

    model.generator.save("generator.keras")
    loaded = networks.Sampler(keras.saving.load_model("generator.keras"))
    np.testing.assert_array_equal(loaded.from_seeds(np.arange(300)), images)


@pytest.mark.parametrize(
    "options",
    [
        {"preset": "cpu_patch"},
        {
            "preset": "cpu_palette",
            "conditional": True,
            "precision": "bfloat16",
            "simultaneous": False,
        },
    ],
    ids=["unconditional", "conditional palette"],
)
def test_rgba_run_exports_to_every_format(options):
    images = np.random.default_rng(0).integers(0, 256, (40, 16, 16, 4), np.uint8)
    dataset = (images, np.arange(40) % 2)
    ksd_tf.train(dataset=dataset, out="run", steps=2, width=2, **options)
    for export_format in ("onnx", "litert"):
        result = ksd_tf.export_run("run", format=export_format)
        assert result["export_error"]["max"] <= 1
