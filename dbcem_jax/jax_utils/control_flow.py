"""Keeps long compiled loops cheap under `vmap`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax


@jax.custom_batching.custom_vmap
def any_in_batch(flags: jax.Array) -> jax.Array:
    """Whether any flag is set, in any member of the enclosing `vmap`s.

    A `while_loop` with a batched condition copies its whole carry in every iteration, to freeze the
    finished members. With this condition it copies nothing, and the body must freeze them.
    """
    return jnp.any(flags)


@any_in_batch.def_vmap
def _any_over_members(size: int, batched: list[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return any_in_batch(flags), False


def cond_per_row[T](
    predicate: jax.Array, true_fn: Callable[[Any], T], false_fn: Callable[[Any], T], operand: Any
) -> T:
    """As `jax.lax.cond`, but under `vmap` a branch that no row takes is not run."""
    true_fn, false_fn = jax.jit(true_fn), jax.jit(false_fn)  # So that each is traced once.
    zeros = optax.tree.zeros_like(jax.eval_shape(true_fn, operand))
    results = [
        jax.lax.cond(any_in_batch(mask), branch_fn, lambda _: zeros, operand)
        for mask, branch_fn in ((predicate, true_fn), (~predicate, false_fn))
    ]
    return optax.tree.where(predicate, *results)
