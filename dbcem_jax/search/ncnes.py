"""Negatively correlated natural evolution strategies (Yang, Yang, Tang and Yao 2021).

λ diagonal Gaussians maximize their expected fitness plus φ times their pairwise Bhattacharyya
distances, by natural gradients.
"""

import dataclasses
import functools
import math
from typing import Any, Literal, NamedTuple, cast

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike

from dbcem_jax.config.algorithms import Fisher, Repulsion
from dbcem_jax.config.fields import get_settings, setting
from dbcem_jax.jax_utils.sharding import NO_AXES, AxisGroup
from dbcem_jax.search.base import Search, SearchState
from dbcem_jax.search.fitness_shaping import assign_rank_weights, compute_log_weights
from dbcem_jax.search.noise import sample_indexed_normal
from dbcem_jax.types import Metrics

# Past the planned budget, the published schedule turns negative.
MIN_LEARNING_RATE_FRACTION = 0.01
VARIANCE_RANGE = (1e-24, 1e24)
# With overlapping repulsion, φ crosses 0 at this progress, and ends at this fraction of itself.
REPULSION_END, FINAL_REPULSION_FRACTION = 0.13, -0.55
# A pair's weight is then exp(-OVERLAP_DECAY × their distance per dimension).
OVERLAP_DECAY = 5.5
MAX_PARAMS_PER_REDUCTION = 2**28

_OPTIONS = ("diversity_weight", "initial_spread", "fisher", "repulsion", "schedule")
_PRESETS = {
    "fast": dict(zip(_OPTIONS, (5.0, 1 / 3, "expected", "overlapping", "budget"), strict=True)),
    "paper": dict(zip(_OPTIONS, (5e-5, 1.0, "sampled", "constant", "decay"), strict=True)),
}
_FROM_PRESET = cast(Any, None)


class Gaussians(struct.PyTreeNode):
    """A row for each distribution."""

    means: jax.Array
    variances: jax.Array


class StepHyperparams(NamedTuple):
    """Of one generation, after the schedule."""

    mean_learning_rate: ArrayLike
    variance_learning_rate: ArrayLike
    diversity_weight: ArrayLike
    progress: jax.Array
    """The fraction of the budget that is spent."""


def compute_utilities(fitness: jax.Array, dtype: Any) -> jax.Array:
    """u = w/Σw - 1/μ, with w = max(0, ln(μ/2 + 1) - ln rank)."""
    count = len(fitness)
    by_rank = compute_log_weights(count, count / 2) - 1 / count
    return assign_rank_weights(fitness, jnp.asarray(by_rank, dtype))


def compute_learning_rate_decay(progress: jax.Array) -> jax.Array:
    """The article's fraction of the initial learning rates."""
    fraction = (math.e - jnp.exp(jnp.minimum(progress, 1))) / (math.e - 1)
    return jnp.maximum(fraction, MIN_LEARNING_RATE_FRACTION)


