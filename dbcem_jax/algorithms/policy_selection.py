"""Chooses an evolution strategy's policy by validation episodes, which run beside its samples.

In a deterministic task the best sample is better than any mean, and in a noisy one it was only
lucky. So each generation runs every mean, the incumbent sample, and a challenger: the best actor
of an earlier generation, which stays while its average is the higher. The incumbent is delivered if
a lower confidence bound of its return exceeds the best mean's return.
"""

import jax
import jax.numpy as jnp
import optax
from flax import struct

from dbcem_jax.jax_utils.tree import tree_index
from dbcem_jax.networks.normalization import RunningStatistics
from dbcem_jax.types import Metrics

CONFIDENCE_STDS, AVERAGING_RATE = 2.0, 0.2
# More validations raise no bound, so a challenger wins or loses within this many generations.
MAX_VALIDATION_COUNT = 8


class FlatActor(struct.PyTreeNode):
    vector: jax.Array
    statistics: RunningStatistics
    """Those that it was scored with. Later ones would change its actions."""


class ValidationScores(struct.PyTreeNode):
    mean_returns: jax.Array
    """By distribution, a moving average."""
    sample_returns: jax.Array
    """Of the incumbent and the challenger, the averages of `sample_counts` validations."""
    sample_counts: jax.Array
    noise_variance: jax.Array
    """Of an incumbent's return between generations, a moving average."""

    @property
    def lower_bounds(self) -> jax.Array:
        errors = jnp.sqrt(self.noise_variance / self.sample_counts.clip(1, MAX_VALIDATION_COUNT))
        return self.sample_returns - CONFIDENCE_STDS * errors


class PolicySelection(struct.PyTreeNode):
    incumbent: FlatActor
    challenger: FlatActor
    scores: ValidationScores

    @classmethod
    def create(cls, actor: FlatActor, distribution_count: int) -> "PolicySelection":
        shapes = distribution_count, 2, 2, ()
        return cls(actor, actor, ValidationScores(*(jnp.zeros(s, jnp.float32) for s in shapes)))

    def stack_actors(self, means: FlatActor) -> FlatActor:
        """The actors to validate: the rows of `means`, the incumbent, and the challenger."""
        return jax.tree.map(
            lambda rows, *others: jnp.concatenate([rows, jnp.stack(others)]),
            means,
            self.incumbent,
            self.challenger,
        )

    def record_returns(self, returns: jax.Array, next_challenger: FlatActor) -> "PolicySelection":
        """`returns` are finite, in the order of `stack_actors`."""
        old, counts = self.scores, self.scores.sample_counts + 1
        errors = returns[-2:] - old.sample_returns
        rate = jnp.where(counts[0] > 1, AVERAGING_RATE, 1)
        variance = errors[0] ** 2 * (1 - 1 / counts[0])
        new = ValidationScores(
            old.mean_returns + rate * (returns[:-2] - old.mean_returns),
            old.sample_returns + errors / counts,
            counts,
            old.noise_variance + rate * (variance - old.noise_variance),
        )
        winner = new.lower_bounds.argmax()
        is_undecided = (winner == 0) & (new.sample_returns[1] > new.sample_returns[0])
        sample_returns, sample_counts = (
            jnp.stack([values[winner], jnp.where(is_undecided, values[1], 0)])
            for values in (new.sample_returns, counts)
        )
        return PolicySelection(
            optax.tree.where(winner == 0, self.incumbent, self.challenger),
            optax.tree.where(is_undecided, self.challenger, next_challenger),
            new.replace(sample_returns=sample_returns, sample_counts=sample_counts),
        )

    def summarize(self) -> Metrics:
        return {
            "mean_return": self.scores.mean_returns.max(),
            "incumbent_return": self.scores.sample_returns[0],
            "incumbent_bound": self.scores.lower_bounds[0],
        }

    def get_best_actor(self, means: FlatActor, default_index: jax.Array) -> FlatActor:
        """Before any validation, the mean of `default_index`."""
        scores, is_scored = self.scores, self.scores.sample_counts[0] > 0
        index = jnp.where(is_scored, scores.mean_returns.argmax(), default_index)
        is_better = is_scored & (scores.lower_bounds[0] > scores.mean_returns.max())
        return optax.tree.where(is_better, self.incumbent, tree_index(means, index))
