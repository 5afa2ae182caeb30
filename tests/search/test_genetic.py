import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dbcem_jax.search import genetic


def test_crossover_keeps_columns_and_mutation_changes_at_most_a_tenth():
    ones, key = {"kernel": jnp.ones((200, 50))}, jax.random.key(0)
    child = genetic.crossover(key, ones, {"kernel": jnp.zeros((200, 50))})["kernel"]
    assert set(child.mean(axis=0).tolist()) == {0, 1}
    mutants = jax.vmap(genetic.mutate, (0, None))(jax.random.split(key, 50), ones)["kernel"]
    changed = (mutants != 1).mean(axis=(1, 2))
    assert changed.max() < 0.11
    assert changed.mean() == pytest.approx(0.05, abs=0.012)


def test_proximal_mutation_divides_by_sensitivity():
    slopes = jnp.array([[3.0, 0, 1e-4], [4, 0, 0]])
    keys = jax.random.split(jax.random.key(0), 4000)
    mutants = jax.vmap(lambda key: genetic.mutate_proximally(key, jnp.zeros(3), slopes.dot))(keys)
    np.testing.assert_allclose(mutants.std(axis=0), 0.05 / np.array([5, 1, 0.01]), rtol=0.05)


def test_pairs_are_ordered_by_summed_fitness():
    pairs = genetic.select_fittest_pairs(jnp.array([9.0, 8, 6, 1]), 4)
    assert pairs.tolist() == [[0, 1], [0, 2], [1, 2], [0, 3]]
