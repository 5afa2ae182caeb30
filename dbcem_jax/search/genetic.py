"""ERL's genetic operators, and PDERL's mutation, over pytrees of parameters."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dbcem_jax.types import Params

TOURNAMENT_SIZE = 3
MUTATION_PROBABILITY = 0.9


def run_tournaments(key: jax.Array, population: int, shape: tuple[int, ...]) -> jax.Array:
    """The winners' indices in a population that is sorted from best to worst."""
    return jax.random.randint(key, (*shape, TOURNAMENT_SIZE), 0, population).min(axis=-1)


def select_fittest_pairs(fitness: jax.Array, count: int) -> jax.Array:
    """The `count` pairs of different individuals with the largest summed fitness."""
    pairs = jnp.asarray(np.transpose(np.triu_indices(len(fitness), 1)))
    return pairs[jnp.argsort(-fitness[pairs].sum(axis=1))[:count]]


def crossover(key: jax.Array, first: Params, second: Params) -> Params:
    """Takes each output unit's incoming parameters together from one parent or the other."""

    def mix_leaf(key: jax.Array, one: jax.Array, other: jax.Array) -> jax.Array:
        return jnp.where(jax.random.bernoulli(key, shape=one.shape[-1:]), one, other)

    return jax.tree.map(mix_leaf, optax.tree.split_key_like(key, first), first, second)


def mutate(key: jax.Array, individual: Params) -> Params:
    """Changes up to a tenth of each kernel: 90% by 0.1σ, 5% by 10σ, and 5% are reset."""

    def mutate_leaf(key: jax.Array, leaf: jax.Array) -> jax.Array:
        if leaf.ndim < 2:
            return leaf
        fraction_key, choice_key, noise_key = jax.random.split(key, 3)
        fraction = jax.random.uniform(fraction_key, (), leaf.dtype, maxval=0.1)
        uniform_sample = jax.random.uniform(choice_key, leaf.shape, leaf.dtype)
        noise = jax.random.normal(noise_key, leaf.shape, leaf.dtype)
        changed = jnp.select(
            [
                uniform_sample < 0.05 * fraction,
                uniform_sample < 0.1 * fraction,
                uniform_sample < fraction,
            ],
            [noise, leaf * (1 + 10 * noise), leaf * (1 + 0.1 * noise)],
            leaf,
        )
        # Large mutations compound, and would overflow in a long run.
        return jnp.clip(changed, -1e6, 1e6)

    return jax.tree.map(mutate_leaf, optax.tree.split_key_like(key, individual), individual)


def mutate_proximally(
    key: jax.Array, individual: Params, output_fn: Callable[[Params], jax.Array]
) -> Params:
    """Adds N(0, 0.05²)/s to each parameter, where s is the norm of `output_fn`'s gradient."""

    def mutate_leaf(key: jax.Array, leaf: jax.Array, jacobian: jax.Array) -> jax.Array:
        sensitivity = jnp.linalg.norm(jacobian, axis=0)
        sensitivity = jnp.where(sensitivity == 0, 1, jnp.maximum(sensitivity, 0.01))
        return leaf + 0.05 * jax.random.normal(key, leaf.shape, leaf.dtype) / sensitivity

    keys = optax.tree.split_key_like(key, individual)
    return jax.tree.map(mutate_leaf, keys, individual, jax.jacrev(output_fn)(individual))
