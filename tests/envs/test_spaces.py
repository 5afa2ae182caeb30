import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import dbcem_jax as dj
from dbcem_jax.envs.adapters.gymnasium_spaces import convert_spaces


def test_actions_reach_but_never_exceed_bounds():
    box = dj.Box.between([-0.4, 0.0, 0.1], [0.4, 1.0, 70.3])
    np.testing.assert_allclose(box.denormalize_action(-jnp.ones(3)), box.low, atol=1e-5)
    np.testing.assert_allclose(box.denormalize_action(jnp.ones(3)), box.high, atol=1e-5)
    actions = box.denormalize_action(jnp.linspace(-1, 1, 99)[:, None] * jnp.ones(3))
    assert np.all((np.array(box.low) <= actions) & (actions <= np.array(box.high)))


@pytest.mark.parametrize("seed", range(10))
def test_float64_bounds_contain_every_action(seed):
    random = np.random.default_rng(seed)
    low = random.choice([-0.1, 0.3, -1e4 / 3], 3) * random.choice([1, 1e-6, 7])
    space = spaces.Box(low, low + random.choice([0.2, 1 / 3, 1e5], 3), dtype=np.float64)
    box = convert_spaces(space, space)[0].actions
    for normalized in (-1.0, 1.0):
        action = np.float64(box.denormalize_action(jnp.full(3, normalized)))
        assert space.contains(action)
        np.testing.assert_allclose(action, space.low if normalized < 0 else space.high, 1e-6, 0.01)


def test_discrete_observations_are_one_hot():
    space = spaces.Tuple([spaces.Box(0, 9, (1,)), spaces.Discrete(3, start=-1)])
    flat = convert_spaces(space, spaces.Discrete(2))[0].flatten(
        (np.array([[5], [6]]), np.array([-1, 1]))
    )
    assert flat.tolist() == [[5, 1, 0, 0], [6, 0, 0, 1]]
