"""Collects fixed-length segments from environments that keep running between them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from dbcem_jax.data.segment import Rollout, Segment, average_episode_metrics
from dbcem_jax.envs.vector import VectorEnv, VectorEnvState
from dbcem_jax.jax_utils.summation import add_compensated
from dbcem_jax.jax_utils.tree import group_rows


class CollectorState(struct.PyTreeNode):
    envs: VectorEnvState
    running_returns: jax.Array
    """Of each environment's current episode."""
    return_errors: jax.Array
    """Their rounding errors."""
    episode_return: jax.Array
    """The mean return of the episodes that ended in the newest segment in which any did."""
    correlated_noise: jax.Array
    """Its last values, which the next segment continues from."""


def init_collector(env: VectorEnv, key: jax.Array) -> CollectorState:
    zeros = jnp.zeros(env.num_envs, jnp.float32)
    shape = (env.num_envs, env.env.spaces.actions.size)
    return CollectorState(
        env.reset(key), zeros, zeros, jnp.float32(0), jnp.zeros(shape, jnp.float32)
    )


def collect_segment(
    env: VectorEnv,
    state: CollectorState,
    action_fn: Callable[[jax.Array, jax.Array], jax.Array],
    key: jax.Array,
    rollout_length: int,
    num_actors: int,
) -> tuple[CollectorState, Rollout]:
    """Takes `rollout_length` steps in every environment.

    Args:
        env: The environments.
        state: Where the last segment left them.
        action_fn: Maps the flat observations and the step's index to normalized actions.
        key: For the resets.
        rollout_length: Steps in each environment.
        num_actors: How many actors share the environments, for the fitness estimates.

    Returns:
        The next state, and the segment with each actor's fitness.
    """

    def step(state: CollectorState, index: jax.Array) -> tuple[CollectorState, Any]:
        observations, episode_steps = state.envs.observations, state.envs.env_states.steps
        actions = action_fn(observations, index)
        envs, timestep, valid = env.step(state.envs, actions, jax.random.fold_in(key, index))
        returns, errors = add_compensated(
            state.running_returns, state.return_errors, timestep.reward
        )
        done = timestep.terminated | timestep.truncated
        is_shortened = timestep.truncated & (state.envs.time_limits < env.env.time_limit)
        steps = Segment(
            observations,
            actions,
            timestep.reward,
            timestep.observation,
            timestep.terminated,
            timestep.truncated,
            valid,
        )
        running_returns, errors = (jnp.where(done | ~valid, 0, a) for a in (returns, errors))
        state = state.replace(envs=envs, running_returns=running_returns, return_errors=errors)
        return state, (
            steps,
            episode_steps,
            returns,
            timestep.metrics,
            valid & done & ~is_shortened,
        )

    indices = jnp.arange(rollout_length, dtype=jnp.int32)
    state, (segment, episode_steps, returns, metrics, is_complete) = jax.lax.scan(
        step, state, indices
    )
    episode_return = jnp.where(
        is_complete.any(), returns.mean(where=is_complete), state.episode_return
    )
    truncation_length = state.envs.truncation_length
    time_limit = jnp.where(truncation_length > 0, truncation_length, env.env.time_limit)
    return state.replace(episode_return=episode_return), Rollout(
        segment,
        episode_steps,
        *estimate_fitness(segment, num_actors, time_limit),
        env_steps=jnp.int32(segment.valid.size),
        nonfinite_count=jnp.sum(~segment.valid, dtype=jnp.int32),
        metrics={"episode_return": episode_return, **average_episode_metrics(metrics, is_complete)},
    )


def estimate_fitness(
    segment: Segment, num_actors: int, time_limit: jax.Array | int
) -> tuple[jax.Array, jax.Array]:
    """Estimates each actor's episode return from its steps in one segment.

    With h terminations per step, an episode is expected to last (1 - (1 - h)^time_limit) / h
    steps. The return is that length times the mean reward.

    Returns:
        The returns, and the fitness. In the fitness, the fraction of episodes that would meet a
        non-finite step counts with the lowest return that the segment's rewards allow.
    """

    def sum_by_actor(values: jax.Array) -> jax.Array:
        return group_rows(values.sum(axis=0, dtype=jnp.float32), num_actors).sum(axis=1)

    rewards = jnp.where(segment.valid, segment.reward, 0)
    step_count = jnp.maximum(sum_by_actor(segment.valid), 1)
    hazard = sum_by_actor(segment.valid & segment.terminated) / step_count
    length = jnp.where(hazard > 0, -jnp.expm1(time_limit * jnp.log1p(-hazard)) / hazard, time_limit)
    returns = length * sum_by_actor(rewards) / step_count
    nonfinite_fraction = jnp.minimum(length * sum_by_actor(~segment.valid) / step_count, 1)
    min_return = time_limit * jnp.minimum(rewards.min(), 0)
    fitness = returns + nonfinite_fraction * (min_return - returns)
    return returns, jnp.where(sum_by_actor(segment.valid) > 0, fitness, -jnp.inf)
