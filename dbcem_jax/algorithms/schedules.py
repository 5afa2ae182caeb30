"""Changes hyperparameters during a run."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import optax

type Schedule = Callable[[jax.Array, jax.Array], jax.Array]
"""Maps a hyperparameter's initial value, and the progress from 0 to 1, to its current value."""


def make_linear_decay(decrease: float) -> Schedule:
    """The value decreases by this fraction of itself."""
    return lambda value, progress: value * (1 - decrease * progress)


def apply_annealing[T](hyperparams: T, schedules: Mapping[str, Schedule], progress: jax.Array) -> T:
    values = {name: value for name, value in vars(hyperparams).items() if value is not None}
    annealed = {
        name: fn(values[name], progress) for name, fn in schedules.items() if name in values
    }
    return dataclasses.replace(hyperparams, **annealed)  # type: ignore[type-var]


def apply_optax_schedules[T](
    hyperparams: T, schedules: Mapping[str, optax.Schedule], env_steps: jax.Array
) -> T:
    values = {name: jnp.float32(schedule(env_steps)) for name, schedule in schedules.items()}
    return dataclasses.replace(hyperparams, **values)  # type: ignore[type-var]
