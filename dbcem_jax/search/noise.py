"""Gaussian noise that any device can regenerate from a key and a candidate's index.

A generation of 75 Atari policies draws 126 million numbers, twice. On a CPU, hashing a counter into
a table of quantiles is eight times as fast as `jax.random.normal`.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

_TABLE_BITS = 14


def sample_indexed_normal(key: jax.Array, index: jax.Array, like: jax.Array) -> jax.Array:
    """Standard normal values for the vector `like`. Their magnitude reaches 4."""
    words, index = jax.random.key_data(key), jnp.asarray(index, jnp.uint32)
    offset, mask = _hash_uint32(words[0] + index), _hash_uint32(words[-1] + index)
    bits = _hash_uint32(_hash_uint32(offset + jnp.arange(like.size, dtype=jnp.uint32)) ^ mask)
    table_indices = (bits >> (32 - _TABLE_BITS)).astype(jnp.int32)
    quantiles = jnp.asarray(_get_quantiles(), like.dtype)
    return quantiles.at[table_indices].get(mode="promise_in_bounds")


def _hash_uint32(bits: jax.Array) -> jax.Array:
    """Each input bit flips half of the output's. The constants are from Wellons's hash search."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x21F0AAAD)
    bits = (bits ^ (bits >> 15)) * jnp.uint32(0x735A2D97)
    return bits ^ (bits >> 15)


@functools.cache
def _get_quantiles() -> np.ndarray:
    return scipy.special.ndtri((np.arange(2**_TABLE_BITS) + 0.5) / 2**_TABLE_BITS)
