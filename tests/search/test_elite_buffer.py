import jax.numpy as jnp
import numpy as np
import pytest

from dbcem_jax.search.elite_buffer import EliteBuffer


def test_decay_lowers_fitness_of_either_sign():
    buffer = EliteBuffer(jnp.zeros((4, 1)), jnp.array([100.0, -100.0, 0.0, -np.inf]))
    np.testing.assert_allclose(buffer.decay_fitness(0.9).fitness, [90, -110, 0, -np.inf], rtol=1e-6)


@pytest.mark.parametrize(
    ("candidates", "evolves", "after"),
    [
        ([35, 5, 15], True, [40, 35, 30, 20]),  # 35 replaces 10; then 15 no longer beats the worst.
        ([15, 35, 25], True, [40, 35, 30, 25]),  # 15 enters, and 35 pushes it out again.
        ([30, 25, 15], False, [40, 10, 30, 20]),  # A tie with the worst elite is not enough.
        ([np.nan, -np.inf, 50], True, [40, 50, 30, 20]),
    ],
)
def test_insert_candidates_matches_worked_example(candidates, evolves, after):
    fitness, candidates = jnp.array([40.0, 10, 30, 20]), jnp.array(candidates, float)
    buffer, evolved = EliteBuffer(fitness[:, None], fitness).insert_candidates(
        candidates[:, None], candidates
    )
    assert evolved == evolves
    assert buffer.fitness.tolist() == buffer.candidates[:, 0].tolist() == after


def test_lucky_positive_fitness_yields_to_negative_ones():
    buffer, fitness = EliteBuffer(jnp.zeros((2, 1)), jnp.array([5.0, 0])), jnp.array([-1.0])
    for _ in range(25):
        buffer = buffer.decay_fitness(0.8, floor=-1.0)
        buffer = buffer.insert_candidates(jnp.ones((1, 1)), fitness)[0]
    assert buffer.candidates.any()
