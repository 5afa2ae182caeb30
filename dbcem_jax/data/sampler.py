"""Samples the replay buffer in the form that learners train on."""

import dataclasses
from collections.abc import Callable

import jax

from dbcem_jax.data.replay import ReplayBufferState, Transitions
from dbcem_jax.data.reward_scaling import RewardStatistics
from dbcem_jax.networks.normalization import RunningStatistics


@dataclasses.dataclass(frozen=True)
class ReplaySampler:
    """A read-only view of the replay buffer and its statistics."""

    replay: ReplayBufferState
    observation_statistics: RunningStatistics | None
    """None if observations are not normalized."""
    reward_statistics: RewardStatistics | None
    """None if rewards are not scaled."""
    time_limit: int
    recency: float = 1.0

    def make_sample_fn(self, discount: jax.Array) -> Callable[[jax.Array, int], Transitions]:
        """Makes the `sample_fn` of `Learner.train`.

        Args:
            discount: The learner's, which sets the scale of the rewards.

        Returns:
            A function from a PRNG key and a batch size to normalized transitions.
        """

        def sample(key: jax.Array, batch_size: int) -> Transitions:
            batch = self.replay.sample(key, batch_size, self.recency)
            if self.reward_statistics is not None:
                batch = self.reward_statistics.rescale(batch, discount, self.time_limit)
            return batch.replace(
                observation=self.normalize(batch.observation),
                next_observation=self.normalize(batch.next_observation),
            )

        return sample

    def normalize(self, observations: jax.Array) -> jax.Array:
        statistics = self.observation_statistics
        return observations if statistics is None else statistics.normalize(observations)
