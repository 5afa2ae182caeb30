"""The cross-entropy method, with a diagonal Gaussian."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike

from dbcem_jax.config.fields import setting
from dbcem_jax.search.base import Search, SearchState
from dbcem_jax.search.fitness_shaping import (
    assign_rank_weights,
    compute_log_weights,
    get_elite_count,
)
from dbcem_jax.search.noise import sample_indexed_normal
from dbcem_jax.types import Metrics


class Gaussian(struct.PyTreeNode):
    mean: jax.Array
    variance: jax.Array
    extra_variance: jax.Array
    """ε, which keeps the variance from collapsing."""

    @classmethod
    def create(cls, mean: jax.Array, variance: ArrayLike) -> "Gaussian":
        return cls(mean, jnp.full_like(mean, variance), jnp.asarray(variance, mean.dtype))

    def sample(self, key: jax.Array, count: int, mirrored: bool = False) -> jax.Array:
        indices = jnp.arange((count + 1) // 2 if mirrored else count)
        noise = jax.vmap(sample_indexed_normal, (None, 0, None))(key, indices, self.mean)
        if mirrored:
            noise = jnp.concatenate([noise, -noise])[:count]
        return self.mean + jnp.sqrt(self.variance) * noise

    def refit(
        self,
        candidates: jax.Array,
        fitness: jax.Array,
        final_variance: ArrayLike,
        divide_variance: bool,
    ) -> "Gaussian":
        """Moves to the best half z₁…z_Ke, weighted by λᵢ ∝ ln((Ke + 1)/i).

        ε ← 0.95 ε + 0.05 final_variance
        Σ ← Σᵢ λᵢ (zᵢ - μ)² + ε, the sum divided by max(Ke, 2) with `divide_variance`
        μ ← Σᵢ λᵢ zᵢ

        Undivided, a single elite's gradient steps would accumulate in Σ without bound.
        """
        elite_count = get_elite_count(len(fitness))
        by_rank = jnp.asarray(compute_log_weights(len(fitness), elite_count), self.mean.dtype)
        weights = assign_rank_weights(fitness, by_rank)
        # A candidate with no weight may be NaN.
        offsets = jnp.where(weights[:, None] > 0, candidates - self.mean, 0)
        extra_variance = 0.95 * self.extra_variance + 0.05 * final_variance
        variance = jnp.sum(weights[:, None] * offsets**2, axis=0)
        return Gaussian(
            self.mean + jnp.sum(weights[:, None] * offsets, axis=0),
            variance / (max(elite_count, 2) if divide_variance else 1) + extra_variance,
            extra_variance,
        )

    def summarize(self) -> Metrics:
        """Two parameters of the mean are logged, so that its path can be drawn."""
        return {
            "search_std": jnp.sqrt(self.variance.mean()),
            "weight_0": self.mean[0],
            "weight_1": self.mean[1],
        }


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class CEM(Search[Gaussian]):
    """Refits one diagonal Gaussian to the better half of each generation."""

    samples: int = setting(64, "candidates in a generation", ge=2)
    final_variance: float = setting(0.0, "what the added variance decays to", ge=0)
    divide_variance: bool = setting(False, "divide the elites' variance by their number")

    @property
    def resident_candidate_count(self) -> int:
        return 2 * self.samples

    def init_distribution(self, vector: jax.Array, scale: ArrayLike, key: jax.Array) -> Gaussian:
        return Gaussian.create(vector, scale**2)

    def get_candidate(self, state: SearchState, index: jax.Array) -> jax.Array:
        mean, variance = state.distribution.mean, state.distribution.variance
        return mean + jnp.sqrt(variance) * sample_indexed_normal(state.key, index, mean)

    def get_means(self, distribution: Gaussian) -> jax.Array:
        return distribution.mean[None]

    def summarize(self, distribution: Gaussian) -> Metrics:
        return distribution.summarize()

    def update_distribution(
        self, state: SearchState, fitness: jax.Array, final_variance: ArrayLike | None = None
    ) -> Gaussian:
        final_variance = self.final_variance if final_variance is None else final_variance
        return state.distribution.refit(
            self.get_candidates(state), fitness, final_variance, self.divide_variance
        )
