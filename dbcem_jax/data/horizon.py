"""Raises the discount while the policy gives up late rewards for early ones.

A discounted objective weights the start of an episode most. If the rewards there exceed those of
the whole episode, it overrates the policy, and the horizon 1 / (1 - discount) is too short. If
they fall short, the horizon returns toward its initial value, where learning is faster.
"""

import jax
import jax.numpy as jnp
from flax import struct

from dbcem_jax.data.segment import Rollout

EARLY_FRACTION = 0.1
"""Of the time limit: the time constant of the weights that define the early rewards."""
TOLERATED_GAPS = (-0.15, 0.3)
"""In standard deviations of the reward. A gap between them changes nothing."""
AVERAGING_STEPS = 10_000
GROWTH_STEPS = 4_000
"""In so many steps, a gap of 1 beyond those multiplies the horizon by e."""
MAX_HORIZON_IN_EPISODES = 2


class HorizonState(struct.PyTreeNode):
    weights: jax.Array
    """Decayed totals: of all steps' weights, and of the early steps'."""
    means: jax.Array
    """The mean reward under each of those."""
    variance: jax.Array
    log_growth: jax.Array

    @classmethod
    def empty(cls) -> "HorizonState":
        zeros = jnp.zeros(2, jnp.float32)
        return cls(zeros, zeros, jnp.float32(0), jnp.float32(0))

    def add(self, rollout: Rollout, initial_discount: jax.Array, time_limit: int) -> "HorizonState":
        valid, step_count = rollout.segment.valid.ravel(), jnp.float32(rollout.env_steps)
        rewards = jnp.where(valid, rollout.segment.reward.ravel(), 0)
        times = rollout.episode_steps.ravel().astype(jnp.float32)
        new = jnp.stack([valid, valid * jnp.exp(-times / (EARLY_FRACTION * time_limit))])
        old = self.weights * jnp.exp(-step_count / AVERAGING_STEPS)
        weights = jnp.maximum(old + new.sum(axis=1), 1e-30)
        means = self.means + jnp.sum(new * (rewards - self.means[:, None]), axis=1) / weights
        squares = old[0] * (self.variance + (means[0] - self.means[0]) ** 2)
        variance = (squares + jnp.sum(valid * (rewards - means[0]) ** 2)) / weights[0]

        # The second term keeps rounding errors of a constant reward from counting as a gap.
        gap = (means[1] - means[0]) / (jnp.sqrt(variance) + 1e-4 * jnp.abs(means[0]) + 1e-30)
        excess = jnp.clip(gap - jnp.clip(gap, *TOLERATED_GAPS), -1, 1)
        max_growth = jnp.maximum(MAX_HORIZON_IN_EPISODES * time_limit * (1 - initial_discount), 1)
        log_growth = self.log_growth + excess * step_count / GROWTH_STEPS
        return HorizonState(weights, means, variance, jnp.clip(log_growth, 0, jnp.log(max_growth)))

    def get_discount(self, initial_discount: jax.Array) -> jax.Array:
        return initial_discount - (1 - initial_discount) * jnp.expm1(-self.log_growth)
