"""The matrix adaptation evolution strategy (Beyer and Sendhoff 2017), a form of CMA-ES.

It updates a factor of the covariance by natural gradients, so it decomposes no matrix. The worse
half of a generation has negative weights, and the learning rates are Akimoto and Hansen's (2020).
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike

from dbcem_jax.config.fields import setting
from dbcem_jax.search.base import Search, SearchState
from dbcem_jax.search.fitness_shaping import assign_rank_weights
from dbcem_jax.search.noise import sample_indexed_normal
from dbcem_jax.types import Metrics

# A full covariance takes about D² evaluations to learn, and D² operations for each.
MAX_FULL_COVARIANCE_SIZE = 256
_RATE_FACTOR = 1.5
"""On the published learning rates, which are for budgets far above 1,000 D evaluations."""


class FactoredGaussian(struct.PyTreeNode):
    mean: jax.Array
    factor: jax.Array
    """The covariance is factor·factorᵀ. A vector stands for a diagonal matrix."""
    step_path: jax.Array
    """The recent steps in units of the noise, averaged. Its length sets the overall scale."""
    shape_path: jax.Array
    """The same over more generations. Its direction stretches the Gaussian."""

    @property
    def stds(self) -> jax.Array:
        return jnp.linalg.norm(self.factor.reshape(self.mean.size, -1), axis=1)


def apply_factor(factor: jax.Array, noise: jax.Array) -> jax.Array:
    return noise * factor if factor.ndim == 1 else jnp.matmul(noise, factor.T, precision="highest")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class MAES(Search[FactoredGaussian]):
    """One Gaussian that learns a full covariance, or a diagonal one above 256 parameters."""

    samples: int = setting(16, "candidates in a generation", ge=4)

    def init_distribution(
        self, vector: jax.Array, scale: ArrayLike, key: jax.Array
    ) -> FactoredGaussian:
        stds, zeros = jnp.full_like(vector, scale), jnp.zeros_like(vector)
        is_full = vector.size <= MAX_FULL_COVARIANCE_SIZE
        return FactoredGaussian(vector, jnp.diag(stds) if is_full else stds, zeros, zeros)

    def get_candidate(self, state: SearchState, index: jax.Array) -> jax.Array:
        mean, factor = state.distribution.mean, state.distribution.factor
        return mean + apply_factor(factor, sample_indexed_normal(state.key, index, mean))

    def get_means(self, distribution: FactoredGaussian) -> jax.Array:
        return distribution.mean[None]

    def summarize(self, distribution: FactoredGaussian) -> Metrics:
        return {"search_std": jnp.sqrt(jnp.mean(distribution.stds**2))}

    @jax.default_matmul_precision("highest")
    def update_distribution(self, state: SearchState, fitness: jax.Array) -> FactoredGaussian:
        old: FactoredGaussian = state.distribution
        size, count, dtype = old.mean.size, self.samples, old.mean.dtype
        noise = jax.vmap(sample_indexed_normal, (None, 0, None))(
            state.key, jnp.arange(count), old.mean
        )
        raw = np.log((count + 1) / 2) - np.log(np.arange(1, count + 1))
        better, worse = (side / side.sum() for side in (raw.clip(min=0), raw.clip(max=0)))
        mass, worse_mass = (float(1 / np.sum(side**2)) for side in (better, worse))
        better_weights, worse_weights = (
            assign_rank_weights(fitness, jnp.asarray(side, dtype)) for side in (better, worse)
        )
        step = better_weights @ noise

        def update_path(path: jax.Array, rate: float) -> jax.Array:
            return (1 - rate) * path + math.sqrt(rate * (2 - rate) * mass) * step

        is_full = old.factor.ndim == 2
        entries_per_row = (size + 1) / 2 if is_full else 1
        for_path = _RATE_FACTOR / (2 * (entries_per_row + 1) * (size + 1) ** 0.75 + mass / 2)
        ratio = mass + 1 / mass - 2 + count / (2 * count + 10)
        for_samples = min(ratio * for_path, 1 - for_path)
        step_rate = (mass + 2) / (size + mass + 5)
        step_path = update_path(old.step_path, step_rate)
        shape_path = update_path(old.shape_path, math.sqrt(mass * for_path) / 2)
        # A long step would stretch the Gaussian for many generations, while the scale catches up.
        is_long = step_path @ step_path > size * (2 + 4 / (size + 1))
        shape_path = jnp.where(is_long, old.shape_path, shape_path)

        # At unit length, no sample with a negative weight can make the factor singular.
        unit_scales = size / jnp.sum(noise**2, axis=1)
        negative = min(1 + for_path / for_samples, 1 + 2 * worse_mass / (mass + 2))
        rows = jnp.vstack([noise, shape_path])
        weights = for_samples * (better_weights - negative * worse_weights * unit_scales)
        weights = jnp.append(weights, for_path)
        decay = for_path + for_samples * (1 - negative)
        if is_full:
            factor = (1 - decay / 2) * old.factor + (old.factor @ rows.T * weights / 2) @ rows
        else:
            factor = old.factor * jnp.exp((weights @ rows**2 - decay) / 2)

        damping = 1 + step_rate + 2 * max(math.sqrt((mass - 1) / (size + 1)) - 1, 0)
        expected_length = math.sqrt(size) * (1 - 1 / (4 * size) + 1 / (21 * size**2))
        length_error = jnp.linalg.norm(step_path) / expected_length - 1
        log_change = _RATE_FACTOR * step_rate / damping * length_error
        mean = old.mean + apply_factor(old.factor, step)
        return FactoredGaussian(mean, factor * jnp.exp(log_change), step_path, shape_path)
