import json
from functools import partial
from itertools import permutations

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist, pdist

from ksd_tf import losses
from ksd_tf.config.extensions import LOSSES
from ksd_tf.config.training import TrainingConfig
from ksd_tf.errors import SettingsError

NAMES = sorted(LOSSES.builtin_names)
INSTANCES = {name: losses.get(name) for name in NAMES}
INSTANCES["custom score"] = losses.stein(lambda v: -tf.tanh(v))
seeds = st.integers(0, 2**32 - 1)


def make_outputs(seed, batch_size=6, d=4):
    return np.random.default_rng(seed).normal(0, 0.6, (2, batch_size, d)).astype("f4")


def compute_values_and_gradients(loss, real, fake):
    real, fake = tf.constant(real), tf.constant(fake)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch([real, fake])
        values = [loss.discriminator(real, fake, seed=1), loss.generator(fake, real, seed=1)]
    return values, [tape.gradient(v, [real, fake], unconnected_gradients="zero") for v in values]


@pytest.mark.parametrize("name", ["ksd_uniform", "ksd_normal", "mmd_delta", "mmd_repulsive", "mmd"])
def test_reference_values(real_data, name):
    reference = json.loads((real_data / "reference/losses.json").read_text())
    loss, real, fake = (
        losses.get(name, **reference["settings"]),
        reference["real"],
        reference["fake"],
    )
    actual = {
        "discriminator": loss.discriminator(real, fake),
        "generator": loss.generator(fake, real),
    }
    assert {k: float(v) for k, v in actual.items()} == pytest.approx(reference[name], abs=2e-6)


@pytest.mark.parametrize("name", INSTANCES)
@pytest.mark.parametrize("case", ["equal points", "far away", "far apart", "batch of two"])
def test_values_and_gradients_are_finite(name, case):
    pair = {
        "equal points": np.ones((2, 6, 4), "f4"),
        "far away": make_outputs(0) + 1e4,
        "far apart": make_outputs(0) * 1e4,
        "batch of two": make_outputs(0, batch_size=2),
    }[case]
    values, gradients = compute_values_and_gradients(INSTANCES[name], *pair)
    assert np.isfinite(values).all()
    assert np.isfinite(gradients).all()


@pytest.mark.parametrize("name", INSTANCES)
@given(seed=seeds)
def test_order_does_not_matter(name, seed):
    real, fake = make_outputs(seed)
    shuffled = np.random.default_rng(seed).permutation
    expected = compute_values_and_gradients(INSTANCES[name], real, fake)[0]
    actual = compute_values_and_gradients(INSTANCES[name], shuffled(real), shuffled(fake))[0]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_sixteen_bit_outputs_give_a_float32_loss(name):
    real, fake = tf.cast(make_outputs(0), "bfloat16")
    assert INSTANCES[name].discriminator(real, fake).dtype == tf.float32


def compute_ksd_by_autodiff(v, score, sigma):
    """The mean over i ≠ j of k t(a)·t(b) + t(a)·∇_b k + t(b)·∇_a k + tr ∇_a ∇_b k."""
    i, j = np.nonzero(1 - np.eye(len(v)))
    a, b = tf.constant(v[i], "float64"), tf.constant(v[j], "float64")
    with tf.GradientTape(persistent=True) as outer:
        outer.watch([a, b])
        with tf.GradientTape() as inner:
            inner.watch([a, b])
            k = tf.exp(-tf.reduce_sum((a - b) ** 2, 1) / (2 * sigma**2))
        by_a, by_b = inner.gradient(k, [a, b])
        columns = tf.unstack(by_a, axis=1)
    trace = sum(outer.gradient(column, b)[:, n] for n, column in enumerate(columns))
    terms = k[:, None] * score(a) * score(b) + score(a) * by_b + score(b) * by_a
    return np.mean(tf.reduce_sum(terms, 1) + trace)


