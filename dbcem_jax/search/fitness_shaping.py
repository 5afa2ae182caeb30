"""Weights that depend only on the rank of a fitness."""

import jax
import jax.numpy as jnp
import numpy as np


def replace_nan_fitness(fitness: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(fitness), -jnp.inf, fitness)


def get_elite_count(population_size: int) -> int:
    return max(population_size // 2, 1)


def compute_log_weights(population_size: int, elite_count: float) -> np.ndarray:
    """wᵢ ∝ max(0, ln((elite_count + 1) / i)) for the ranks i = 1, 2, and so on. They sum to 1."""
    weights = np.maximum(np.log((elite_count + 1) / np.arange(1, population_size + 1)), 0)
    return weights / weights.sum()


def assign_rank_weights(fitness: jax.Array, weights: jax.Array) -> jax.Array:
    """Gives the fittest `weights[0]`, and so on. Ties get their average, and NaN ranks last."""
    cost = -replace_nan_fitness(fitness)
    ordered = jnp.sort(cost)
    # Tied candidates all find the first index of their group.
    indices, groups = jnp.searchsorted(ordered, cost), jnp.searchsorted(ordered, ordered)
    totals = jnp.zeros_like(weights).at[groups].add(weights)
    return totals[indices] / jnp.zeros_like(weights).at[groups].add(1)[indices]
