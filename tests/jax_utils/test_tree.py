import chex
import jax
import jax.numpy as jnp
import numpy as np

from dbcem_jax.jax_utils.tree import pack_tree, unpack_tree


def test_packing_preserves_every_dtype_exactly():
    with jax.enable_x64(True):
        tree = {
            "flags": jnp.array([[True, False, True]]),
            "count": jnp.int32(2**31 - 1),
            "key": jnp.array([2**32 - 1, 7], jnp.uint32),
            "floats": jnp.array([-np.inf, np.nan, 0.1], jnp.float32),
            "narrow": jnp.array([0.3], jnp.bfloat16),
            "wide": jnp.array([1 + 1e-15]),
        }
        words = jax.jit(pack_tree)(tree)
        for unpacked in (unpack_tree(words, tree), unpack_tree(np.asarray(words), tree)):
            chex.assert_trees_all_equal(unpacked, tree)
            chex.assert_trees_all_equal_dtypes(unpacked, tree)
