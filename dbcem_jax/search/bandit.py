"""CERL's upper-confidence-bound bandit."""

import jax
import jax.numpy as jnp
from flax import struct

EXPLORATION_WEIGHT = 0.9
VALUE_LEARNING_RATE = 0.2


class Bandit(struct.PyTreeNode):
    values: jax.Array
    """A running average of each arm's rewards."""
    pull_counts: jax.Array

    def compute_scores(self) -> jax.Array:
        """The values, shifted to start at 0 and scaled to sum to 1, plus an exploration bonus."""
        shifted = self.values - self.values.min()
        counts = jnp.maximum(self.pull_counts, 1)
        bonus = EXPLORATION_WEIGHT * jnp.sqrt(jnp.log(counts.sum() + (len(counts) == 1)) / counts)
        return shifted / jnp.maximum(shifted.sum(), 1e-30) + bonus

    def record_reward(self, arm: jax.Array, reward: jax.Array) -> "Bandit":
        step_size = jnp.where(self.pull_counts[arm] == 0, 1.0, jnp.float32(VALUE_LEARNING_RATE))
        values = self.values.at[arm].add(step_size * (reward - self.values[arm]))
        return Bandit(values, self.pull_counts.at[arm].add(1))
