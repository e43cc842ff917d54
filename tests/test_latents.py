"""Interpolation, editing in W, principal directions and projection."""

import json
import shutil
from functools import cache
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import ksd_tf
from ksd_tf.errors import DataError, OutputError, SettingsError
from ksd_tf.inference.directions import compute_directions
from ksd_tf.inference.interpolation import blend_latents, create_loop
from ksd_tf.inference.projection import Projector
from ksd_tf.networks import Sampler
from ksd_tf.runtime.batching import run_in_batches
from tests.documented_commands import ROOT, read_code_blocks
from tests.serving_helpers import (
    STYLE_SHAPE,
    STYLE_STAGE_COUNT,
    assert_images_close,
    get_style_run,
    sample_images,
)


@cache
def get_style_explorer():
    return ksd_tf.Explorer(get_style_run())


def map_with_keras(latents, label):
    mapping = get_style_explorer().model.generator.get_layer("mapping")
    return np.asarray(mapping([np.float32(latents), np.full(len(latents), label, np.int32)]))


def synthesize_with_keras(styles):
    synthesis = get_style_explorer().model.generator.get_layer("synthesis")
    return np.rint((np.asarray(synthesis([np.float32(w) for w in styles])) + 1) * 127.5)


@pytest.mark.parametrize(("has_gpu", "expected_sizes"), [(False, [3, 3, 2]), (True, [3, 3, 1])])
def test_batches_cover_all_rows_and_pad_only_on_a_cpu(monkeypatch, has_gpu, expected_sizes):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: ["GPU"] * has_gpu)
    sizes = []

    def add(x, y):
        sizes.append(len(x))
        return {"sum": tf.constant(x + y)}

    outputs = run_in_batches(add, np.arange(7), None, np.arange(7), batch_size=3, task="Adding")
    assert (outputs["sum"].tolist(), sizes) == (list(range(0, 14, 2)), expected_sizes)


@given(st.integers(0, 1000), st.floats(0, 1))
def test_blending_in_z_keeps_the_norm_and_stays_between_the_ends(seed, fraction):
    start, end = np.random.default_rng(seed).normal(size=(2, 1, 64))
    end *= np.linalg.norm(start) / np.linalg.norm(end)
    blended = blend_latents(start, end, fraction)
    assert np.linalg.norm(blended) == pytest.approx(np.linalg.norm(start), rel=1e-5)
    weights, residual, *_ = np.linalg.lstsq(np.concat([start, end]).T, blended[0])
    assert residual < 1e-8 and weights[1] / weights.sum() == pytest.approx(fraction, abs=1e-5)
    np.testing.assert_allclose(blend_latents(start, start, fraction), start, rtol=1e-5)


@given(st.integers(2, 6), st.sampled_from([(16,), (3, 16)]))
def test_loops_pass_through_each_keyframe_with_continuous_velocity(count, shape):
    keyframes = np.random.default_rng(count).normal(size=(count, *shape))
    loop, positions, step = create_loop(keyframes), np.arange(count), 1e-3
    np.testing.assert_allclose(loop(positions), keyframes, atol=1e-5)
    incoming = (loop(positions) - loop((positions - step) % count)) / step
    outgoing = (loop(positions + step) - loop(positions)) / step
    assert np.abs(incoming - outgoing).max() < 0.05


def test_style_truncation_moves_toward_the_mean_of_each_class():
    explorer = get_style_explorer()
    sampler, noise = explorer.model.sampler, np.random.default_rng(0).normal(size=(50_000, 8))
    for label in (0, 1):
        styles = map_with_keras(noise, label)
        mean = sampler.get_mean_style(label)
        assert (np.abs(mean - styles.mean(axis=0)) <= 0.08 * styles.std(axis=0)).all()
        style = mean + 0.4 * (map_with_keras(sampler.latents(np.array([5, 6])), label) - mean)
        actual = explorer.generate_images(seeds=[5, 6], label=str(label), truncation=0.4)
        assert_images_close(actual, synthesize_with_keras([style] * STYLE_STAGE_COUNT))
        assert_images_close(explorer.model.generate_images([5, 6], label, 0.4), actual)
    assert actual.shape == (2, *STYLE_SHAPE)


def test_style_mixing_takes_the_named_stages_from_the_second_seed():
    explorer = get_style_explorer()
    first, second = map_with_keras(explorer.model.sampler.latents(np.array([3, 8])), 1)[:, None]
    actual = explorer.generate_images(seeds=[3], mix_seed=8, mix_stages="1-2")
    assert_images_close(actual, synthesize_with_keras([first, second, second]))
    assert np.abs(actual - synthesize_with_keras([second, second, first])).max() > 3
    blended = explorer.generate_images(seeds=[3], mix_seed=8, mix_fraction=0.25)
    assert_images_close(blended, synthesize_with_keras([0.75 * first + 0.25 * second] * 3))
    with pytest.raises(SettingsError, match="mix_stages must be from 0 to 2"):
        explorer.generate_images(mix_seed=8, mix_stages=[3])


def test_style_directions_are_the_principal_components_within_a_class():
    explorer, noise = get_style_explorer(), np.random.default_rng(0).normal(size=(20_000, 8))
    covariance = sum(np.cov(map_with_keras(noise, label).T) for label in (0, 1)) / 2
    variances = np.linalg.eigvalsh(covariance)[::-1]
    directions = explorer.directions[:3]
    squared_norms = np.square(directions).sum(axis=1)
    np.testing.assert_allclose(squared_norms, variances[:3], rtol=0.15)
    explained = np.diag(directions @ covariance @ directions.T) / squared_norms
    np.testing.assert_allclose(explained, variances[:3], rtol=0.1)
    style = map_with_keras(explorer.model.sampler.latents(np.array([2])), 0)
    expected = synthesize_with_keras([style + 2 * directions[0] - directions[2]] * 3)
    assert_images_close(explorer.generate_images(seeds=[2], directions="0=2,2=-1"), expected)


