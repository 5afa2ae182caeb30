import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import UNIT_BOX

import dbcem_jax as dj
from dbcem_jax.data.exploration import CORRELATION_STEPS, limit_episodes, sample_correlated_noise
from dbcem_jax.testing import make_small_algorithm, make_target_env


def test_noise_is_standard_normal_and_correlated_across_segments():
    first = sample_correlated_noise(jax.random.key(0), jnp.zeros((400, 50)), 100)
    second = sample_correlated_noise(jax.random.key(1), first[:, -1], CORRELATION_STEPS)
    before, after = first[:100, -1].ravel(), second[:100, -1].ravel()
    assert after.std() == pytest.approx(1, abs=0.04)
    assert np.corrcoef(before, after)[0, 1] == pytest.approx(np.exp(-1), abs=0.04)
    assert not second[100:].any()


def test_noise_stays_until_a_sparse_reward_is_found_and_then_decays():
    def step(position, action):
        position += action
        return position, position, jnp.float32(jnp.abs(position[0]) > 60), False

    env = dj.from_functions(lambda _: (jnp.zeros(1), jnp.zeros(1)), step, UNIT_BOX, 200)
    algo = make_small_algorithm("td3", env, exploration_steps=40, learning_starts=10**6)
    loop, state, history = algo.functions.off_policy, algo.init(jax.random.key(0)), []

    @jax.jit
    def collect(state):
        behavior = loop.get_behavior(state)
        collector, rollout = loop.collect(state.collector, behavior)
        state, _ = loop.learn_after_collection(
            state.replace(collector=collector), behavior, rollout
        )
        return state, (behavior.exploration_progress, rollout.segment.reward.any())

    for _ in range(200):
        state, row = collect(state)
        history.append(row)
    progress, is_rewarded = np.array(history).T
    # Uniform actions alone have a standard deviation of 8 after 200 steps.
    first = np.flatnonzero(is_rewarded)[0]
    assert first > 2
    assert progress[: first + 4].tolist() == [0] * (first + 2) + [0.5, 1]


@pytest.mark.parametrize(
    ("progress", "expected"),
    [(0, [1000, 25, 31, 30]), (1, [1000, 100, 125, 30]), (1e7, [1000, 1000, 1000, 30])],
)
def test_environments_without_noise_start_with_short_episodes(progress, expected):
    limits = limit_episodes(jnp.array([1000, 1000, 1000, 30]), jnp.float32(progress))
    assert limits.tolist() == expected


@pytest.mark.parametrize(
    ("time_limit", "settings", "arguments", "expected"),
    [
        (500, {}, {}, [0.25, 0.1]),
        (499, {}, {}, [0.1, 0.1]),
        (500, {"action_noise": 0.2}, {}, [0.2, 0.2]),
        (500, {}, {"action_noise": 0.2}, [0.2, 0.2]),
        (500, {"nonterminating_noise": 0.5}, {"action_noise": 0.2}, [0.5, 0.2]),
    ],
)
def test_action_noise_is_higher_until_a_termination(time_limit, settings, arguments, expected):
    algo = make_small_algorithm("td3", make_target_env().replace_time_limit(time_limit), **settings)

    def get_noise(hazard):
        state = algo.init(jax.random.key(0), **arguments)
        outcome = state.reward_statistics.outcome.replace(mean=jnp.array([0, hazard]))
        state = state.replace(reward_statistics=state.reward_statistics.replace(outcome=outcome))
        return algo.functions.off_policy.get_behavior(state).actors.noise_std.ravel()[0]

    np.testing.assert_allclose(jax.jit(jax.vmap(get_noise))(jnp.array([0, 1e-6])), expected)