def compute_distances(
    mean: jax.Array, variance: jax.Array, others: Gaussians
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The Bhattacharyya distance d to each of the others, with σ·∂d/∂m and v·∂d/∂v.

    At this scale float32 does not overflow. The gradients of a distribution's distance to itself
    are zero, so it may be among the `others`.
    """
    pooled = (variance + others.variances) / 2
    gap, ratio = (mean - others.means) / jnp.sqrt(pooled), variance / pooled
    gap = jnp.clip(gap, -1e15, 1e15)
    terms = gap**2 / 8 - jnp.log(ratio * (others.variances / pooled)) / 4
    return terms.sum(axis=1), gap * jnp.sqrt(ratio) / 4, (ratio - ratio * gap**2 / 4 - 1) / 4


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class NCNES(Search[Gaussians]):
    """Several diagonal Gaussians that follow natural gradients and repel each other."""

    distributions: int = setting(5, "λ", ge=1)
    samples: int = setting(15, "μ, the candidates of each distribution", ge=2)
    mirrored: bool = setting(False, "draw them in pairs of opposite noise")
    generations: int = setting(200, "the budget, which the schedules follow", ge=1)
    preset: Literal["fast", "paper"] = setting("fast", "supplies the options below")
    diversity_weight: float = setting(_FROM_PRESET, "φ", ge=0)
    initial_spread: float = setting(_FROM_PRESET, "of the means, in units of scale", ge=0)
    uniform_spread: bool = setting(False, "the means start uniform in that range, not normal")
    fisher: Fisher = setting(_FROM_PRESET, "the Fisher terms' expectations, or their estimates")
    repulsion: Repulsion = setting(
        _FROM_PRESET, "between overlapping Gaussians on a schedule, or between all of them"
    )
    schedule: Literal["budget", "decay"] = setting(
        _FROM_PRESET, "learning rates that fit the budget, or the article's decay"
    )

    def __post_init__(self) -> None:
        preset = _PRESETS[get_settings(NCNES)["preset"].validate(self.preset)]
        vars(self).update(preset | {k: v for k, v in vars(self).items() if v is not None})
        super().__post_init__()

    @property
    def population_shape(self) -> tuple[int, int]:
        return self.distributions, self.samples

    def init_distribution(self, vector: jax.Array, scale: ArrayLike, key: jax.Array) -> Gaussians:
        # The means start apart, because the repulsion between equal distributions is zero.
        uniform_fn = functools.partial(jax.random.uniform, minval=-1)
        sample_fn: Any = uniform_fn if self.uniform_spread else jax.random.normal
        offsets = sample_fn(key, (self.distributions, vector.size), vector.dtype)
        means = vector + self.initial_spread * scale * offsets
        return Gaussians(means, jnp.full_like(offsets, scale**2))

    def get_candidate(self, state: SearchState, index: jax.Array) -> jax.Array:
        row = index // self.samples
        mean, variance = state.distribution.means[row], state.distribution.variances[row]
        return mean + jnp.sqrt(variance) * self._sample_noise(state, index)

    def get_means(self, distribution: Gaussians) -> jax.Array:
        return distribution.means

    def summarize(self, distribution: Gaussians) -> Metrics:
        return {
            "search_std": jnp.sqrt(distribution.variances.mean()),
            "mean_separation": distribution.means.std(axis=0).mean(),
        }

    def update_distribution(
        self,
        state: SearchState,
        fitness: jax.Array,
        hyperparams: StepHyperparams | None = None,
        islands: AxisGroup = NO_AXES,
    ) -> Gaussians:
        # One natural-gradient step of every distribution. Each island updates its shard of them.
        progress = state.generation / self.generations
        step = hyperparams or self.schedule_hyperparams(state, self.generations, progress)

        def update_shard(shard: Gaussians, fitness: jax.Array, indices: jax.Array) -> Gaussians:
            moments = jax.vmap(self._compute_moments, (None, 0, 0))(state, fitness, indices)
            return jax.lax.map(
                lambda row: self._apply_natural_gradient(state.distribution, step, *row),
                (shard.means, shard.variances, moments),
                batch_size=state.vectors_per_batch,  # The distances take λ² vectors.
            )

        indices = jnp.arange(self.size, dtype=jnp.int32).reshape(self.population_shape)
        return islands.shard_rows(
            update_shard, state.distribution, fitness.reshape(self.population_shape), indices
        )

    def schedule_hyperparams(
        self, state: SearchState, generation_count: Any, progress: jax.Array
    ) -> StepHyperparams:
        size, dtype = state.best_vector.size, state.best_vector.dtype
        progress = jnp.minimum(progress, 1).astype(dtype)
        base = (3 + math.log(size)) / (5 * math.sqrt(size))
        if self.schedule == "decay":
            decay = compute_learning_rate_decay(progress)
            return StepHyperparams(decay, base * decay, self.diversity_weight, progress)
        # Small steps average out local minima, so they are as small as the budget allows. The
        # variances' learning rate grows, so that they converge within the budget.
        step_scale = jnp.clip(20 * size / generation_count, 0.25, 6).astype(dtype)
        for_means = 0.4 * step_scale**0.5
        for_variances = jnp.minimum(base * 0.55 * step_scale**0.85 * 5.5**progress, 1.2)
        # Those are on the scale of separable NES, which sums what the article averages.
        return StepHyperparams(
            self.samples * for_means, self.samples * for_variances, self.diversity_weight, progress
        )

    def _apply_natural_gradient(
        self,
        others: Gaussians,
        step: StepHyperparams,
        mean: jax.Array,
        variance: jax.Array,
        moments: list[Any],
    ) -> Gaussians:
        mean_gradient, variance_gradient, *fisher = moments
        distance, mean_repulsion, variance_repulsion = compute_distances(mean, variance, others)
        if self.repulsion == "constant":
            mean_gradient += step.diversity_weight * mean_repulsion.sum(axis=0)
            variance_gradient += 2 * step.diversity_weight * variance_repulsion.sum(axis=0)
        else:
            weights = self._compute_pair_weights(distance / mean.size, step)
            mean_gradient += jnp.sum(weights[:, None] * mean_repulsion, axis=0)
        fisher = [1, 2] if self.fisher == "expected" else fisher
        mean_step = step.mean_learning_rate * mean_gradient / (fisher[0] + 1e-8)
        variance_step = step.variance_learning_rate * 2 * variance_gradient / (fisher[1] + 1e-8)
        # exp(x) for the article's 1 + x keeps variances positive. The clips prevent divergence.
        return Gaussians(
            mean + jnp.sqrt(variance) * jnp.clip(mean_step, -5, 5),
            jnp.clip(variance * jnp.exp(jnp.clip(variance_step, -1, 1)), *VARIANCE_RANGE),
        )

    def _sample_noise(self, state: SearchState, index: jax.Array) -> jax.Array:
        is_mirror = index % self.samples % 2 if self.mirrored else 0
        noise = sample_indexed_normal(state.key, index - is_mirror, state.best_vector)
        return jnp.where(is_mirror, -noise, noise)

    def _compute_moments(
        self, state: SearchState, fitness: jax.Array, indices: jax.Array
    ) -> list[Any]:
        """The means of u·z, u·(z² - 1), z² and (z² - 1)² over one distribution's samples."""
        vector = state.best_vector

        def compute_terms(utility: jax.Array, index: jax.Array) -> list[jax.Array]:
            z = self._sample_noise(state, index)
            scores = jnp.stack([z, z**2 - 1])  # As one array, a CPU sums them three times as fast.
            return [utility * scores, scores**2]

        def add_sample(sums: list[jax.Array], sample: tuple[jax.Array, jax.Array]) -> Any:
            return jax.tree.map(jnp.add, sums, compute_terms(*sample)), None

        # One sample at a time needs no memory, but on an accelerator each costs a kernel launch.
        samples = compute_utilities(fitness, vector.dtype), indices
        zeros = [jnp.zeros((2, vector.size), vector.dtype)] * 2
        if jax.default_backend() == "cpu" or self.size * vector.size > MAX_PARAMS_PER_REDUCTION:
            sums = jax.lax.scan(add_sample, zeros, samples)[0]
        else:
            sums = [terms.sum(axis=0) for terms in jax.vmap(compute_terms)(*samples)]
        return [total / self.samples for pair in sums for total in pair]

    def _compute_pair_weights(self, distance: jax.Array, step: StepHyperparams) -> jax.Array:
        """φ for each pair, which is near 0 unless they overlap.

        At first they repel, and so spread over the basins. Those that still share one then attract,
        which averages their noise as one larger population would.
        """
        schedule = jnp.maximum(1 - step.progress / REPULSION_END, FINAL_REPULSION_FRACTION)
        strength = schedule * step.diversity_weight / self.samples
        strength = jnp.maximum(strength, -2 / step.mean_learning_rate)  # They never cross.
        overlap = jnp.exp(-OVERLAP_DECAY * distance)
        return (strength * overlap / max(self.distributions - 1, 1)).astype(distance.dtype)