@pytest.mark.parametrize("sigma", [0.7, 2.0])
@pytest.mark.parametrize("name", ["ksd_uniform", "ksd_normal", "custom"])
def test_stein_kernel_against_automatic_differentiation(name, sigma):
    score = {"ksd_uniform": tf.zeros_like, "ksd_normal": tf.negative, "custom": tf.sin}[name]
    loss = losses.stein(score, sigma=sigma) if name == "custom" else losses.get(name, sigma)
    fake = make_outputs(3)[0]
    assert float(loss.generator(fake)) == pytest.approx(
        compute_ksd_by_autodiff(fake, score, sigma), abs=1e-5
    )


def test_a_normal_score_function_gives_ksd_normal_with_its_bounds():
    real, fake = make_outputs(1, batch_size=12)
    custom = compute_values_and_gradients(losses.stein(tf.negative, anchor=1.0), real, fake)
    named = compute_values_and_gradients(INSTANCES["ksd_normal"], real, fake)
    for actual, expected in zip(custom, named, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_mmd_normal_against_its_closed_form():
    fake, variance = make_outputs(0, batch_size=32)[0] + 0.5, 1.5**2
    s = np.square(fake[:, None] - fake).sum(-1)[~np.eye(32, dtype=bool)]
    cross = (variance / (variance + 1)) ** 2 * np.exp(-np.square(fake).sum(1) / (2 * variance + 2))
    expected = (
        np.exp(-s / (2 * variance)).mean() - 2 * cross.mean() + (variance / (variance + 2)) ** 2
    )
    loss = losses.get("mmd_normal", sigma=1.5)
    samples = [float(loss.generator(fake, seed=seed)) for seed in range(1000)]
    assert np.mean(samples) == pytest.approx(expected, abs=4 * np.std(samples) / 1000**0.5)
    assert samples[0] == float(loss.generator(fake, seed=0)) != samples[1]


def test_single_output_losses_match_manual_values():
    real, fake = [[2.0], [0.0]], [[-2.0], [1.0]]
    softplus = np.logaddexp(0, [-2, 0, -2, 1, 2, -1])
    expected = {
        "wasserstein": (-1.5, 0.5),
        "hinge": (0.5 + 1.0, 0.5),
        "vanilla": (softplus[:4].sum() / 2, softplus[4:].mean()),
    }
    for name, pair in expected.items():
        actual = INSTANCES[name].discriminator(real, fake), INSTANCES[name].generator(fake)
        np.testing.assert_allclose(actual, pair, rtol=1e-6)


def test_invalid_arguments_raise():
    with pytest.raises(SettingsError, match="Did you mean 'ksd_normal'"):
        losses.get("ksd_norml")
    with pytest.raises(SettingsError, match="b_l must be less"):
        losses.get("ksd_normal", b_l=3)
    with pytest.raises(ValueError, match="pass `real`"):
        INSTANCES["mmd"].generator(make_outputs(0)[0])


def compute_reference_discrepancy(name, outputs, sigma, bound=lambda s: s):
    """The formulas of docs/method.md in float64, one pair at a time."""
    outputs, terms = outputs.astype(np.float64), []
    d = outputs.shape[1]
    for a, b in permutations(outputs, 2):
        s = bound(np.sum((a - b) ** 2))
        factor = {
            "ksd_uniform": d / sigma**2 - s / sigma**4,
            "ksd_normal": a @ b + (d - s) / sigma**2 - s / sigma**4,
        }.get(name, 1.0)
        terms.append(np.exp(-s / (2 * sigma**2)) * factor)
    if name == "mmd_delta":
        return np.mean(terms) - 2 * np.exp(-(outputs**2).sum(1) / (2 * sigma**2)).mean() + 1
    return np.mean(terms)


def compute_reference_losses(name, real, fake, sigma=1.0, b_l=0.5, b_u=2.0, anchor=1.0):
    compute = partial(compute_reference_discrepancy, name, sigma=sigma)
    bounded = compute(real, bound=lambda s: min(s, b_u)) - compute(
        fake, bound=lambda s: max(s, b_l)
    )
    if name == "ksd_normal":
        bounded += anchor * np.sum(real.mean(0, dtype=np.float64) ** 2)
    if name not in ("mmd", "mmd_repulsive"):
        return bounded, compute(fake)
    cross = np.exp(-cdist(real, fake, "sqeuclidean") / (2 * sigma**2)).mean()
    squared_mmd = compute(real) + compute(fake) - 2 * cross
    return -squared_mmd if name == "mmd" else bounded, squared_mmd


@pytest.mark.parametrize("name", ["ksd_uniform", "ksd_normal", "mmd_delta", "mmd_repulsive", "mmd"])
@pytest.mark.parametrize("sigma", [0.8, 1.7])
def test_kernel_losses_match_float64_reference(name, sigma):
    kernel = {"sigma": sigma, "b_l": 1.5, "b_u": 3.0, "anchor": 0.7}
    loss = losses.get(name, **kernel)
    for seed in range(5):
        real, fake = make_outputs(seed, batch_size=12) + np.float32([[[0.3]], [[0.0]]])
        assert pdist(real, "sqeuclidean").max() > 3.0 and pdist(fake, "sqeuclidean").min() < 1.5
        actual = loss.discriminator(real, fake), loss.generator(fake, real)
        expected = compute_reference_losses(name, real, fake, **kernel)
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_mmd_normal_discriminator_loss_is_bounded():
    """At this distance from the origin, the terms with the normal samples vanish or cancel."""
    real, fake = make_outputs(0) + 100
    expected, _ = compute_reference_losses("mmd_repulsive", real, fake, b_l=1.5, b_u=3.0)
    actual = losses.get("mmd_normal", b_l=1.5, b_u=3.0).discriminator(real, fake, seed=0)
    assert float(actual) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("name", "bounds"), [("ksd_normal", (0.5, 2)), ("mmd_delta", (0.25, 4))])
