"""gymnax environments, wholly on the device."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dbcem_jax.envs.base import Env, Timestep
from dbcem_jax.envs.observations import Observation
from dbcem_jax.envs.spaces import Box, Discrete, Spaces
from dbcem_jax.errors import InputError, make_unknown_name_error
from dbcem_jax.jax_utils.tree import convert_to_output_types


class GymnaxEnv(Env):
    """It calls `step_env`, because gymnax's `step` also resets."""

    def __init__(self, env: Any, params: Any) -> None:
        self.inner, self._params = env, params
        self.time_limit = int(params.max_steps_in_episode)
        observation = jax.eval_shape(lambda key: env.reset_env(key, params)[0], jax.random.key(0))
        self.spaces = Spaces.of(observation, _convert_actions(env.action_space(params)))
        if class_count := getattr(env.observation_space(params), "n", None):
            self.spaces = dataclasses.replace(self.spaces, one_hot_parts=((0, class_count, 0),))

    def reset_env(self, key: jax.Array) -> tuple[Any, Observation]:
        key, reset_key = jax.random.split(key)
        observation, inner = self.inner.reset_env(reset_key, self._params)
        action = self.spaces.actions.denormalize_action(jnp.zeros(self.spaces.actions.size))
        state = convert_to_output_types(lambda s: self.step_env(s, action, True)[0], (inner, key))
        return state, observation

    def step_env(self, state: Any, action: jax.Array, active: Any) -> tuple[Any, Timestep]:
        key, step_key = jax.random.split(state[1])
        observation, inner, reward, terminated, info = self.inner.step_env(
            step_key, state[0], action, self._params
        )
        # "discount" repeats `terminated`.
        metrics = {k: v for k, v in info.items() if k != "discount" and np.shape(v) == ()}
        return (inner, key), Timestep(observation, reward, terminated, jnp.array(False), metrics)

    def get_user_code(self) -> Any:
        return self.inner, self._params


def from_gymnax(env: Any, params: Any = None) -> Env:
    """Adapts an environment of gymnax 1.1 or later.

    Args:
        env: From `gymnax.make`, or your own subclass of its `Environment`.
        params: Its parameters. By default, `env.default_params`.

    Returns:
        The environment, with `params.max_steps_in_episode` as its time limit.
    """
    if not hasattr(env, "is_truncated"):
        raise InputError(
            f"env is a {type(env).__name__}, expected an environment of gymnax 1.1 or later. "
            "Call from_gymnax(*gymnax.make(name))."
        )
    if hasattr(env, "_env"):  # Its wrappers override `step`, and pass `step_env` through.
        raise InputError(f"the gymnax wrapper {type(env).__name__} would be ignored. Remove it.")
    return GymnaxEnv(env, env.default_params if params is None else params)


def make_gymnax(name: str) -> Env:
    try:
        import gymnax
    except ModuleNotFoundError as error:
        # Its own requirements would downgrade JAX and Gymnasium.
        raise InputError(
            f"{error.name} is not installed. Run: "
            "pip install seaborn && pip install --no-deps gymnax"
        ) from error
    names = {known.lower(): known for known in gymnax.registered_envs}
    if name.lower() not in names:
        raise make_unknown_name_error("gymnax environment", name, names.values())
    name = names[name.lower()]
    return from_gymnax(*gymnax.make(name)).replace(name=f"gymnax:{name}")


def _convert_actions(space: Any) -> Box | Discrete:
    if hasattr(space, "n"):
        return Discrete(int(space.n))
    if not hasattr(space, "low"):
        raise InputError(
            f"actions of a {type(space).__name__} are not supported. Use Box or Discrete."
        )
    return Box.between(np.broadcast_to(space.low, space.shape), space.high)
