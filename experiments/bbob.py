"""COCO's BBOB suite: 24 functions, each with 51 targets from 1e2 down to 1e-8 above its minimum.

It imports no JAX, so that the peers' environment can use it.
"""

import time

import numpy as np
import scipy.optimize
import scipy.stats

TARGETS = np.logspace(2, -8, 51)
GROUPS = {
    "separable": range(1, 6),
    "moderate": range(6, 10),
    "ill-conditioned": range(10, 15),
    "multimodal": range(15, 20),
    "weak structure": range(20, 25),
}
EVALUATIONS_PER_DIMENSION, BOUNDS, SCALE = 1500, (-5, 5), 2.0


def record_minimum(minimize_fn, function, size, seed):
    """`minimize_fn` takes the objective, a start, the budget and a seed."""
    values, budget = [], EVALUATIONS_PER_DIMENSION * size

    def objective(x):
        values.append(function(x))
        return values[-1]

    minimize_fn(objective, np.random.default_rng([seed, 0]).uniform(-4, 4, size), budget, seed)
    return min(values[:budget])


def count_targets(minimize_fn, size, instances, functions=range(1, 25)):
    """The targets reached, by function and instance, and the processor's seconds in all."""
    import cocoex

    def run_problem(function, instance):
        problem = cocoex.BareProblem("bbob", function, size, instance)
        minimum = record_minimum(minimize_fn, problem, size, 100 * instance + function)
        return int(np.sum(minimum - problem.best_value() <= TARGETS))

    start_time = time.process_time()
    counts = [[run_problem(function, instance) for instance in instances] for function in functions]
    return counts, time.process_time() - start_time


def minimize_standard_functions(minimize_fn, seeds, size=10):
    """The minimums by function and seed. A seed also draws the shift and the rotation."""
    weights = np.logspace(0, 6, size)
    functions = {
        "Rosenbrock": lambda x, _: scipy.optimize.rosen(x),
        "ellipsoid, rotated": lambda _, z: weights @ z**2,
        "Rastrigin, rotated": lambda _, z: np.sum(z**2 + 20 * np.sin(np.pi * z) ** 2),
    }

    def run_problem(function, seed):
        random = np.random.default_rng([seed, 1])
        rotation = scipy.stats.ortho_group.rvs(size, random_state=random)
        shift = random.uniform(-2.5, 2.5, size)
        return record_minimum(
            minimize_fn, lambda x: function(x, rotation @ (x - shift)), size, seed
        )

    return {name: [run_problem(f, seed) for seed in seeds] for name, f in functions.items()}
