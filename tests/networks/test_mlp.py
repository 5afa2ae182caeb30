import chex
import jax
import jax.numpy as jnp

from dbcem_jax.networks.mlp import MLP


def test_bfloat16_gradients_match_float32():
    inputs = jax.random.normal(jax.random.key(0), (64, 5))
    exact, rounded = (MLP((32, 24), 3, "tanh", "rms", bfloat16) for bfloat16 in (False, True))
    params = exact.init(jax.random.key(1), inputs)

    def compute_gradient(network):
        return jax.grad(lambda *both: jnp.mean(network.apply(*both) ** 2), (0, 1))(params, inputs)

    chex.assert_trees_all_close(
        compute_gradient(rounded), compute_gradient(exact), atol=1e-3, rtol=0.02
    )