@pytest.mark.parametrize("form", ["sequential", "nested", "conditional"])
def test_directions_in_z_are_the_singular_vectors_of_a_linear_first_layer(form):
    rng = np.random.default_rng(0)
    expected, features = (np.linalg.qr(rng.normal(size=(size, 4)))[0] for size in (4, 48))
    dense = keras.layers.Dense(48)
    stem = [keras.Input((4,)), dense, keras.layers.Reshape((4, 4, 3))]
    generator = keras.Sequential([*stem, keras.layers.UpSampling2D(4)])
    dense.kernel.assign((expected * [8, 4, 2, 1]) @ features.T)
    latent, label = keras.Input((4,)), keras.Input((), dtype="int32")
    if form == "nested":
        generator = keras.Model(latent, keras.ops.tanh(generator(latent)))
    elif form == "conditional":  # its first feature map depends only on the label
        embedding = keras.layers.Reshape((1, 1, 3))(100 * keras.layers.Embedding(2, 3)(label))
        bias = keras.layers.UpSampling2D(16)(keras.layers.ReLU()(embedding))
        generator = keras.Model([latent, label], bias + generator(latent))
    directions = compute_directions(Sampler(generator), 2 if form == "conditional" else 0)
    np.testing.assert_allclose(np.abs(directions @ expected), np.eye(4), atol=0.06)


def test_project_recovers_samples_and_their_classes_for_sample(trained, cli):
    ksd_tf.sample(trained["run"], count=6, out="pngs")
    paths = sorted(Path("pngs").iterdir(), reverse=True)
    expected = np.array([Image.open(path) for path in paths], int)
    exit_status, stdout, _ = cli("project", trained["run"], *paths, "--out=projected", "--json")
    result, stored = json.loads(stdout), np.load("projected/projection.npz")
    error = np.abs(stored["images"] - expected).mean()
    assert exit_status == 0 and result["mean_error"] == pytest.approx(error)
    assert error < min(1, np.abs(expected - expected.mean(axis=0)).mean() / 5)
    assert stored["labels"].tolist() == [2, 1, 0] * 2
    assert stored["names"].tolist() == [path.name for path in paths]
    assert_images_close(
        sample_images(trained["run"], latents=result["projection"]), stored["images"]
    )
    comparison = np.asarray(Image.open(result["comparison"]))
    np.testing.assert_array_equal(
        comparison[:16, :32], np.hstack([expected[0], stored["images"][0]])
    )


def test_project_recovers_styles_from_arrays_directories_and_npz_files():
    explorer = get_style_explorer()
    expected = explorer.generate_images(count=4).astype(int)
    explorer.sample(seeds=[1, 2], out="pngs")
    explorer.sample(seeds=[3], out="last.npz")
    result = explorer.project([np.uint8(expected[0]), "pngs", "last.npz"])
    stored = np.load(result["projection"])
    assert stored["latents"].shape == (4, STYLE_STAGE_COUNT, 8)
    error = np.abs(stored["images"] - expected).mean()
    assert error < min(1, np.abs(expected - expected.mean(axis=0)).mean() / 5)
    assert_images_close(explorer.generate_images(latents=result["projection"]), stored["images"])


def test_projection_ignores_the_colors_of_transparent_pixels():
    latent = keras.Input((1,))
    # The left half is opaque and depends on the latent. The right half is transparent white.
    is_left = (np.arange(16) < 8)[:, None] * np.ones((16, 16, 4), np.float32)
    alpha = np.float32([0, 0, 0, 1])
    colors = keras.ops.tanh(latent)[:, None, None] * (1 - alpha) + alpha
    image = colors * is_left + (1 - is_left) * np.float32([1, 1, 1, -1])
    sampler = Sampler(keras.Model(latent, image))
    targets = sampler.from_latents(np.float32([[0.4], [-0.7]]), None) * is_left.astype(np.uint8)
    projection = Projector(sampler, 0).project_images(targets, None, 50)
    np.testing.assert_allclose(projection.latents[:, 0], [0.4, -0.7], atol=0.03)
    assert projection.errors.max() < 1


def test_project_resizes_other_images_and_rejects_bad_input():
    explorer = get_style_explorer()
    Image.new("L", (300, 200), 90).save("gray.jpg")
    assert explorer.project("gray.jpg", steps=1, out="projected")["count"] == 1
    Path("text.png").write_text("not an image")
    Path("empty").mkdir()
    for source, message in (("text.png", "text.png"), ("empty", "no image"), ("x", "No such")):
        with pytest.raises(DataError, match=message):
            explorer.project(["gray.jpg", source], out="other")
    for source in ("projected", "projected/comparison.png", "projected/projection.npz"):
        with pytest.raises(OutputError, match="input"):
            explorer.project(source, out="projected")
    assert not Path("other").exists()


def test_the_documented_python_example_runs(trained, capsys):
    shutil.copytree(trained["run"], "my-run")
    exec(*read_code_blocks(ROOT / "docs/exploring.md", "python"), variables := {})
    assert variables["nearest"].shape == variables["images"].shape == (2, 16, 16, 3)
    assert capsys.readouterr().out == "ksd-tf sample my-run --seeds=3,17 --directions=0=2\n"
    assert Path("between.mp4").exists()
