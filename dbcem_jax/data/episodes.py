"""Runs a batch of whole episodes in one compiled loop."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from dbcem_jax.data.segment import Rollout, Segment, average_episode_metrics
from dbcem_jax.envs.base import Env
from dbcem_jax.envs.vector import is_finite, step_batch
from dbcem_jax.jax_utils.control_flow import any_in_batch
from dbcem_jax.jax_utils.sharding import NO_AXES, AxisGroup
from dbcem_jax.jax_utils.summation import add_compensated
from dbcem_jax.networks.normalization import RunningStatistics
from dbcem_jax.networks.policy import Policy
from dbcem_jax.types import Metrics


class Trajectory(struct.PyTreeNode):
    """By episode and then by time. Entries past an episode's length are arbitrary."""

    observations: jax.Array
    """Flat and raw. One more than the actions: each episode ends with its final observation."""
    actions: jax.Array
    """In [-1, 1]."""
    rewards: jax.Array


class Episodes(struct.PyTreeNode):
    """The results of `run_episodes`, with a row for each episode."""

    returns: jax.Array
    lengths: jax.Array
    """The number of finite steps."""
    terminated: jax.Array
    is_nonfinite: jax.Array
    """Whether the episode ended on a step with a non-finite value."""
    min_rewards: jax.Array
    """Of each episode, and at most 0."""
    steps: Trajectory | None
    metrics: Metrics
    """The environment's own, at each episode's last finite step. NaN where it gave none."""
    observation_statistics: RunningStatistics | None = None
    """Of the observations that were acted on."""

    @property
    def fitness(self) -> jax.Array:
        """The returns, or minus infinity where a step was non-finite."""
        return jnp.where(self.is_nonfinite, -jnp.inf, self.returns)

    @property
    def valid_mask(self) -> jax.Array:
        """Which entries of `steps` are real, by episode and then by time."""
        assert self.steps is not None
        return jnp.arange(self.steps.rewards.shape[1]) < self.lengths[:, None]

    @property
    def env_steps(self) -> jax.Array:
        """The total over the episodes."""
        return jnp.sum(self.lengths + self.is_nonfinite, dtype=jnp.int32)

    @property
    def nonfinite_count(self) -> jax.Array:
        return self.is_nonfinite.sum(dtype=jnp.int32)

    def compute_scores(self, time_limit: int) -> jax.Array:
        """The returns, lowered so that ending on a non-finite value never gains anything.

        Such an episode gets the lowest reward of any episode for its remaining steps, and at most
        the lowest finite episode's return.
        """
        padded = self.returns + (time_limit - self.lengths) * self.min_rewards.min()
        worst = self.returns.min(where=~self.is_nonfinite, initial=jnp.inf)
        return jnp.where(self.is_nonfinite, jnp.minimum(padded, worst), self.returns)

    def to_rollout(self) -> Rollout:
        """The episodes as one padded segment, with an environment and an actor for each."""
        assert self.steps is not None
        is_last = jnp.arange(self.steps.rewards.shape[1]) == self.lengths[:, None] - 1
        by_episode = Segment(
            self.steps.observations[:, :-1],
            self.steps.actions,
            self.steps.rewards,
            self.steps.observations[:, 1:],
            is_last & self.terminated[:, None],
            is_last & ~self.terminated[:, None],
            self.valid_mask,
        )
        segment = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), by_episode)
        steps = jnp.indices(segment.valid.shape, jnp.int32)[0]
        metrics = average_episode_metrics(self.metrics, ~self.is_nonfinite)
        return Rollout(
            segment,
            steps,
            self.returns,
            self.fitness,
            self.env_steps,
            self.nonfinite_count,
            metrics,
        )


def run_episodes(
    env: Env,
    action_fn: Callable[[jax.Array, jax.Array], jax.Array],
    keys: jax.Array,
    record: bool = False,
    track_observations: bool = False,
) -> Episodes:
    """Runs one episode for each key, as a batch. Finished episodes cost no physics.

    Args:
        env: The environment.
        action_fn: Maps the batch's flat observations and the step's index to actions in [-1, 1],
            or to a score for each discrete action.
        keys: PRNG keys, for the resets.
        record: Whether to keep each step.
        track_observations: Whether to keep `observation_statistics`, which needs no `record`.

    Returns:
        The episodes.
    """
    count, spaces = len(keys), env.spaces
    env_states, observations = jax.vmap(env.reset)(keys)
    observations = spaces.flatten(observations)
    steps = None
    if record:
        steps = Trajectory(
            jnp.repeat(observations[:, None], env.time_limit + 1, axis=1),
            jnp.zeros((count, env.time_limit, spaces.actions.size), jnp.float32),
            jnp.zeros((count, env.time_limit), jnp.float32),
        )
    finite = is_finite(observations)
    episodes = Episodes(
        jnp.zeros(count, jnp.float32),
        jnp.zeros(count, jnp.int32),
        finite & False,
        ~finite,
        jnp.zeros(count, jnp.float32),
        steps,
        dict.fromkeys(env.metric_names, jnp.full(count, jnp.nan, jnp.float32)),
    )
    zeros = jnp.zeros_like(observations)
    if track_observations:
        statistics = RunningStatistics(episodes.returns, zeros, zeros)
        episodes = episodes.replace(observation_statistics=statistics)

    def step(carry: Any) -> Any:
        time, active, env_states, observations, return_errors, episodes = carry
        actions = action_fn(observations, time)
        env_states, timestep, valid = step_batch(env, env_states, actions, active)
        steps = episodes.steps
        if steps is not None:
            steps = Trajectory(
                _write_step(steps.observations, timestep.observation, time + 1),
                _write_step(steps.actions, actions, time),
                _write_step(steps.rewards, timestep.reward, time),
            )
        statistics = episodes.observation_statistics
        if statistics is not None:
            rows = jnp.where(valid[:, None], observations, 0)
            added = RunningStatistics(valid.astype(jnp.float32), rows, zeros)
            statistics = jax.vmap(RunningStatistics.merge)(statistics, added)
        rewards = jnp.where(valid, timestep.reward, 0)
        returns, return_errors = add_compensated(episodes.returns, return_errors, rewards)
        episodes = Episodes(
            returns,
            episodes.lengths + valid,
            episodes.terminated | (valid & timestep.terminated),
            episodes.is_nonfinite | (active & ~valid),
            jnp.minimum(episodes.min_rewards, jnp.where(valid, timestep.reward, 0)),
            steps,
            {k: jnp.where(valid, timestep.metrics[k], v) for k, v in episodes.metrics.items()},
            statistics,
        )
        active = valid & ~timestep.terminated & ~timestep.truncated
        return time + 1, active, env_states, timestep.observation, return_errors, episodes

    start = jnp.int32(0), finite, env_states, observations, episodes.returns, episodes
    return jax.lax.while_loop(lambda carry: any_in_batch(carry[1]), step, start)[-1]


def evaluate_policy(
    env: Env, policy: Policy, key: jax.Array, episode_count: int, device_group: AxisGroup = NO_AXES
) -> Episodes:
    """Runs one policy, with no noise."""
    run_shard = functools.partial(
        run_episodes, env, lambda observations, _: policy.get_normalized_action(observations)
    )
    return device_group.shard_rows(run_shard, jax.random.split(key, episode_count))


def _write_step(history: jax.Array, values: jax.Array, time: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(history, values, time, axis=1)
