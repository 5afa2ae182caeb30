import jax.numpy as jnp
import numpy as np

from dbcem_jax.search.bandit import Bandit


def test_scores_match_worked_example():
    scores = Bandit(jnp.array([-10.0, 0, 20]), jnp.array([1.0, 4, 5])).compute_scores()
    bonus = 0.9 * np.sqrt(np.log(10) / np.array([1, 4, 5]))
    np.testing.assert_allclose(scores, np.array([0, 0.25, 0.75]) + bonus, rtol=1e-6)
