"""An Optax transformation that whitens the gradient of each weight matrix, as Shampoo does.

    G ← E[G Gᵀ]^(-1/2) · G · E[Gᵀ G]^(-1/2)

A layer's inputs are so correlated that a plain gradient points along a few directions, and the
rest learn slowly. Adam, which follows, can rescale single parameters but not directions.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct

from dbcem_jax.jax_utils.control_flow import any_in_batch
from dbcem_jax.networks.mlp import mixed_precision_matmul
from dbcem_jax.types import Params

UPDATES_PER_REFRESH = 200
STATISTICS_DECAY = 0.8
"""The fraction of the moments that a refresh keeps."""
DAMPING = 0.01
"""Added to every eigenvalue, as a fraction of their mean."""
ROOT_TOLERANCE = 1e-3
MAX_PRECONDITIONER_DIM = 1024
"""A larger dimension is not preconditioned, because the cost of its root is cubic."""


class PreconditionerFactor(struct.PyTreeNode):
    moment: jax.Array
    inverse_root: jax.Array

    @classmethod
    def init(cls, kernel: jax.Array, axis: int) -> "PreconditionerFactor | None":
        size = kernel.shape[axis]
        if not 1 < size <= MAX_PRECONDITIONER_DIM:
            return None
        eye = jnp.broadcast_to(jnp.eye(size, dtype=kernel.dtype), (*kernel.shape[:-2], size, size))
        return cls(jnp.zeros_like(eye), eye)

    # Reduced precision would give the moment negative eigenvalues beyond the damping.
    @jax.default_matmul_precision("highest")
    def update(self, gradient: jax.Array) -> "PreconditionerFactor":
        moment = STATISTICS_DECAY * self.moment + gradient @ gradient.mT
        mean = jnp.diagonal(moment, axis1=-2, axis2=-1).mean(axis=-1)[..., None, None]
        return PreconditionerFactor(
            moment, _compute_inverse_root(moment / jnp.where(mean > 0, mean, 1))
        )


@jax.default_matmul_precision("highest")
def _compute_inverse_root(moment: jax.Array) -> jax.Array:
    """(moment + DAMPING · I)^(-1/2), where the eigenvalues of `moment` average at most 1.

    The coupled Newton-Schulz iteration needs only matmuls. On a GPU, `eigh` takes far longer, both
    to compile and to run. Each step is scaled by the known bounds of the spectrum (Chen and Chow
    2014), which halves the number of steps.
    """
    size = moment.shape[-1]
    eye = jnp.broadcast_to(jnp.eye(size, dtype=moment.dtype), moment.shape)
    max_eigenvalue = 1.01 * (size + DAMPING)
    # A bound on the roots of the scaled eigenvalues, with a margin for rounding.
    lower, scales = math.sqrt(0.5 * DAMPING / max_eigenvalue), []
    while lower < 1 - ROOT_TOLERANCE:
        scales.append(math.sqrt(3 / (1 + lower + lower**2)))
        lower *= scales[-1] * (3 - (scales[-1] * lower) ** 2) / 2

    def run_iteration(roots: tuple[jax.Array, jax.Array], scale: jax.Array) -> tuple[Any, None]:
        root, inverse_root = roots
        factor = scale / 2 * (3 * eye - scale**2 * (inverse_root @ root))
        return (root @ factor, factor @ inverse_root), None

    roots = (moment + DAMPING * eye) / max_eigenvalue, eye
    roots, _ = jax.lax.scan(run_iteration, roots, jnp.array(scales, moment.dtype))
    return roots[1] / math.sqrt(max_eigenvalue)


class KernelState(struct.PyTreeNode):
    gradient: jax.Array
    """The last one, before whitening."""
    inputs: PreconditionerFactor | None
    outputs: PreconditionerFactor | None

    def refresh(self) -> "KernelState":
        return self.replace(
            inputs=self.inputs and self.inputs.update(self.gradient),
            outputs=self.outputs and self.outputs.update(self.gradient.mT),
        )


class WhiteningState(struct.PyTreeNode):
    kernels: list[KernelState | None]
    """For each leaf of the parameters."""
    age: jax.Array
    """Updates since the last refresh."""


def whiten(dtype: Any) -> optax.GradientTransformation:
    """Multiplies in `dtype`. The roots change only in `refresh_preconditioners`."""

    def init(params: Params) -> WhiteningState:
        kernels = [
            KernelState(
                jnp.zeros_like(leaf),
                PreconditionerFactor.init(leaf, -2),
                PreconditionerFactor.init(leaf, -1),
            )
            if jax.tree_util.keystr(path[-1:], simple=True) == "kernel" and leaf.ndim > 1
            else None
            for path, leaf in jax.tree.leaves_with_path(params)
        ]
        return WhiteningState(kernels, jnp.int32(0))

    def precondition(kernel: KernelState | None, gradient: jax.Array) -> jax.Array:
        if kernel and kernel.inputs:
            gradient = mixed_precision_matmul(kernel.inputs.inverse_root, gradient, dtype)
        if kernel and kernel.outputs:
            gradient = mixed_precision_matmul(gradient, kernel.outputs.inverse_root, dtype)
        return gradient

    def update(
        gradients: Params, state: Any, params: Params = None
    ) -> tuple[Params, WhiteningState]:
        leaves, structure = jax.tree.flatten(gradients)
        pairs = list(zip(state.kernels, leaves, strict=True))
        kernels = [kernel and kernel.replace(gradient=gradient) for kernel, gradient in pairs]
        whitened = jax.tree.unflatten(structure, [precondition(*pair) for pair in pairs])
        return whitened, WhiteningState(kernels, state.age + 1)

    return optax.GradientTransformation(init, update)


def refresh_preconditioners(tree: Any) -> Any:
    """Recomputes the roots of each `WhiteningState` within `tree` that is due."""

    def refresh_node(state: Any) -> Any:
        if not isinstance(state, WhiteningState):
            return state
        due = state.age >= UPDATES_PER_REFRESH

        def compute_roots() -> WhiteningState:
            new = WhiteningState(
                [kernel and kernel.refresh() for kernel in state.kernels], jnp.int32(0)
            )
            return jax.tree.map(lambda new, old: jnp.where(due, new, old), new, state)

        # Under vmap, a condition that differs between members would run both branches.
        return jax.lax.cond(any_in_batch(due), compute_roots, lambda: state)

    return jax.tree.map(refresh_node, tree, is_leaf=lambda node: isinstance(node, WhiteningState))
