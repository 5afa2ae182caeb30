"""Bounds, pytree scales and `get_mean`, for every ask/tell optimizer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dbcem_jax as dj
from dbcem_jax.search.bounds import fit_bounds

SEARCHES = [dj.search.NCNES, dj.search.CEM, dj.search.MAES]


def run_search(search, state, objective):
    def run_generation(state, _):
        state, candidates = search.ask(state)
        return search.tell(state, objective(candidates, state.key)), candidates

    return jax.lax.scan(run_generation, state, length=200)


def test_map_stays_within_bounds_and_inverts():
    random = np.random.default_rng(0)
    low = random.normal(size=200) * 10.0 ** random.integers(-3, 3, 200)
    high = low + random.choice([0, 0.01, 1, 100], 200)
    low[::5], high[::7] = -np.inf, np.inf
    bounds, _ = fit_bounds(jnp.float32(low), jnp.float32(high), 1.0)
    points = bounds.apply(random.normal(size=(50, 200)) * 10.0 ** random.integers(-3, 9, (50, 1)))
    assert np.all((points >= bounds.low) & (points <= bounds.high))
    np.testing.assert_allclose(bounds.apply(bounds.invert(points)), points, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("search_type", SEARCHES)
def test_search_finds_optimum_on_and_within_pytree_bounds(search_type):
    # Neither 0.1 nor 0.3 is a float32, and each rounds to the outside.
    low, high = {"a": np.array([-0.1, 1, 5]), "b": None}, {"a": np.array([0.3, 3, 5]), "b": -1}
    search = search_type(bounds=(low, high), scale={"a": jnp.ones(3), "b": 2.0})
    state = search.init(jax.random.key(0), {"a": jnp.zeros(3), "b": 0.0})
    state, candidates = run_search(
        search, state, lambda x, _: -((x["a"] - 2) ** 2).sum(axis=1) - (x["b"] - 2) ** 2
    )
    assert np.all((np.float64(candidates["a"]) >= low["a"]) & (candidates["b"][..., None] <= -1))
    assert np.all(np.float64(candidates["a"]) <= high["a"])
    for params in (search.best(state)[0], search.get_mean(state)):
        np.testing.assert_allclose([*params["a"], params["b"]], [0.3, 2, 5, -1], atol=0.02)


@pytest.mark.parametrize("search_type", SEARCHES)
def test_candidates_have_pytree_scale(search_type):
    search = search_type(samples=400)
    scale = {"a": np.array([1e-3, 1.0]), "b": 1e3}
    candidates = search.ask(search.init(jax.random.key(0), {"a": jnp.zeros(2), "b": 0.0}, scale))[1]
    stds = [*candidates["a"].std(axis=0), candidates["b"].std()]
    np.testing.assert_allclose(stds, [1e-3, 1, 1e3], rtol=0.2)


def test_mean_is_nearer_than_best_under_noise():
    search = dj.search.NCNES()
    state, _ = run_search(
        search,
        search.init(jax.random.key(0), jnp.zeros(10)),
        lambda x, key: 3 * jax.random.normal(key, (75,)) - ((x - 1) ** 2).sum(axis=1),
    )
    errors = [np.sum((x - 1) ** 2) for x in (search.get_mean(state), search.best(state)[0])]
    assert errors[0] < 0.5 * errors[1]


def test_memory_of_bounded_tell_is_independent_of_population():
    def get_temporary_bytes(samples):
        search = dj.search.NCNES(distributions=1, samples=samples, bounds=(-1, 1))
        state = jax.eval_shape(search.init, jax.random.key(0), jnp.zeros(2**18))
        compiled = jax.jit(search.tell).lower(state, jnp.zeros(samples)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert get_temporary_bytes(256) < 1.5 * get_temporary_bytes(16)


def test_jit_distinguishes_optimizers_by_their_bounds():
    @jax.jit(static_argnums=0)
    def get_start(search):
        return search.get_mean(search.init(jax.random.key(0), jnp.zeros(1)))[0]

    starts = [get_start(dj.search.CEM(bounds=(np.array([low]), 9))) for low in (1.0, 2.0)]
    assert starts == pytest.approx([1, 2])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bounds": (1, 0)}, r"element 0 are \(1, 0\)"),
        ({"bounds": (np.nan, 0)}, "contain no finite"),
        ({"bounds": [(0, 1), (2, 3)]}, "pair for each variable"),
        ({"bounds": 5}, r"must be \(low, high\)"),
        ({"bounds": (np.zeros(3), 1)}, r"low must .* float32\[2\]"),
        ({"scale": np.array([1, 0])}, "scale must be above 0"),
        ({"scale": {"x": 1}}, "scale must be a number, or a pytree"),
    ],
)
def test_bad_bounds_and_scales_are_rejected(arguments, message):
    with pytest.raises(dj.InputError, match=message):
        dj.search.CEM().init(jax.random.key(0), jnp.zeros(2), **arguments)
