"""The metrics' formulas, against independent implementations."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, stats
from scipy.spatial.distance import cdist

from ksd_tf.data.image_dataset import ImageDataset
from ksd_tf.metrics import neighbors
from ksd_tf.metrics.distances import compute_frechet_distance, compute_inception_score, compute_kid
from ksd_tf.metrics.diversity import compute_diversity
from ksd_tf.metrics.significance import compute_confidence_interval, is_significantly_lower

seeds = st.integers(0, 2**32 - 1)


def test_metrics_match_torch_fidelity(real_data):
    expected = list(json.loads((real_data / "reference/metrics.json").read_text()).values())
    random = np.random.RandomState(0)
    a, noise = np.float32(random.randn(512, 256)), random.randn(512, 256)
    b, shifted = np.float32(noise), np.float32(noise * 1.1 + 0.05)
    pairs = ((a, b), (a, shifted), (a[:64], shifted[:64]))
    actual = [*(compute_frechet_distance(*pair) for pair in pairs), compute_kid(a, shifted)[0]]
    assert actual == pytest.approx(expected[1:5], rel=1e-6)
    assert compute_inception_score(3 * a.astype("f8")) == pytest.approx(expected[5], rel=1e-6)


@given(seeds)
def test_frechet_distance_matches_a_matrix_root_with_constant_features(seed):
    random = np.random.default_rng(seed)
    a, b = random.normal(size=(2, 40, 5)) @ random.normal(size=(2, 5, 5))
    cov_a, cov_b = np.cov(a.T), np.cov(b.T)
    trace = np.trace(cov_a + cov_b - 2 * linalg.sqrtm(cov_a @ cov_b)).real
    expected = np.sum((a.mean(0) - b.mean(0)) ** 2) + trace
    for padding in (0, 3, 60):
        padded = (np.pad(x, [(0, 0), (padding, 0)]) for x in (a, b))
        assert compute_frechet_distance(*padded) == pytest.approx(expected, rel=1e-5)


def test_frechet_distance_to_a_constant_set():
    a = np.random.default_rng(0).normal(size=(5000, 3))  # more rows than one chunk
    expected = np.sum(a.mean(0) ** 2) + a.var(0, ddof=1).sum()
    assert compute_frechet_distance(a, np.zeros((20, 3))) == pytest.approx(expected)


@given(seeds)
def test_kid_matches_its_definition(seed):
    random = np.random.default_rng(seed)
    a, b = random.normal(size=(7, 4)), random.normal(1, 1, size=(9, 4))

    def compute_mean_kernel(x, y):
        pairs = [(i, j) for i in range(len(x)) for j in range(len(y)) if x is not y or i != j]
        return np.mean([(x[i] @ y[j] / 4 + 1) ** 3 for i, j in pairs])

    expected = compute_mean_kernel(a, a) + compute_mean_kernel(b, b) - 2 * compute_mean_kernel(a, b)
    assert compute_kid(a, b)[0] == pytest.approx(expected)


def test_kid_averages_disjoint_blocks_of_at_most_1000_rows():
    a, b = np.random.default_rng(0).normal(size=(2, 2000, 2))
    halves = [compute_kid(a[part], b[part])[0] for part in (slice(1000), slice(1000, None))]
    tenths = [compute_kid(x, y)[0] for x, y in zip(np.split(a, 10), np.split(b, 10), strict=True)]
    assert compute_kid(a, b) == pytest.approx((np.mean(halves), stats.sem(tenths)))


def test_kid_standard_error_matches_empirical_std():
    random = np.random.default_rng(0)
    values, errors = np.transpose(
        [compute_kid(*random.normal([[[0]], [[0.5]]], 1, (2, 300, 8))) for _ in range(100)]
    )
    assert 0.7 < errors.mean() / values.std() < 1.5


@given(seeds)
def test_inception_score_matches_its_definition(seed):
    probabilities = np.random.default_rng(seed).dirichlet(np.ones(5), size=(10, 6))
    scores = [np.exp(np.mean([stats.entropy(p, ps.mean(0)) for p in ps])) for ps in probabilities]
    actual = compute_inception_score(np.log(probabilities.reshape(60, 5)) + 3)
    assert actual == pytest.approx((np.mean(scores), np.std(scores)))


@pytest.mark.parametrize("tile_size", [7, 1024])
@given(seeds)
def test_neighbor_metrics_match_their_definitions(tile_size, seed):
    random = np.random.default_rng(seed)
    real, fake = random.normal(100, 1, size=(30, 3)), random.normal(100.5, 1, size=(22, 3))
    between, (real_radii, fake_radii) = (
        cdist(real, fake),
        (np.sort(cdist(x, x)) for x in (real, fake)),
    )
    voters = neighbors.NearestNeighbors(len(fake), 5)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(neighbors, "TILE_SIZE", tile_size)
        actual = neighbors.compute_manifold_metrics(real, fake, voters=voters)
    assert actual == pytest.approx(
        {
            "precision": (between <= real_radii[:, [3]]).any(0).mean(),
            "recall": (between <= fake_radii[:, 3]).any(1).mean(),
            "density": (between < real_radii[:, [5]]).sum(0).mean() / 5,
            "coverage": (between.min(1) < real_radii[:, 5]).mean(),
        }
    )
    np.testing.assert_array_equal(voters.indices, between.T.argsort()[:, :5])


def test_precision_includes_the_boundary_of_a_ball_and_density_excludes_it():
    real = np.arange(-3.0, 4)[:, None]  # the radii around 3 are 3 and 5
    fake = np.array([6.0, 8, 50, 60, 70, 80])[:, None]
    actual = neighbors.compute_manifold_metrics(real, fake)
    assert actual["precision"] == 1 / 6
    assert actual["density"] == 1 / (5 * 6)  # 6 is inside the ball of 3, and on that of 2


def test_the_majority_of_neighbors_sets_the_label_and_the_nearest_breaks_ties():
    features, labels = np.arange(10.0)[:, None], np.array([0, 1, 1, 1, 0, 2, 3, 4, 3, 4])
    voters = neighbors.find_nearest_neighbors(np.array([[0.0], [9.0]]), features)
    assert neighbors.vote_labels(voters, labels).tolist() == [1, 4]


def test_diversity_uses_disjoint_pairs_overall_and_within_each_class():
    values = np.array([0, 1, 10, 13, 50, 57, 99], np.uint8)
    images = ImageDataset.from_array(values.reshape(-1, 1, 1, 1))
    labels = np.array([0, 1, 0, 1, 2, 0, 0])
    actual = compute_diversity(lambda a, b: (b[:] - a[:]).ravel(), images, labels, 3)
    assert actual == {"mean": 11 / 3, "pairs": [1, 3, 7], "by_class": [[10, 42], [12], []]}


def test_confidence_interval_matches_a_t_table():
    assert compute_confidence_interval([1, 2, 3]) == pytest.approx((2, 4.303 / 3**0.5), rel=1e-3)
    assert compute_confidence_interval([5]) == (5, None)
    assert compute_confidence_interval([]) == (None, None)


def test_welch_test_is_one_sided_and_corrected_for_the_candidate_count():
    # t = 3 on 4 degrees of freedom is between the one-sided 2.5% (2.776) and 1.67% (3.186).
    a = np.array([-1.0, 0, 1])
    b = a + 3 * (2 / 3) ** 0.5
    assert is_significantly_lower(a, b, 2) and not is_significantly_lower(a, b, 3)
    assert not is_significantly_lower(b, a, 2)
    # With one constant set, t = 3.46 has 2 degrees of freedom, not the 4 of a pooled variance.
    assert not is_significantly_lower(a, [2, 2, 2], 2)
    assert is_significantly_lower([1, 1], [2, 2], 2) and not is_significantly_lower(
        [1, 1], [1, 1], 2
    )
