import jax
import numpy as np
import pytest

from dbcem_jax.data.horizon import HorizonState
from dbcem_jax.data.segment import Rollout, Segment
from dbcem_jax.testing import make_small_algorithm, make_target_env

TIME_LIMIT = 1000
TIMES = np.arange(TIME_LIMIT)[:, None]
add_rollout = jax.jit(HorizonState.add, static_argnums=3)


def add_episodes(rewards, count=60, state=None, discount=0.99):
    rewards = np.float32(rewards)
    segment = Segment.empty(TIMES.shape, 1, 1).replace(reward=rewards, valid=np.isfinite(rewards))
    rollout, state = Rollout(segment, TIMES, 0, 0, TIME_LIMIT, 0, {}), state or HorizonState.empty()
    for _ in range(count):
        state = add_rollout(state, rollout, discount, TIME_LIMIT)
    return state


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-6, 0), (50, -1000)])
def test_early_rewards_raise_horizon_to_its_limit_and_late_ones_restore_it(scale, offset):
    state = add_episodes(scale * (TIMES < 100) + offset)
    assert state.get_discount(0.99) == pytest.approx(1 - 1 / 2000, abs=1e-6)
    state = add_episodes(scale * (TIMES > 100) + offset, state=state)
    assert state.get_discount(np.float32(0.99)) == np.float32(0.99)


@pytest.mark.parametrize(
    "rewards", [0 * TIMES, 0 * TIMES + 0.1, np.sin(TIMES), np.where(TIMES < 50, np.nan, 3)]
)
def test_stationary_rewards_keep_the_discount(rewards):
    assert add_episodes(rewards).get_discount(np.float32(0.99)) == np.float32(0.99)


@pytest.mark.parametrize("discount", [0.9999, 1.0])
def test_discount_beyond_the_limit_is_kept(discount):
    state = add_episodes(TIMES < 100, discount=discount)
    assert state.get_discount(np.float32(discount)) == np.float32(discount)


def test_statistics_match_numpy():
    rewards = np.random.default_rng(0).normal(5, 2, TIMES.shape)
    state = add_episodes(rewards, count=3)
    early = np.average(rewards, weights=np.exp(-TIMES / 100))
    np.testing.assert_allclose(state.means, [rewards.mean(), early], rtol=1e-5)
    np.testing.assert_allclose(state.variance, rewards.var(), rtol=1e-4)


@pytest.mark.parametrize(
    ("settings", "arguments", "is_adaptive"),
    [
        ({}, {}, True),
        ({}, {"discount": 0.9}, False),
        ({"adapt_discount": True}, {"discount": 0.9}, True),
    ],
)
def test_discount_given_to_init_is_fixed_by_default(settings, arguments, is_adaptive):
    algo = make_small_algorithm("td3", make_target_env(), **settings)
    state = jax.eval_shape(algo.init, jax.random.key(0), **arguments)
    assert (state.horizon is not None) is is_adaptive