def test_default_bounds_are_the_published_ones(name, bounds):
    assert (INSTANCES[name].config["b_l"], INSTANCES[name].config["b_u"]) == bounds


def test_stabilized_heads_match_float64_reference():
    settings = TrainingConfig(outputs=4, sigma=1.5, barrier=0.3, logit=0.6)
    real, fake = 2 * make_outputs(0, d=12)
    scale, expected = 3 / 1.5**2, []
    for r, f in zip(np.split(real, 3, axis=1), np.split(fake, 3, axis=1), strict=True):
        terms = np.array(compute_reference_losses("ksd_uniform", r[:, 1:], f[:, 1:], sigma=1.5))
        terms[0] += 0.3 * scale * (pdist(f[:, 1:]) - 2).clip(0).mean()
        margins = np.subtract.outer(r[:, 0], f[:, 0])
        expected.append(terms + 0.6 * scale * np.logaddexp(0, [-margins, margins]).mean((1, 2)))
    actual, _ = compute_values_and_gradients(losses.create_loss(settings), real, fake)
    np.testing.assert_allclose(actual, np.mean(expected, axis=0), rtol=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_each_head_gets_the_gradient_of_its_own_loss(name):
    real, fake = make_outputs(0, d=8)
    loss = losses.create_loss(TrainingConfig(loss=name, outputs=4))
    _, actual = compute_values_and_gradients(loss, real, fake)
    _, expected = compute_values_and_gradients(loss, real[:, 4:], fake[:, 4:])
    np.testing.assert_allclose(np.array(actual)[..., 4:], np.array(expected) / 2, atol=1e-6)


def test_barrier_gives_saturated_outputs_a_gradient():
    real, fake = make_outputs(0) * np.float32([[[1]], [[100]]])
    plain, stabilized = (
        compute_values_and_gradients(
            losses.create_loss(TrainingConfig(outputs=4, barrier=weight)), real, fake
        )[1][0][1].numpy()
        for weight in (0.0, 0.25)
    )
    assert not plain.any()
    assert pdist(fake - stabilized).mean() < pdist(fake).mean() - 0.1
