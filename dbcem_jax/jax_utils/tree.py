"""Indexing, concatenating and packing pytrees."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree


def tree_index[T](tree: T, index: Any) -> T:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def tree_concatenate[T](*trees: T) -> T:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *trees)


def get_batch_size(tree: Any) -> int:
    return len(jax.tree.leaves(tree)[0])


def get_byte_count(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def get_named_leaves(tree: Any) -> dict[str, Any]:
    """The leaves by their dotted paths."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def convert_to_output_types[T](step_fn: Callable[[T], T], state: T) -> T:
    """A loop's carry must keep its types, and a reset often gives other types than a step."""
    shapes = jax.eval_shape(step_fn, jax.tree.map(jnp.asarray, state))
    return jax.tree.map(lambda leaf, shape: jnp.asarray(leaf, shape.dtype), state, shapes)


def ravel_tree(tree: Any) -> jax.Array:
    return ravel_pytree(tree)[0]


def unravel_tree[T](vector: jax.Array, shapes: T) -> T:
    """Inverts `ravel_tree`. `shapes` gives each leaf's shape and dtype."""
    return ravel_pytree(jax.tree.map(jnp.zeros_like, shapes))[1](vector)


def group_rows(values: jax.Array, group_count: int) -> jax.Array:
    """Puts row i in group i modulo `group_count`, and pads the groups with zeros."""
    padding = [(0, -len(values) % group_count)] + [(0, 0)] * (values.ndim - 1)
    return jnp.pad(values, padding).reshape(-1, group_count, *values.shape[1:]).swapaxes(0, 1)


def ungroup_rows(values: jax.Array, row_count: int) -> jax.Array:
    """Inverts `group_rows`."""
    return values.swapaxes(0, 1).reshape(-1, *values.shape[2:])[:row_count]


def unwrap_keys[T](tree: T) -> T:
    """Replaces each typed PRNG key by its data, which NumPy can hold."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, tree)


def wrap_keys[T](tree: T, shapes: T) -> T:
    """Inverts `unwrap_keys`. `shapes` gives each leaf's original dtype."""

    def wrap(leaf: Any, shape: Any) -> Any:
        return jax.random.wrap_key_data(leaf, dtype=shape.dtype) if _is_key(shape) else leaf

    return jax.tree.map(wrap, tree, shapes)


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def pack_tree(tree: Any) -> jax.Array:
    """Packs all leaves, bit for bit, into one uint32 vector, so that one transfer moves them."""
    leaves = [leaf.astype(_get_packed_dtype(leaf)).ravel() for leaf in jax.tree.leaves(tree)]
    return jnp.concatenate([leaf.view(np.uint32) for leaf in leaves])


def unpack_tree[T](words: Any, shapes: T) -> T:
    """Inverts `pack_tree` on a JAX or NumPy vector. `shapes` gives each leaf's shape and dtype."""
    leaves, offset = [], 0
    for leaf in jax.tree.leaves(shapes):
        dtype = _get_packed_dtype(leaf)
        end = offset + math.prod(leaf.shape) * dtype.itemsize // 4
        leaves.append(words[offset:end].view(dtype).astype(leaf.dtype).reshape(leaf.shape))
        offset = end
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def _get_packed_dtype(leaf: Any) -> np.dtype:
    # float32 represents every narrower dtype exactly.
    return np.dtype(leaf.dtype if leaf.dtype.itemsize >= 4 else np.float32)
