"""Brax environments, and MJX environments in Brax's style, wholly on the device."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dbcem_jax.envs.base import ActionFn, Env, Rendering, Timestep
from dbcem_jax.envs.mujoco.engine import trace_physics
from dbcem_jax.envs.mujoco.rendering import render_mujoco_episode
from dbcem_jax.envs.observations import Observation
from dbcem_jax.envs.spaces import Box, Spaces
from dbcem_jax.errors import InputError, make_unknown_name_error
from dbcem_jax.jax_utils.tree import convert_to_output_types

_TRAINING_WRAPPERS = {"VmapWrapper", "EpisodeWrapper", "AutoResetWrapper", "BraxAutoResetWrapper"}


class BraxState(NamedTuple):
    state: Any
    metric_sums: dict[str, jax.Array]
    """Over the episode, as in Brax's own evaluations."""


class BraxEnv(Env):
    @trace_physics()
    def __init__(self, env: Any) -> None:
        if get_playground_config(env).get("impl") == "warp":
            raise InputError(
                "Playground's warp tasks share contacts between environments, so they cannot reset "
                'one at a time. Load it with config_overrides={"impl": "jax"}.'
            )
        wrapper = env
        while wrapper is not None:
            if type(wrapper).__name__.removeprefix("DomainRandomization") in _TRAINING_WRAPPERS:
                raise _make_wrapper_error()
            wrapper = getattr(wrapper, "__dict__", {}).get("env")
        first = jax.eval_shape(env.reset, jax.random.PRNGKey(0))
        if first.reward.shape or "truncation" in first.info or "first_obs" in first.info:
            raise _make_wrapper_error()
        self.inner = env
        config = get_playground_config(env)
        self._action_repeat = int(config.get("action_repeat", 1))
        self.dt = float(getattr(env, "dt", 0)) * self._action_repeat or None
        if "episode_length" in config:  # It counts the repeated steps.
            self.time_limit = -(-int(config["episode_length"]) // self._action_repeat)
        # Brax's environments scale [-1, 1] to their actuators themselves.
        self.spaces = Spaces.of(first.obs, Box.between(-1, np.ones(env.action_size)))
        metrics = getattr(first, "metrics", {})
        self.metric_names = tuple(k for k, v in metrics.items() if getattr(v, "shape", None) == ())

    @property
    def needs_large_batch(self) -> bool:
        return True

    @trace_physics()
    def reset_env(self, key: jax.Array) -> tuple[BraxState, Observation]:
        action = jnp.zeros(self.inner.action_size, jnp.float32)
        state = convert_to_output_types(lambda s: self.inner.step(s, action), self.inner.reset(key))
        return BraxState(state, dict.fromkeys(self.metric_names, jnp.float32(0))), state.obs

    @trace_physics()
    def step_env(
        self, state: BraxState, action: jax.Array, active: jax.Array
    ) -> tuple[BraxState, Timestep]:
        def step_once(current: BraxState) -> BraxState:
            stepped = self.inner.step(current.state, action)
            sums = {k: v + jnp.float32(stepped.metrics[k]) for k, v in current.metric_sums.items()}
            return BraxState(stepped, sums)

        def repeat_action(carry: tuple[Any, jax.Array], _: None) -> tuple[Any, jax.Array]:
            current, is_done = carry
            stepped = step_once(current)
            carry = optax.tree.where(is_done, current, stepped), is_done | (stepped.state.done > 0)
            return carry, jnp.where(is_done, 0, stepped.state.reward)

        if self._action_repeat == 1:
            state = step_once(state)
            reward = state.state.reward
        else:
            initial = state, jnp.array(False)
            (state, _), rewards = jax.lax.scan(repeat_action, initial, length=self._action_repeat)
            reward = rewards.sum()
        obs, is_done = state.state.obs, state.state.done > 0
        return state, Timestep(obs, reward, is_done, jnp.array(False), state.metric_sums)

    def render_episode(self, action_fn: ActionFn, camera: str | None) -> Rendering:
        pose_fn: Callable[[Any], Any]
        if hasattr(self.inner, "sys"):
            model, pose_fn = self.inner.sys.mj_model, lambda s: {"qpos": s.pipeline_state.q}
        elif hasattr(self.inner, "mj_model"):  # MuJoCo Playground's style.
            names = ("qpos", "mocap_pos", "mocap_quat")
            model, pose_fn = self.inner.mj_model, lambda s: {n: getattr(s.data, n) for n in names}
        else:
            return super().render_episode(action_fn, camera)
        render_fns = render_mujoco_episode(
            self, action_fn, model, lambda s: pose_fn(s.state), camera
        )
        return Rendering(self.dt or model.opt.timestep, render_fns)

    def get_user_code(self) -> Any:
        options = {k: v for k, v in vars(self.inner).items() if isinstance(v, int | float | tuple)}
        return self.inner, options, repr(get_playground_config(self.inner))


def from_brax(env: Any) -> Env:
    """Adapts a Brax or MuJoCo Playground environment.

    Args:
        env: Has `reset(key)`, `step(state, action)` and `action_size`, and none of Brax's training
            wrappers. Only critics read an observation's "privileged_state".

    Returns:
        The environment, with a Playground task's own `episode_length` and `action_repeat`.
    """
    return BraxEnv(env)


@trace_physics()
def make_brax(name: str) -> Env:
    factories = get_brax_factories()
    if name.lower() not in factories:
        raise make_unknown_name_error("Brax environment", name, factories)
    factory = factories[name.lower()]
    # Brax's own physics cannot read the models of MuJoCo 4.
    options = {"backend": "mjx"} if "backend" in inspect.signature(factory).parameters else {}
    try:
        return BraxEnv(factory(**options)).replace(name=f"brax:{name.lower()}")
    except (ValueError, NotImplementedError) as error:
        raise InputError(f"Brax cannot run {name} under MJX: {error}") from error


def get_brax_factories() -> dict[str, Any]:
    """Brax has no public listing."""
    from brax import envs

    return dict(envs._envs)


def get_playground_config(env: Any) -> Any:
    """Playground has no public accessor for the config that an environment was built with."""
    config = getattr(env, "_config", None)
    return config if hasattr(config, "get") else {}


def _make_wrapper_error() -> InputError:
    return InputError(
        "this Brax environment has training wrappers, which hide the end of an episode. "
        "Pass the bare one: brax.envs.get_environment(name), or env.unwrapped."
    )
