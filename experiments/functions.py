"""Eight multimodal functions to minimize, in JAX alone, so that the peers can use them too.

They follow the definitions of the BBOB and CEC suites. Each has its minimum, 0, within
[-5, 5] in every dimension. A key draws an instance: its shift, its rotation and its peaks.
"""

import functools

import jax
import jax.numpy as jnp

INITIAL_STD = 2.0
DIMENSIONS = (10, 30, 100)
EVALUATIONS_PER_DIMENSION = 1500


def _make_transform(key, size, rotated=True):
    """Moves rows of points so that a random optimum is at the origin."""
    shift_key, rotation_key = jax.random.split(key)
    shift = jax.random.uniform(shift_key, (size,), minval=-2.5, maxval=2.5)
    if not rotated:
        return lambda x: x - shift
    rotation = jax.random.orthogonal(rotation_key, size)
    return lambda x: (x - shift) @ rotation


def _compute_ripples(z):
    return jnp.sum(20 * jnp.sin(jnp.pi * z) ** 2, axis=-1)


def _compute_bound_penalty(x):
    return jnp.sum(jnp.maximum(jnp.abs(x) - 5, 0) ** 2, axis=-1)


def _sample_signs(key, size):
    return jax.random.rademacher(key, (size,), jnp.float32)


def make_rastrigin(key, size, rotated=False):
    transform_fn = _make_transform(key, size, rotated)
    return lambda x: jnp.sum(transform_fn(x) ** 2, axis=-1) + _compute_ripples(transform_fn(x))


def make_ackley(key, size):
    transform_fn = _make_transform(key, size)

    def evaluate(x):
        z = 32.768 / 5 * transform_fn(x)
        bowl = -20 * jnp.expm1(-0.2 * jnp.sqrt(jnp.mean(z**2, axis=-1)))
        return bowl - jnp.e * jnp.expm1(-_compute_ripples(z) / (10 * size))

    return evaluate


def make_schaffer(key, size):
    """Schaffer's F7."""
    transform_fn = _make_transform(key, size)

    def evaluate(x):
        z = transform_fn(x)
        radii = jnp.hypot(z[..., :-1], z[..., 1:])
        return jnp.mean(jnp.sqrt(radii) * (1 + jnp.sin(50 * radii**0.2) ** 2), axis=-1) ** 2

    return evaluate


def make_lunacek(key, size):
    """Two funnels under Rastrigin's ripples. The worse one is the wider."""
    sign_key, rotation_key = jax.random.split(key)
    signs, rotation = _sample_signs(sign_key, size), jax.random.orthogonal(rotation_key, size)
    steepness = 1 - 1 / (2 * (size + 20) ** 0.5 - 8.2)
    better, worse = 2.5, -(((2.5**2 - 1) / steepness) ** 0.5)

    def evaluate(x):
        z = 2 * signs * x
        first = jnp.sum((z - better) ** 2, axis=-1)
        second = size + steepness * jnp.sum((z - worse) ** 2, axis=-1)
        return (
            jnp.minimum(first, second)
            + _compute_ripples((z - better) @ rotation)
            + 1e4 * _compute_bound_penalty(x)
        )

    return evaluate


def make_schwefel(key, size):
    """The best basin of each dimension is near one bound, and the next best near the other."""
    signs = _sample_signs(key, size)

    def evaluate(x):
        z = 100 * signs * jnp.clip(x, -5, 5)
        return jnp.sum(
            418.9829 - z * jnp.sin(jnp.sqrt(jnp.abs(z))), axis=-1
        ) + 1e3 * _compute_bound_penalty(x)

    return evaluate


def make_gallagher(key, size, peaks, best_condition):
    """Gaussian peaks at random centers, stretched along rotated axes."""
    center_key, rotation_key, condition_key, order_key = jax.random.split(key, 4)
    rotation = jax.random.orthogonal(rotation_key, size)
    centers = jax.random.uniform(center_key, (peaks, size), minval=-4.9, maxval=4.9)
    centers = centers.at[0].multiply(0.8) @ rotation
    heights = jnp.append(10, jnp.linspace(1.1, 9.1, peaks - 1))
    conditions = (1000 ** jax.random.uniform(condition_key, (peaks, 1))).at[0].set(best_condition)
    orders = jnp.tile(jnp.linspace(-0.5, 0.5, size), (peaks, 1))
    stretches = conditions ** jax.random.permutation(order_key, orders, axis=1, independent=True)

    def evaluate(x):
        z = x @ rotation
        squares = z**2 @ stretches.T - 2 * z @ (stretches * centers).T
        squares = jnp.maximum(squares + jnp.sum(stretches * centers**2, axis=1), 0)
        # Far from every peak, float32 would round the slope away.
        log_height = jnp.max(jnp.log(heights / 10) - squares / (2 * size), axis=-1)
        return (10 * jnp.expm1(log_height)) ** 2 - 1e-2 * log_height + _compute_bound_penalty(x)

    return evaluate


ONE_FUNNEL = {
    "Rastrigin": make_rastrigin,
    "Rastrigin, rotated": functools.partial(make_rastrigin, rotated=True),
    "Ackley, rotated": make_ackley,
    "Schaffer F7, rotated": make_schaffer,
}
SEVERAL_FUNNELS = {
    "Lunacek, rotated": make_lunacek,
    "Schwefel": make_schwefel,
    "Gallagher 21, rotated": functools.partial(make_gallagher, peaks=21, best_condition=1000),
    "Gallagher 101, rotated": functools.partial(make_gallagher, peaks=101, best_condition=31.6),
}
FUNCTIONS = ONE_FUNNEL | SEVERAL_FUNNELS


def compute_min_values(minimize, size, seeds):
    """By function, the result for each seed of `minimize(function, start, evaluations, key)`."""

    @jax.jit
    def run_instance(index, seed):
        instance_key, start_key, search_key = jax.random.split(jax.random.key(seed), 3)
        instances = [make(instance_key, size) for make in FUNCTIONS.values()]
        function = functools.partial(jax.lax.switch, index, instances)
        start = jax.random.uniform(start_key, (size,), minval=-4, maxval=4)
        return minimize(function, start, EVALUATIONS_PER_DIMENSION * size, search_key)

    return {
        name: [float(run_instance(i, seed)) for seed in seeds] for i, name in enumerate(FUNCTIONS)
    }
