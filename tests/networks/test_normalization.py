import numpy as np
import pytest

from dbcem_jax.networks.normalization import RunningStatistics


def test_statistics_match_numpy_and_constant_normalizes_to_zero():
    random = np.random.default_rng(0)
    rows = np.float32(random.normal([0, 5000, 1234.567], [1e-3, 300, 0], (5, 200, 3)))
    valid = random.random((5, 200)) < np.array([[0.0], [0.9], [0.1], [0.0], [1.0]])
    statistics = RunningStatistics.empty(3)
    for batch, mask in zip(rows, valid, strict=True):
        statistics = statistics.add(batch, mask)
    kept = np.float64(rows[valid])
    np.testing.assert_allclose(statistics.mean, kept.mean(axis=0), rtol=1e-4)
    np.testing.assert_allclose(statistics.variance, kept.var(axis=0), rtol=1e-4)
    assert not statistics.normalize(rows)[..., 2].any()


@pytest.mark.parametrize("constant", [0.0, 7.0, -1e6])
def test_constant_input_is_ignored_and_tiny_variation_is_not(constant):
    rows = np.float32(np.random.default_rng(0).normal([constant, 0], [0, 1e-12], (1000, 2)))
    statistics = RunningStatistics.empty(2).add(rows, np.ones(1000, bool))
    observation = np.float32([constant * 1.001 + 1e-6, 2e-12])
    np.testing.assert_allclose(statistics.normalize(observation), [0, 2], atol=0.15)
    assert abs(statistics.normalize(observation)[0]) < 1e-20
