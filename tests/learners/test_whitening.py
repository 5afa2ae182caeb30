import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

from dbcem_jax.learners import whitening


def test_gradient_is_multiplied_by_inverse_roots_when_due():
    kernel = np.random.default_rng(0).normal(size=(5, 3)) * [10, 1, 0.1]
    gradient = {"kernel": jnp.float32(kernel), "bias": jnp.ones(3)}
    transformation = whitening.whiten("float32")
    state = transformation.update(gradient, transformation.init(gradient))[1]

    def whiten_at_age(age):
        return transformation.update(
            gradient, whitening.refresh_preconditioners(state.replace(age=age))
        )[0]

    def compute_root(moment):
        damping = whitening.DAMPING * np.eye(len(moment))
        return scipy.linalg.fractional_matrix_power(moment / np.diag(moment).mean() + damping, -0.5)

    both = jax.vmap(whiten_at_age)(whitening.UPDATES_PER_REFRESH - jnp.arange(2, dtype=jnp.int32))
    expected = compute_root(kernel @ kernel.T) @ kernel @ compute_root(kernel.T @ kernel)
    np.testing.assert_allclose(both["kernel"], [expected, kernel], rtol=2e-3, atol=1e-3)
    np.testing.assert_array_equal(both["bias"], 1)


@pytest.mark.parametrize(
    ("size", "rank"), [(256, 1), (256, 256), pytest.param(1024, 3, marks=pytest.mark.slow)]
)
def test_root_is_accurate_for_ill_conditioned_moments(size, rank):
    gradient = np.random.default_rng(0).normal(size=(size, rank)) * np.logspace(0, -3, rank)
    factor = whitening.PreconditionerFactor.init(jnp.float32(gradient), 0)
    inverse_root = jax.jit(type(factor).update)(factor, jnp.float32(gradient)).inverse_root
    moment = gradient @ gradient.T
    values, vectors = np.linalg.eigh(moment / np.diag(moment).mean())
    expected = vectors / np.sqrt(values + whitening.DAMPING) @ vectors.T
    assert np.linalg.norm(inverse_root - expected, 2) < 0.01 * np.linalg.norm(expected, 2)


def test_zero_gradient_stays_zero():
    gradient, transformation = {"kernel": jnp.zeros((4, 4))}, whitening.whiten("float32")
    state = whitening.refresh_preconditioners(
        transformation.init(gradient).replace(age=jnp.int32(10**6))
    )
    chex.assert_trees_all_equal(transformation.update(gradient, state)[0], gradient)
