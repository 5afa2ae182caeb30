"""Rescales rewards so that Q values are near 10, without changing the optimal policy."""

import jax
import jax.numpy as jnp
from flax import struct

from dbcem_jax.data.replay import Transitions
from dbcem_jax.data.segment import Segment
from dbcem_jax.networks.normalization import RunningStatistics

# The value of earning rewards of the mean magnitude forever.
TYPICAL_VALUE = 10.0

# The part of the mean reward beyond this many standard deviations is an offset.
MAX_MEAN_IN_STDS = 3.0


class RewardStatistics(struct.PyTreeNode):
    magnitude: RunningStatistics
    outcome: RunningStatistics
    """Of the reward and the termination flag."""

    @classmethod
    def empty(cls) -> "RewardStatistics":
        return cls(RunningStatistics.empty(1), RunningStatistics.empty(2))

    def add(self, segment: Segment) -> "RewardStatistics":
        outcomes = jnp.stack([segment.reward, segment.terminated], axis=-1)
        return RewardStatistics(
            self.magnitude.add(jnp.abs(segment.reward), segment.valid),
            self.outcome.add(outcomes, segment.valid),
        )

    @property
    def is_informative(self) -> jax.Array:
        """Whether any two steps have differed in their reward or their termination."""
        return jnp.any(self.outcome.variance > 0) & (self.outcome.count > 0)

    @property
    def has_terminations(self) -> jax.Array:
        return self.outcome.mean[1] > 0

    def rescale(self, batch: Transitions, discount: jax.Array, time_limit: int) -> Transitions:
        """Maps Q to scale · (Q - offset / (1 - discount)), which keeps the order of actions.

        A termination forfeits the offset of every later step. So terminations count towards the
        standard deviation, and most tasks that have them get no offset.
        """
        mean, hazard = self.outcome.mean
        lifetime = 1 / jnp.maximum(1 - discount, 1e-6)
        std = jnp.hypot(jnp.sqrt(self.outcome.variance[0]), jnp.sqrt(hazard) * mean * lifetime)
        offset = mean - jnp.clip(mean, -MAX_MEAN_IN_STDS * std, MAX_MEAN_IN_STDS * std)
        steps = jnp.arange(batch.rewards.shape[-1], dtype=jnp.float32)
        is_last = steps == batch.horizon[..., None] - 1
        forfeited = is_last * (1 - batch.continues[..., None]) * discount * lifetime
        rewards = batch.rewards - offset * ((steps < batch.horizon[..., None]) + forfeited)

        magnitude = jnp.where(offset == 0, self.magnitude.mean[0], MAX_MEAN_IN_STDS * std)
        horizon = 1 / jnp.maximum(1 - discount, 1 / time_limit)
        scale = TYPICAL_VALUE / horizon / jnp.where(magnitude > 0, magnitude, 1)
        return batch.replace(rewards=rewards * scale)
