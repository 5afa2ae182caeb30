"""Whole episodes, and the statistics of their observations."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import (
    UNIT_BOX,
    make_counter_env,
    run_until,
)

import dbcem_jax as dj
from dbcem_jax.data.episodes import run_episodes
from dbcem_jax.testing import make_target_env


def test_steps_after_termination_are_not_counted():
    episodes = run_until(make_counter_env(1000), [20, 200, 1000])
    assert episodes.env_steps == 1220
    assert episodes.returns.tolist() == [210, 20100, 500500]


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf, -1e30])
def test_nonfinite_step_ends_its_episode(invalid_value):
    episodes = run_until(make_counter_env(5, invalid_value), [3, 99])
    assert episodes.is_nonfinite.tolist() == [True, False]
    assert episodes.fitness.tolist() == [-np.inf, 15]
    statistics = episodes.observation_statistics.merge_rows()
    assert statistics.count == 7
    observations = np.asarray(episodes.steps.observations)[:, :-1][episodes.valid_mask]
    chex.assert_trees_all_close(
        (statistics.mean, statistics.variance),
        (observations.mean(0), observations.var(0)),
        rtol=1e-5,
    )


def test_episodes_have_different_initial_states():
    steps = run_until(make_target_env(), [99, 99]).steps
    assert steps.observations[0, 0, 0] != steps.observations[1, 0, 0]


def test_million_small_rewards_sum_accurately():
    env = dj.from_functions(
        lambda _: (0, jnp.zeros(1)), lambda *_: (0, jnp.zeros(1), 0.1, False), UNIT_BOX, 10**6
    )
    episodes = run_episodes(env, lambda *_: jnp.zeros((1, 1)), jax.random.key(0)[None])
    assert episodes.returns[0] == pytest.approx(100_000, abs=0.02)


@pytest.mark.parametrize("reward", [-1.0, 1.0])
@pytest.mark.parametrize("end_times", [[3, 50, 999], [3, 50]])
def test_nonfinite_episode_never_improves_the_score(reward, end_times):
    def step(state, action):
        return state, state, jnp.where(action[0] > 0, jnp.nan, reward), False

    env = dj.from_functions(lambda _: (jnp.zeros(1), jnp.zeros(1)), step, UNIT_BOX, 100)
    expected = [-100] * 3 if reward < 0 else [2, 49, 100]
    assert run_until(env, end_times).compute_scores(100).tolist() == expected[: len(end_times)]
