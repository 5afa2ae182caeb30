"""The multilayer perceptron of actors and critics, with bfloat16 matmuls."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": nn.relu,
    "tanh": nn.tanh,
    "leaky_relu": nn.leaky_relu,
}
NORM_EPSILON = 1e-6


def mixed_precision_matmul(
    left: jax.Array, right: jax.Array, dtype: Any = jnp.bfloat16
) -> jax.Array:
    """Multiplies in `dtype`, and accumulates in float32."""
    # XLA would fold a transpose of `left` into the matmul, which is slow in bfloat16 on a CPU.
    left = jax.lax.optimization_barrier(left.astype(dtype))
    return jnp.matmul(left, right.astype(dtype), preferred_element_type=jnp.float32)


@jax.custom_vjp
def _bfloat16_matmul(inputs: jax.Array, kernel: jax.Array) -> jax.Array:
    """JAX's own gradient would multiply in float32."""
    return mixed_precision_matmul(inputs, kernel)


_bfloat16_matmul.defvjp(
    lambda inputs, kernel: (mixed_precision_matmul(inputs, kernel), (inputs, kernel)),
    lambda residuals, cotangent: (
        mixed_precision_matmul(cotangent, residuals[1].T),
        mixed_precision_matmul(residuals[0].T, cotangent),
    ),
)


def _init_uniform(bound: float, key: jax.Array, shape: Any, dtype: Any = jnp.float32) -> jax.Array:
    return jax.random.uniform(key, shape, dtype, -bound, bound)


class MLP(nn.Module):
    """Hidden layers of dense, optional normalization and activation, then a linear output."""

    hidden: tuple[int, ...]
    outputs: int
    activation: str = "relu"
    norm: str = "none"
    bfloat16: bool = False
    """Whether the hidden layers' matmuls use bfloat16. The inputs must then be a matrix."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for size in self.hidden:
            x = self._apply_dense(x, size, self.bfloat16)
            if self.norm == "rms":
                x = nn.RMSNorm(epsilon=NORM_EPSILON, use_scale=False)(x)
            elif self.norm == "layer":
                x = nn.LayerNorm(epsilon=NORM_EPSILON)(x)
            x = ACTIVATIONS[self.activation](x)
        # The output matmul is small, and a Q value needs more than eight bits.
        return self._apply_dense(x, self.outputs, bfloat16=False)

    @nn.nowrap
    def _apply_dense(self, x: jax.Array, size: int, bfloat16: bool) -> jax.Array:
        init_fn: Any = functools.partial(_init_uniform, x.shape[-1] ** -0.5)
        dot_fn = (lambda x, kernel, *_, **__: _bfloat16_matmul(x, kernel)) if bfloat16 else None
        return nn.Dense(size, kernel_init=init_fn, bias_init=init_fn, dot_general=dot_fn)(x)
