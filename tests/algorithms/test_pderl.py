import jax.numpy as jnp

from dbcem_jax.algorithms.pderl import ObservationBuffer


def test_observation_buffer_keeps_newest():
    newer = ObservationBuffer(jnp.array([[9.0], [8], [0]]), jnp.int32(2))
    joined = newer.prepend_to(ObservationBuffer(jnp.array([[4.0], [3], [2], [0]]), jnp.int32(3)))
    assert (joined.observations[:, 0].tolist(), joined.size) == ([9, 8, 4, 3], 4)
