"""Rejects a user's network that the algorithms cannot train."""

from typing import Any

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp

from dbcem_jax.errors import InputError

_BATCH_SIZE = 7


def validate_network(role: str, network: Any, input_size: int, output_size: int) -> None:
    """Traces `network`, which computes nothing. `role` is its keyword in `make_algorithm`."""
    if not isinstance(network, nn.Module):
        raise InputError(
            f"{role} must be an instance of flax.linen.Module, not {network!r}. "
            "Wrap an NNX module with flax.nnx.bridge.to_linen."
        )
    inputs = jax.ShapeDtypeStruct((_BATCH_SIZE, input_size), jnp.float32)
    try:
        variables = jax.eval_shape(lambda x: network.init(jax.random.key(0), x[:1]), inputs)
        outputs = jax.eval_shape(network.apply, variables, inputs)
    except flax.errors.InvalidRngError as error:
        raise InputError(
            f"{role} draws random numbers, as Dropout does, but it is applied without a PRNG key. "
            "Remove that layer."
        ) from error
    except flax.errors.ModifyScopeVariableError as error:
        raise _make_state_error(role, "mutable variables") from error
    except (TypeError, ValueError, flax.errors.FlaxError) as error:
        raise InputError(
            f"{role} fails on a single argument of shape (batch, {input_size}): {error} It must "
            "take no other argument, and have no Dropout or BatchNorm."
        ) from error
    for collection in variables.keys() - {"params"}:
        raise _make_state_error(role, f"the collection {collection!r}")
    if not jax.tree.leaves(variables):
        raise InputError(f"{role} has no parameters. Give it a layer such as nn.Dense.")
    shape = jax.tree.map(lambda leaf: leaf.shape, outputs)
    if shape != (_BATCH_SIZE, output_size):
        raise InputError(
            f"{role} maps inputs of shape {inputs.shape} to {shape}, expected "
            f"{(_BATCH_SIZE, output_size)}. End it with nn.Dense({output_size})."
        )
    for dtype in {leaf.dtype for leaf in jax.tree.leaves((variables, outputs))} - {inputs.dtype}:
        raise InputError(f"{role} has {dtype} parameters or outputs, expected float32.")


def _make_state_error(role: str, state: str) -> InputError:
    return InputError(
        f"{role} has {state}, as BatchNorm does, but only 'params' is trained and stored. "
        "Use nn.LayerNorm or nn.RMSNorm instead."
    )
