"""NCNES, CEM and the genetic operators as optimisers of any function."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dbcem_jax as dj
from dbcem_jax.jax_utils.tree import tree_index
from dbcem_jax.search.ncnes import Gaussians, compute_distances


def run_search(search, params, objective, generations):
    def run_generation(state, _):
        state, candidates = search.ask(state)
        return search.tell(state, objective(candidates, state)), None

    return jax.lax.scan(run_generation, search.init(jax.random.key(0), params), length=generations)[
        0
    ]


def test_distance_gradients_match_autodiff():
    random = np.random.default_rng(0)
    means, variances = (
        jnp.array(random.normal(size=(4, 3))),
        jnp.array(random.gamma(2, size=(4, 3))),
    )

    def compute_distance(mean, variance):
        pooled = (variance + variances[1:]) / 2
        spread = jnp.log(pooled / jnp.sqrt(variance * variances[1:])) / 2
        return jnp.sum((mean - means[1:]) ** 2 / (8 * pooled) + spread)

    by_mean, by_variance = jax.grad(compute_distance, (0, 1))(means[0], variances[0])
    chex.assert_trees_all_close(
        [
            part.sum(axis=0)
            for part in compute_distances(means[0], variances[0], Gaussians(means, variances))
        ],
        [
            compute_distance(means[0], variances[0]),
            by_mean * variances[0] ** 0.5,
            by_variance * variances[0],
        ],
        atol=1e-5,
    )


def test_update_matches_article_formulas_in_float64():
    count, size, phi = 6, 4, 0.01
    search = dj.search.NCNES(distributions=3, samples=count, diversity_weight=phi, preset="paper")
    state = search.init(jax.random.key(0), jnp.zeros(size)).replace(generation=jnp.int32(50))
    x = np.float64(search.ask(state)[1]).reshape(3, count, size)
    fitness = -((x - 1) ** 2).sum(axis=-1)
    new = search.tell(state, fitness.ravel()).distribution

    m, v = np.float64(state.distribution.means), np.float64(state.distribution.variances)
    schedule = (np.e - np.exp(50 / 200)) / (np.e - 1)
    for i in range(3):
        w = np.maximum(0, np.log(count / 2 + 1) - np.log(np.argsort(np.argsort(-fitness[i])) + 1))
        u = (w / w.sum() - 1 / count)[:, None]
        a, b = (x[i] - m[i]) / v[i], ((x[i] - m[i]) ** 2 / v[i] ** 2 - 1 / v[i]) / 2
        s, gap = (v[i] + np.delete(v, i, 0)) / 2, m[i] - np.delete(m, i, 0)
        h_m, h_v = (gap / s).sum(0) / 4, (1 / s - gap**2 / (4 * s**2) - 1 / v[i]).sum(0) / 4
        mean_step = schedule * ((u * a).mean(0) + phi * h_m) / (a**2).mean(0)
        variance_rate = schedule * (3 + np.log(size)) / (5 * np.sqrt(size))
        variance_step = variance_rate * ((u * b).mean(0) + phi * h_v) / (b**2).mean(0)
        np.testing.assert_allclose(new.means[i] - m[i], mean_step, atol=1e-5)
        np.testing.assert_allclose(np.log(new.variances[i] / v[i]), variance_step / v[i], atol=1e-5)


@pytest.mark.parametrize("search", [dj.search.NCNES(), dj.search.CEM()], ids=["ncnes", "cem"])
def test_search_maximizes_quadratic_over_pytree(search):
    def compute_quadratic(candidates, _):
        return -((candidates["a"] - 2) ** 2).sum(axis=(1, 2)) - (candidates["b"] + 1) ** 2

    params, fitness = search.best(
        run_search(search, {"a": jnp.zeros((2, 3)), "b": 0}, compute_quadratic, 200)
    )
    np.testing.assert_allclose(params["a"], 2, atol=0.02)
    np.testing.assert_allclose(
        fitness, compute_quadratic(tree_index(params, None), None)[0], atol=1e-6
    )


def test_only_overlapping_distributions_repel_then_attract():
    search = dj.search.NCNES(distributions=3, generations=100)
    means = jnp.array([[-0.25], [0.25], [40]])
    state = search.init(jax.random.key(0), jnp.zeros(1))
    state = state.replace(distribution=Gaussians(means, jnp.ones((3, 1))))
    # η = 0.2 at the smallest step scale, φ = 5 over two others, ∂d/∂m = Δ/4 and d = Δ²/8.
    push = 0.2 * 5 / 2 * 0.5 / 4 * np.exp(-5.5 * 0.5**2 / 8)
    for generation, schedule in ((0, 1), (50, -0.55)):
        told = search.tell(state.replace(generation=jnp.int32(generation)), np.zeros(45))
        moves = (told.distribution.means - means).ravel()
        np.testing.assert_allclose(moves, schedule * push * np.array([-1, 1, 0]), atol=1e-5)


@pytest.mark.parametrize(("preset", "diversity"), [("paper", 1e-2), ("fast", 5), ("fast", 1e4)])
def test_variances_stay_positive_and_finite_for_any_fitness(preset, diversity):
    search = dj.search.NCNES(
        distributions=3, samples=4, generations=1000, diversity_weight=diversity, preset=preset
    )

    def compute_extreme_fitness(candidates, state):
        odd = jax.random.choice(state.key, jnp.array([np.nan, np.inf, -np.inf, 0, 0]), (12,))
        return jnp.where(state.generation % 2, odd, -(candidates**2).sum(axis=1))

    gaussians = run_search(search, jnp.zeros(3), compute_extreme_fitness, 5000).distribution
    chex.assert_tree_all_finite(gaussians)
    assert gaussians.variances.min() > 0


def test_tied_fitness_leaves_distribution_unchanged():
    search = dj.search.NCNES(diversity_weight=0)
    state = search.init(jax.random.key(0), jnp.zeros(3))
    chex.assert_trees_all_close(
        search.tell(state, np.ones(75)).distribution, state.distribution, atol=1e-6
    )
    with pytest.raises(dj.InputError, match="75 fitness values"):
        search.tell(state, np.ones(15))
    with pytest.raises(dj.InputError, match="samples must be at least 2"):
        dj.search.NCNES(samples=1)


@pytest.mark.parametrize("search", [dj.search.NCNES(), dj.search.CEM()], ids=["ncnes", "cem"])
@pytest.mark.parametrize(
    ("dtype", "offset", "convert_fn"),
    [(jnp.bfloat16, 1e3, jnp.float32), (jnp.float32, 1e8, np.float64)],
)
def test_tell_ranks_in_the_precision_that_was_given(search, dtype, offset, convert_fn):
    state = search.init(jax.random.key(0), jnp.zeros(3, dtype))
    fitness = np.random.default_rng(0).permutation(search.size) / 64
    expected, actual = (search.tell(state, convert_fn(fitness + shift)) for shift in (0, offset))
    chex.assert_trees_all_equal(actual.distribution, expected.distribution)
    np.testing.assert_array_equal(search.best(actual)[0], search.ask(state)[1][fitness.argmax()])
