"""Makes copies of a registered Gymnasium environment. Worker processes import this: no JAX."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium

from dbcem_jax.envs.adapters.gymnasium_inspection import GymEnv
from dbcem_jax.errors import InputError, make_unknown_name_error


def get_factory(name: str, time_limit: int | None) -> tuple[str, Callable[[], GymEnv]]:
    """Returns the ID in its registered letter case, and a factory."""
    specs = {key.lower(): spec for key, spec in gymnasium.registry.items()}
    if name.lower().startswith("ale/") or "noframeskip" in name.lower():
        game = name.rpartition("/")[2].partition("-")[0].lower().removesuffix("noframeskip")
        raise InputError(f"for Atari games, use atari:{game}, with the algorithm ncnes or cem.")
    if ":" not in name and name.lower() not in specs:
        raise make_unknown_name_error("Gymnasium environment", name, gymnasium.registry)
    # A worker process gets the spec, because its registry lacks what this one added.
    spec = specs.get(name.lower(), name)
    return getattr(spec, "id", name), functools.partial(_make_copy, spec, time_limit)


def _make_copy(spec: Any, time_limit: int | None) -> GymEnv:
    if "mujoco" in str(getattr(spec, "entry_point", "")):
        from dbcem_jax.envs.mujoco.messages import redirect_mujoco_warnings

        redirect_mujoco_warnings()
    # The user chose the version, and needs no advice on it for each copy.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return gymnasium.make(spec, max_episode_steps=time_limit, disable_env_checker=True)
