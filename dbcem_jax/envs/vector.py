"""A batch of environments that reset themselves, with flat observations and normalized actions."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import struct

from dbcem_jax.envs.base import Env, EnvState, Timestep
from dbcem_jax.jax_utils.control_flow import any_in_batch

# Anything larger overflows a float32 variance, so it counts as infinite.
_MAX_FINITE_MAGNITUDE = 1e15


class VectorEnvState(struct.PyTreeNode):
    env_states: EnvState
    observations: jax.Array
    """What the policy acts on next: the first observation of an episode after a reset."""
    time_limits: jax.Array
    """Of each environment's current episode."""
    truncation_length: jax.Array
    """Of the longest episode that the environment itself has truncated, or 0."""


@dataclasses.dataclass(frozen=True)
class VectorEnv:
    env: Env
    num_envs: int

    def reset(self, key: jax.Array) -> VectorEnvState:
        """Starts every environment.

        The first episodes are truncated at evenly spaced steps. Otherwise all environments would
        stay at the same phase of their episodes, and segments would not be comparable.
        """
        env_states, observations = jax.vmap(self.env.reset)(jax.random.split(key, self.num_envs))
        observations = self.env.spaces.flatten(observations)
        return VectorEnvState(
            env_states, observations, self._stagger(self.env.time_limit), jnp.int32(0)
        )

    def step(
        self, state: VectorEnvState, actions: jax.Array, key: jax.Array
    ) -> tuple[VectorEnvState, Timestep, jax.Array]:
        """Steps every environment, and resets those whose episode ended or became non-finite.

        Returns:
            The next state; the timesteps, whose observation is the true successor even at the end
            of an episode; and the mask of the steps that were finite.
        """
        env_states, timestep, valid = step_batch(
            self.env, state.env_states, actions, is_finite(state.observations)
        )
        steps = env_states.steps
        truncated = timestep.truncated | (steps >= state.time_limits)
        done = timestep.terminated | truncated | ~valid
        # An environment with a shorter limit of its own is staggered again, within that limit.
        is_early = (steps < state.time_limits) & (state.time_limits < self.env.time_limit)
        time_limits = jnp.where(
            timestep.truncated & is_early, self._stagger(steps), self.env.time_limit
        )
        state = VectorEnvState(
            env_states,
            timestep.observation,
            jnp.where(done, time_limits, state.time_limits),
            jnp.maximum(state.truncation_length, jnp.max(steps * (valid & timestep.truncated))),
        )
        state = jax.lax.cond(
            any_in_batch(done), lambda: self._reset_where(done, state, key), lambda: state
        )
        return state, timestep.replace(truncated=truncated), valid

    def _stagger(self, lengths: jax.Array | int) -> jax.Array:
        fractions = jnp.arange(self.num_envs, 0, -1, dtype=jnp.float32) / self.num_envs
        return jnp.round(fractions * lengths).astype(jnp.int32).clip(min=1)

    def _reset_where(
        self, mask: jax.Array, state: VectorEnvState, key: jax.Array
    ) -> VectorEnvState:
        inner, observations = jax.vmap(self.env.reset_env_where)(
            mask, state.env_states.inner, jax.random.split(key, self.num_envs)
        )
        observations = self.env.spaces.flatten(observations)
        return state.replace(
            env_states=EnvState(inner, jnp.where(mask, 0, state.env_states.steps)),
            observations=jnp.where(mask[:, None], observations, state.observations),
        )


def step_batch(
    env: Env, env_states: EnvState, actions: jax.Array, active: jax.Array
) -> tuple[EnvState, Timestep, jax.Array]:
    """Steps the `active` environments with normalized actions. It never resets.

    Returns:
        The next states, timesteps with flat observations, and the mask of active, finite steps.
    """
    active &= is_finite(actions)
    env_states, timestep = jax.vmap(env.step)(
        env_states, env.spaces.actions.denormalize_action(actions), active
    )
    observations = env.spaces.flatten(timestep.observation)
    valid = active & is_finite(observations) & is_finite(timestep.reward[:, None])
    return env_states, timestep.replace(observation=observations), valid


def is_finite(rows: jax.Array) -> jax.Array:
    return jnp.all(jnp.abs(rows) < _MAX_FINITE_MAGNITUDE, axis=-1)
