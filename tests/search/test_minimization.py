import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.stats

import dbcem_jax as dj

ROTATION = scipy.stats.ortho_group.rvs(10, random_state=0)
AXIS_WEIGHTS = np.logspace(0, 6, 10)


def compute_ellipsoid(x):
    return AXIS_WEIGHTS @ (ROTATION @ (x - 1)) ** 2


def compute_rastrigin(x):
    z = ROTATION @ (x - 1.3)
    return np.sum(z**2 + 20 * np.sin(np.pi * z) ** 2)


@pytest.mark.parametrize(
    ("objective", "limit"),
    [
        (scipy.optimize.rosen, 1e-6),
        (compute_ellipsoid, 1e-6),
        (lambda x: np.float32(compute_ellipsoid(x)), 1e-6),
        (lambda x: 1e-30 * np.sqrt(compute_ellipsoid(x)), 1e-33),
        (compute_rastrigin, 3),
    ],
    ids=["rosenbrock", "ellipsoid", "float32", "tiny-cone", "rastrigin"],
)
def test_minimize_solves_standard_functions_in_10_dimensions(objective, limit):
    result = dj.search.minimize(objective, np.zeros(10), budget=15_000, bounds=(-5, 5))
    assert result.fun == objective(result.x) < limit


@pytest.mark.parametrize("unit", [1, 1e-12])
def test_curve_fit_needs_no_scale(unit):
    times = np.linspace(0, 5e-3, 60) * unit

    def compute_curve(p):
        return p[0] * np.exp(np.minimum(-times / p[1], 50)) + p[2]

    expected = np.array([2e5, 1e-3 * unit, 300])
    result = dj.search.minimize(
        lambda p: np.sum((compute_curve(p) - compute_curve(expected)) ** 2),
        [1e5, 2e-3 * unit, 0],
        budget=600,
        bounds=tuple(np.transpose([(0, None), (None, None), (None, 1e3)])),
    )
    np.testing.assert_allclose(result.x, expected, rtol=1e-3)


def test_maes_learns_inverse_hessian():
    search = dj.search.MAES()

    def run_generation(state, _):
        state, x = search.ask(state)
        return search.tell(state, -((x @ ROTATION.T) ** 2) @ AXIS_WEIGHTS), None

    state = jax.lax.scan(run_generation, search.init(jax.random.key(0), jnp.ones(10)), length=400)[
        0
    ]
    factor = np.sqrt(AXIS_WEIGHTS)[:, None] * ROTATION @ np.float64(state.distribution.factor)
    assert np.linalg.cond(factor) < 5  # It starts at 1,000.


@pytest.mark.parametrize(
    "budget", [1, 7, 40, 500, 15_000, pytest.param(60_000, marks=pytest.mark.slow)]
)
def test_candidates_respect_budget_and_bounds(budget):
    candidates = []

    def objective(x):
        candidates.append(x.copy())
        value = np.abs(x - 3).sum() if x[0] < 0.9 else np.nan
        x[:] = 99
        return value

    low, high = np.array([0] * 9 + [0.1]), np.array([1] * 9 + [0.1])
    result = dj.search.minimize(objective, [-1] * 10, budget=budget, bounds=(low, high))
    assert result.nfev == len(candidates) <= budget
    assert np.all((low <= candidates) & (candidates <= high))
    assert result.fun == min(np.abs(x - 3).sum() for x in candidates if x[0] < 0.9)
    assert budget < 15_000 or result.fun == pytest.approx(2.1 + 8 * 2 + 2.9, abs=1e-5)


def test_vectorized_pytree_objective_gives_same_result_and_keeps_jax_settings():
    def objective(x):
        assert not jax.config.jax_enable_x64
        return np.abs(x["a"] - 2).sum(axis=(-1, -2)) + (x["b"] + 1) ** 2

    x0 = {"a": jnp.zeros((3, 3)), "b": 0}
    one, many = (dj.search.minimize(objective, x0, vectorized=flag) for flag in (False, True))
    np.testing.assert_equal(dict(one), dict(many))
    np.testing.assert_allclose([*one.x["a"].ravel(), one.x["b"]], [2] * 9 + [-1], atol=1e-3)


@pytest.mark.parametrize("args", [(3.0,), 3.0])
def test_args_reach_objective_as_in_scipy(args):
    result = dj.search.minimize(lambda x, center: (x - center) ** 2, 0.0, args=args, budget=30)
    assert result.success
    assert result.x == pytest.approx(3, abs=1e-4)


def test_scipy_bounds_are_accepted():
    result = dj.search.minimize(
        np.sum, [0, 0], bounds=scipy.optimize.Bounds([-1, -2], 1), budget=20
    )
    np.testing.assert_allclose(result.x, [-1, -2])


def test_minimize_scales_to_many_dimensions():
    weights = np.logspace(0, 2, 300)
    result = dj.search.minimize(
        lambda x: (x - 1) ** 2 @ weights, np.zeros(300), budget=60_000, vectorized=True
    )
    assert result.fun < 1e-6


@pytest.mark.parametrize(
    ("objective", "x0", "arguments", "error", "message"),
    [
        (np.square, [0, 0], {}, dj.InputError, r"shape \(2,\), expected one real"),
        (lambda x: None, 0, {}, dj.InputError, "returned None"),
        (np.sum, [0, 0], {"vectorized": True}, dj.InputError, "has length 2"),
        (np.sum, [np.nan], {}, dj.InputError, "x0 must hold finite"),
        (np.sum, [], {}, dj.InputError, "at least one"),
        (np.sum, 0, {"budget": 0}, dj.InputError, "budget must be at least 1"),
        (lambda x: np.nan, 0, {"budget": 3}, dj.RunError, "NaN or infinity for all"),
    ],
)
def test_bad_input_is_rejected(objective, x0, arguments, error, message):
    with pytest.raises(error, match=message):
        dj.search.minimize(objective, x0, **arguments)
