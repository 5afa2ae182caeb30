"""MuJoCo Playground's tasks by name."""

import subprocess

from dbcem_jax.envs.adapters.brax import BraxEnv
from dbcem_jax.envs.base import Env
from dbcem_jax.envs.mujoco.engine import trace_physics
from dbcem_jax.errors import InputError, make_unknown_name_error, require_extra

with require_extra("playground"), trace_physics():
    from mujoco_playground import registry


def make_playground(name: str) -> Env:
    names = {known.lower(): known for known in registry.ALL_ENVS}
    if name.lower() not in names:
        raise make_unknown_name_error("Playground environment", name, names.values())
    name = names[name.lower()]
    try:
        env = BraxEnv(registry.load(name, config_overrides={"impl": "jax"}))
    except (subprocess.CalledProcessError, OSError) as error:
        raise InputError(
            f"Playground could not download the robot models that {name} needs ({error}). "
            "It needs git, and access to github.com."
        ) from error
    except (ValueError, NotImplementedError) as error:
        raise InputError(f"Playground cannot run {name} under MJX: {error}") from error
    return env.replace(name=f"playground:{name}")
