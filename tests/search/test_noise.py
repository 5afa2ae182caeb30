import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats

from dbcem_jax.search.noise import sample_indexed_normal


def test_noise_is_normal_and_independent():
    def sample_noise(seed):
        return jax.vmap(sample_indexed_normal, (None, 0, None))(
            jax.random.key(seed), jnp.arange(20), jnp.zeros(50_000)
        )

    z = np.float64(np.vstack([sample_noise(0), sample_noise(1)]))
    assert scipy.stats.kstest(z.ravel(), "norm").pvalue > 0.01
    # Between samples, between generations, with a neighboring parameter, and of the squares.
    for rows in (z, np.vstack([z[:, 1:], z[:, :-1]]), z**2):
        assert np.abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 4.5 / 50_000**0.5
