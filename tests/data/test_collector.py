"""Segments from environments that reset themselves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import make_counter_env

from dbcem_jax.data.collector import collect_segment, estimate_fitness, init_collector
from dbcem_jax.data.segment import Segment
from dbcem_jax.envs.vector import VectorEnv
from dbcem_jax.jax_utils.tree import tree_concatenate
from dbcem_jax.networks.mlp import MLP
from dbcem_jax.networks.policy import Policy
from dbcem_jax.testing import make_target_env


def collect(env, end_times, rollout_length, segment_count):
    """Environment i acts above 0, which ends a counter episode, on its step `end_times[i]`."""
    vector_env = VectorEnv(env, len(end_times))

    def get_actions(observations, _):
        return jnp.where(observations[:, :1] + 1 == jnp.array(end_times)[:, None], 1.0, -1.0)

    @jax.jit
    def step(state, key):
        return collect_segment(vector_env, state, get_actions, key, rollout_length, 1)

    state, rollouts = init_collector(vector_env, jax.random.key(0)), []
    for key in jax.random.split(jax.random.key(1), segment_count):
        state, rollout = step(state, key)
        rollouts.append(rollout)
    return tree_concatenate(*[rollout.segment for rollout in rollouts]), rollouts


def test_episode_spans_segments_and_keeps_final_observation():
    steps, rollouts = collect(make_counter_env(5), [99], 2, 4)
    assert steps.observation.ravel().tolist() == [0, 1, 2, 3, 4, 0, 1, 2]
    assert steps.next_observation.ravel().tolist() == [1, 2, 3, 4, 5, 1, 2, 3]
    assert np.flatnonzero(steps.truncated).tolist() == [4]
    assert not steps.terminated.any()
    assert [rollout.metrics["episode_return"] for rollout in rollouts] == [0, 0, 15, 15]


def test_first_episodes_are_staggered_and_not_reported():
    steps, rollouts = collect(make_counter_env(8), [99] * 4, 6, 2)
    assert [np.flatnonzero(env).tolist() for env in steps.truncated.T] == [
        [7],
        [5],
        [3, 11],
        [1, 9],
    ]
    assert [rollout.metrics["episode_return"] for rollout in rollouts] == [0, 36]


def test_own_truncation_sets_the_stagger_and_the_fitness_horizon():
    env = make_counter_env(1000)
    step_env = env.step_env

    def truncate_after_eight_steps(*arguments):
        time, timestep = step_env(*arguments)
        return time, timestep.replace(truncated=time == 8)

    env.step_env = truncate_after_eight_steps
    steps, rollouts = collect(env, [99] * 4, 8, 3)
    assert np.argmax(steps.truncated[16:], axis=0).tolist() == [7, 5, 3, 1]
    assert rollouts[-1].returns == rollouts[-1].metrics["episode_return"] == 36


def test_termination_resets_only_its_environment():
    steps, _ = collect(make_counter_env(100), [3, 99], 7, 1)
    assert steps.reward.T.tolist() == [[1, 2, 3, 1, 2, 3, 1], [1, 2, 3, 4, 5, 6, 7]]
    assert np.argwhere(steps.terminated).tolist() == [[2, 0], [5, 0]]


def test_nonfinite_step_is_counted_and_resets_its_environment():
    steps, (rollout,) = collect(make_counter_env(100, np.nan), [3, 99], 7, 1)
    assert np.argwhere(~steps.valid).tolist() == [[2, 0], [5, 0]]
    assert steps.observation[:, 0, 0].tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert (rollout.env_steps, rollout.nonfinite_count) == (14, 2)


def test_automatic_resets_sample_new_initial_states():
    steps, _ = collect(make_target_env().with_time_limit(1), [99] * 3, 4, 2)
    assert len(set(steps.observation[..., 0].ravel().tolist())) == 3 * 4 * 2


@pytest.mark.parametrize(("hazard", "reward"), [(0.0, -2.0), (0.004, 3.0), (0.3, -1.0), (1.0, 5.0)])
def test_fitness_matches_simulated_episode_returns(hazard, reward):
    random, shape, time_limit = np.random.default_rng(0), (1000, 500), 300
    segment = Segment.empty(shape, 1, 1).replace(
        reward=np.float32(random.normal(reward, 1, shape)),
        terminated=random.random(shape) < hazard,
        valid=np.ones(shape, bool),
    )
    lengths = np.minimum(random.geometric(max(hazard, 1e-12), 10**5), time_limit)
    returns, fitness = estimate_fitness(segment, 3, time_limit)
    np.testing.assert_allclose(returns, reward * lengths.mean(), rtol=0.04)
    np.testing.assert_array_equal(fitness, returns)


@pytest.mark.parametrize("sign", [1, -1])
def test_nonfinite_steps_lower_fitness(sign):
    valid = np.ones((100, 3), bool)
    valid[50:52, 1] = valid[:, 2] = False
    rewards = sign * np.resize(np.float32([1, 3]), (3, 100)).T
    segment = Segment.empty((100, 3), 1, 1).replace(reward=rewards, valid=valid)
    _, fitness = estimate_fitness(segment, 3, 10)
    assert sign * 20 == fitness[0] > fitness[1] > fitness[2] == -np.inf


@pytest.mark.parametrize("num_envs", [3, 7])
def test_environment_uses_actor_at_its_index_modulo_actor_count(num_envs):
    network, spaces = MLP((4,), 1), make_target_env().spaces
    observations = jax.random.normal(jax.random.key(0), (num_envs, 2))
    params = jax.vmap(network.init, (0, None))(jax.random.split(jax.random.key(1), 3), observations)
    by_actor = jax.vmap(lambda own: Policy(own, None, network, spaces).apply(observations))(params)
    outputs = Policy(params, None, network, spaces).apply_per_actor(observations)
    rows = np.arange(num_envs)
    np.testing.assert_allclose(outputs, by_actor[rows % 3, rows], atol=1e-6)
