"""Checks a user's JAX functions by tracing them, before anything is compiled or written."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dbcem_jax.errors import InputError


def require_signature(name: str, user_fn: Any, *parameters: str) -> None:
    try:
        inspect.signature(user_fn).bind(*parameters)
    except TypeError:
        raise InputError(
            f"{name} must be a function: lambda {', '.join(parameters)}: ..."
        ) from None
    except ValueError:  # Some built-in functions have no signature.
        return


def trace_function(name: str, user_fn: Callable[..., Any], *arguments: Any) -> Any:
    """Returns the shapes of its result. Two traces must give the same program."""
    try:
        first, second = (
            jax.jit(lambda *values: user_fn(*values)).lower(*arguments) for _ in range(2)
        )
    except jax.errors.JAXTypeError as error:
        raise InputError(
            f"{name} needs a concrete value ({type(error).__name__}), but JAX traces it. Use "
            "jax.numpy in place of numpy and math, and jnp.where in place of if, and and or."
        ) from error
    if first.as_text() != second.as_text():
        raise InputError(
            f"{name} gives other values at each call, as numpy.random does. JAX calls it once, so "
            "they would be constant. Draw them with jax.random, from the key of a reset."
        )
    return first.out_info


def convert_scalar(name: str, value: Any, dtype: Any) -> jax.Array:
    if value is None or isinstance(value, str | Mapping) or np.size(value) != 1:
        found = f"has shape {value.shape}" if hasattr(value, "shape") else f"is {value!r}"
        raise InputError(f"{name} {found}, expected a single number.")
    return jnp.asarray(value, dtype).reshape(())


def convert_metrics(metrics: Any) -> dict[str, jax.Array]:
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise InputError(f"metrics is a {type(metrics).__name__}, expected a dict with text keys.")
    return {k: convert_scalar(f"metric {k!r}", v, jnp.float32) for k, v in metrics.items()}
