"""Environments made of two JAX functions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dbcem_jax.config.run import DEFAULT_TIME_LIMIT
from dbcem_jax.envs.base import Env, Timestep
from dbcem_jax.envs.observations import Observation
from dbcem_jax.envs.spaces import Box, Discrete, Spaces
from dbcem_jax.envs.validation import require_signature, trace_function

type ResetFn = Callable[[jax.Array], tuple[Any, Observation]]
type StepFn = Callable[[Any, jax.Array], tuple[Any, ...]]


class FunctionEnv(Env):
    def __init__(self, reset_fn: ResetFn, step_fn: StepFn, actions: Box | Discrete) -> None:
        self._reset_fn, self._step_fn = reset_fn, step_fn
        require_signature("reset", reset_fn, "key")
        require_signature("step", step_fn, "state", "action")
        state, observation = trace_function("reset", reset_fn, jax.random.key(0))
        self.spaces = Spaces.of(observation, actions)

        def get_step_numbers(state: Any, action: jax.Array) -> list[Any]:
            # `Env.step` rejects the other results, and names them.
            leaves = jax.tree.leaves(step_fn(state, actions.denormalize_action(action)))
            return [leaf for leaf in leaves if not isinstance(leaf, str)]

        trace_function("step", get_step_numbers, state, np.zeros(actions.size, np.float32))

    def reset_env(self, key: jax.Array) -> tuple[Any, Observation]:
        return self._reset_fn(key)

    def step_env(self, state: Any, action: jax.Array, active: jax.Array) -> tuple[Any, Timestep]:
        state, observation, reward, terminated, *metrics = self._step_fn(state, action)
        return state, Timestep(observation, reward, terminated, jnp.array(False), *metrics)

    def get_user_code(self) -> Any:
        return self._reset_fn, self._step_fn


def from_functions(
    reset: ResetFn, step: StepFn, actions: Box | Discrete, time_limit: int = DEFAULT_TIME_LIMIT
) -> Env:
    """Makes an environment of two pure JAX functions.

    Args:
        reset: Maps a PRNG key to `(state, observation)`.
        step: Maps a state and an action to `(state, observation, reward, terminated)`. A fifth
            result is a dict of metrics, whose values at the end of each episode are logged.
        actions: The action space.
        time_limit: Steps after which an episode is truncated.

    Returns:
        The environment.
    """
    return FunctionEnv(reset, step, actions).replace_time_limit(time_limit)
