"""Builds an environment from its name."""

import functools
from collections.abc import Callable
from typing import Any

from dbcem_jax.config.fields import build_dataclass
from dbcem_jax.config.run import EnvConfig
from dbcem_jax.envs.base import Env
from dbcem_jax.errors import InputError
from dbcem_jax.registry import (
    ENV_FAMILIES,
    EnvSpec,
    get_env_spec,
    import_attribute,
    load_builder,
    split_env_name,
)


def make_env(name: str, engine: str = "auto", time_limit: int | None = None) -> Env:
    """Builds an environment from its name.

    Args:
        name: A task such as "hopper" or "Ant-v5", a registered name, "gym:ID", "brax:NAME",
            "playground:NAME", "gymnax:NAME", "atari:GAME" or "module:function".
        engine: The physics of a MuJoCo task: "auto", "mujoco", "mjx" or "warp".
        time_limit: Replaces the environment's own number of steps per episode.

    Returns:
        The environment.
    """
    config = build_dataclass(EnvConfig, {"engine": engine, "time_limit": time_limit})
    family, rest = split_env_name(name)
    if family:
        make_fn = load_builder(f"dbcem_jax.envs.adapters.{ENV_FAMILIES[family]}")
        env = make_fn(rest, config.time_limit) if family == "gym" else make_fn(rest)
    else:
        spec = import_attribute(name) if ":" in name else get_env_spec(name)
        if not isinstance(spec, EnvSpec):
            spec = EnvSpec(name, spec, {}, {})
        if not callable(build_fn := load_builder(spec.build)):
            raise InputError(f"{name} is a {type(build_fn).__name__}, expected a function.")
        factory = functools.partial(build_fn, **spec.kwargs) if spec.kwargs else build_fn
        env = _adapt(name, factory, config.time_limit)
        env = env.replace(name=spec.name)
    if config.engine != "auto":
        env = env.with_engine(config.engine)
    return env.replace_time_limit(config.time_limit) if config.time_limit else env


def _adapt(name: str, factory: Callable[[], Any], time_limit: int | None) -> Env:
    env = factory()
    if isinstance(env, Env):
        return env
    if hasattr(env, "default_params"):
        from dbcem_jax.envs.adapters.gymnax import from_gymnax

        return from_gymnax(env)
    if hasattr(env, "action_space"):
        from dbcem_jax.envs.adapters.gymnasium import GymnasiumEnv

        env.close()
        return GymnasiumEnv(factory, "auto", time_limit)
    if hasattr(env, "action_size"):
        from dbcem_jax.envs.adapters.brax import from_brax

        return from_brax(env)
    raise InputError(
        f"{name} returned a {type(env).__name__}. Return a Gymnasium, Brax, gymnax or "
        "dj.Env instance."
    )
