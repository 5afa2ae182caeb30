"""The Gaussian and the actor buffer, against worked examples."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dbcem_jax.search.cem import Gaussian

CANDIDATES = jnp.array([[1.0, 0.0], [3.0, 2.0], [-5.0, 9.0], [2.0, -2.0]])

START = Gaussian.create(jnp.array([1.0, 1.0]), 1e-3)


@pytest.mark.parametrize(("divide", "divisor"), [(True, 2), (False, 1)])
def test_refit_matches_worked_example(divide, divisor):
    new = START.refit(CANDIDATES, jnp.array([5.0, 7.0, -1.0, 0.0]), 1e-5, divide)
    first, second = 0.7304227, 0.2695773  # ln 3 and ln 1.5, over their sum.
    np.testing.assert_allclose(new.mean, [3 * first + second, 2 * first], rtol=1e-6)
    np.testing.assert_allclose(new.extra_variance, 9.505e-4, rtol=1e-6)
    np.testing.assert_allclose(new.variance, np.array([4 * first, 1]) / divisor + 9.505e-4, 1e-6)


@pytest.mark.parametrize("value", [3.0, -np.inf, np.nan])
def test_refit_weights_tied_candidates_equally(value):
    new = START.refit(CANDIDATES, jnp.full(4, value), 1e-5, True)
    np.testing.assert_allclose(new.mean, CANDIDATES.mean(axis=0), rtol=1e-6)
    assert np.isfinite(new.variance).all()


def test_refit_is_invariant_to_candidate_order():
    random = np.random.default_rng(0)
    for _ in range(20):
        fitness, order = random.choice([0.0, 1.0, 2.0, np.nan], 4), random.permutation(4)
        one = START.refit(CANDIDATES, fitness, 0, True)
        other = START.refit(CANDIDATES[order], fitness[order], 0, True)
        np.testing.assert_allclose(one.mean, other.mean, atol=1e-6)


def test_refit_ignores_nan_candidate():
    fitness = jnp.array([5.0, 7.0, np.nan, 0.0])
    new = START.refit(CANDIDATES.at[2].set(np.nan), fitness, 0, True)
    clean = START.refit(CANDIDATES, fitness.at[2].set(-1), 0, True)
    np.testing.assert_array_equal(new.variance, clean.variance)


def test_samples_match_mean_and_variance():
    gaussian = START.replace(variance=jnp.array([4.0, 0.01]))
    samples = gaussian.sample(jax.random.key(0), 10_000, mirrored=True)
    np.testing.assert_allclose(samples.mean(axis=0), [1, 1], atol=1e-5)
    np.testing.assert_allclose(samples.var(axis=0), [4, 0.01], rtol=0.06)


def test_variance_stays_bounded_with_one_elite_that_takes_gradient_steps():
    def refit(gaussian, key):
        gaussian = gaussian.refit(gaussian.sample(key, 2) + 0.01, jnp.array([1.0, 0]), 0.0, True)
        return gaussian, gaussian.variance.mean()

    keys = jax.random.split(jax.random.key(0), 400)
    variances = jax.lax.scan(refit, Gaussian.create(jnp.zeros(1000), 1e-4), keys)[1]
    # The fixed point of v = (v + 0.01²) / 2.
    assert np.median(variances[200:]) == pytest.approx(1e-4, rel=0.3)
