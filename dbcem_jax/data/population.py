"""Runs whole episodes for a population of actors, in batches that devices divide."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct

from dbcem_jax.data.episodes import run_episodes
from dbcem_jax.envs.base import Env
from dbcem_jax.jax_utils.sharding import AxisGroup
from dbcem_jax.networks.normalization import RunningStatistics
from dbcem_jax.networks.policy import ActorModel, Policy


class EpisodeStatistics(struct.PyTreeNode):
    """All that a batch of actors reports of its episodes."""

    returns: jax.Array
    """By actor, the mean."""
    nonfinite_counts: jax.Array
    """By actor."""
    env_steps: jax.Array
    observations: RunningStatistics | None


@dataclasses.dataclass(frozen=True)
class PopulationEvaluator:
    env: Env
    actor: ActorModel
    episode_range: tuple[int, int]
    """Each batch draws its number of episodes per actor from this inclusive range."""
    batch_size: int
    devices: AxisGroup
    is_assignment_fixed: bool
    shares_episodes: bool
    """Whether all actors get the same keys, so that luck cancels out of their ranks."""

    def evaluate(
        self,
        policy_fn: Callable[[jax.Array], Policy],
        population_size: int,
        statistics: RunningStatistics,
        key: jax.Array,
    ) -> tuple[EpisodeStatistics, RunningStatistics]:
        """Runs every candidate. Only the results pass between devices.

        Args:
            policy_fn: Maps an index to a candidate, so that they are never all held.
            population_size: The first candidates run again to fill the last batch.
            statistics: Of the observations so far.
            key: PRNG key.

        Returns:
            The results with a row for each batch, and `statistics` with their observations added.
        """

        def run_batch(batch: jax.Array) -> EpisodeStatistics:
            indices = batch * self.batch_size + jnp.arange(self.batch_size, dtype=jnp.int32)
            indices %= population_size
            # A single large network is faster outside `vmap`.
            policy = policy_fn(indices[0]) if self.batch_size == 1 else jax.vmap(policy_fn)(indices)
            batch_key = key if self.shares_episodes else jax.random.fold_in(key, batch)
            return self._run_episodes(policy, batch_key)

        batch_count = -(-population_size // self.batch_size)
        results = self.devices.map(run_batch, batch_count, self.is_assignment_fixed)
        if results.observations is None:
            return results, statistics
        merged = jax.lax.scan(lambda a, b: (a.merge(b), None), statistics, results.observations)[0]
        return results, merged

    def _run_episodes(self, policy: Policy, key: jax.Array) -> EpisodeStatistics:
        size, (low, high) = self.batch_size, self.episode_range
        count_key, reset_key = jax.random.split(key)
        count = jax.random.randint(count_key, (), low, high + 1, jnp.int32)
        apply_fn = policy.apply if size == 1 else policy.apply_per_actor

        def add_episodes(index: jax.Array, total: EpisodeStatistics) -> EpisodeStatistics:
            keys = jax.random.split(jax.random.fold_in(reset_key, index), size)
            episodes = run_episodes(
                self.env,
                lambda observations, _: policy.squash(apply_fn(observations)),
                keys[:1].repeat(size, axis=0) if self.shares_episodes else keys,
                track_observations=total.observations is not None,
            )
            observations = total.observations
            if observations and episodes.observation_statistics:
                observations = observations.merge(episodes.observation_statistics.merge_rows())
            return EpisodeStatistics(
                total.returns + episodes.returns * (1 / count).astype(jnp.float32),
                total.nonfinite_counts + episodes.is_nonfinite,
                total.env_steps + episodes.env_steps,
                observations,
            )

        empty = RunningStatistics.empty(self.env.spaces.observation_size)
        zeros = jnp.zeros(size, jnp.float32), jnp.zeros(size, jnp.int32), jnp.int32(0)
        initial = EpisodeStatistics(*zeros, empty if self.actor.normalize_observations else None)
        return jax.lax.fori_loop(jnp.int32(0), count, add_episodes, initial)
