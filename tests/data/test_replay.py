"""n-step transitions, from whole episodes and across segments."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import make_counter_env, run_until

from dbcem_jax.data.replay import ReplayBufferState
from dbcem_jax.data.segment import Segment
from dbcem_jax.jax_utils.tree import tree_index


def get_oldest_first(replay):
    return replay.get_by_age(jnp.arange(replay.size)[::-1])


def store_episodes(env, lengths, capacity, n_step):
    segment = run_until(env, lengths).to_rollout().segment
    return ReplayBufferState.empty(capacity, env.spaces, n_step).add(segment)


def test_steps_after_termination_are_not_stored():
    replay = store_episodes(make_counter_env(1000), [20, 200, 1000], 5000, 1)
    assert replay.size == 1220
    assert get_oldest_first(replay).rewards.sum() == 210 + 20100 + 500500
    assert not replay.rows[1220:].any()


@pytest.mark.parametrize(
    ("length", "next_observations", "targets"),
    [
        (2, [2, 2], [1 + 2 / 2, 2]),
        (
            99,
            [3, 4, 4, 4],
            [
                1 + 2 / 2 + 3 / 4 + 80 / 8,
                2 + 3 / 2 + 4 / 4 + 80 / 8,
                3 + 4 / 2 + 80 / 4,
                4 + 80 / 2,
            ],
        ),
    ],
)
def test_td_target_bootstraps_on_truncation_only(length, next_observations, targets):
    stored = get_oldest_first(store_episodes(make_counter_env(4), [length], 50, 3))
    assert stored.next_observation[:, 0].tolist() == next_observations
    reward, discount = stored.compute_td_terms(0.5)
    assert (reward + discount * 80).tolist() == targets


@pytest.mark.parametrize(("n_step", "rollout_length"), [(1, 4), (3, 1), (3, 6), (8, 3)])
def test_transitions_across_segments_match_a_python_loop(n_step, rollout_length):
    random, shape = np.random.default_rng(n_step), (24, 3)
    observation, action, next_observation = np.float32(random.normal(size=(3, *shape, 1)))
    terminated, truncated, invalid = random.random((3, *shape)) < 0.1
    reward = np.float32(np.where(invalid, np.nan, random.normal(size=shape)))
    steps = Segment(observation, action, reward, next_observation, terminated, truncated, ~invalid)

    expected = []
    for start, env in np.argwhere(~invalid[: shape[0] - n_step + 1]):
        end = start + 1
        while end < start + n_step and not (
            terminated[end - 1, env] or truncated[end - 1, env] or invalid[end, env]
        ):
            end += 1
        rewards = np.pad(reward[start:end, env], (0, n_step - (end - start)))
        ending = [end - start, not terminated[end - 1, env], *next_observation[end - 1, env]]
        expected.append([*observation[start, env], *action[start, env], *rewards, *ending])

    replay = ReplayBufferState.empty(100, make_counter_env(1).spaces, n_step, shape[1])
    for start in range(0, shape[0], rollout_length):
        segment = tree_index(steps, slice(start, start + rollout_length))
        replay = jax.jit(ReplayBufferState.add)(replay, segment)
    np.testing.assert_array_equal(replay.rows[: replay.size], np.float32(expected))


@pytest.mark.parametrize("capacity", [1, 4, 7, 100])
def test_wrapped_buffer_keeps_newest_steps(capacity):
    env, rewards = make_counter_env(6), []
    replay = ReplayBufferState.empty(capacity, env.spaces, 1)
    add = jax.jit(lambda replay, ends: replay.add(run_until(env, ends).to_rollout().segment))
    for lengths in np.random.default_rng(0).integers(1, 7, (4, 2)):
        replay = add(replay, lengths)
        rewards += [time + 1 for time in range(6) for length in lengths if time < length]
        assert get_oldest_first(replay).rewards[:, 0].tolist() == rewards[-capacity:]


def test_sampling_is_uniform_over_stored_steps():
    drawn = (
        store_episodes(make_counter_env(200), [200], 1000, 1)
        .sample(jax.random.key(0), 20_000)
        .rewards
    )
    assert set(drawn[:, 0].tolist()) == set(range(1, 201))
    assert (drawn > 100).mean() == pytest.approx(0.5, abs=0.015)


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf, -1e30])
def test_nonfinite_step_is_not_stored(invalid_value):
    replay = store_episodes(make_counter_env(5, invalid_value), [3, 99], 50, 2)
    assert replay.size == 7
    assert np.abs(replay.rows).max() == 5
    chex.assert_tree_all_finite(replay)


@pytest.mark.parametrize("recency", [1.0, 2.0])
def test_sampled_ages_follow_their_distribution(recency):
    replay = store_episodes(make_counter_env(100), [100], 64, 1)
    ages = 99 - replay.sample(jax.random.key(0), 20_000, recency).observation[:, 0]
    cdf = np.cumsum(np.bincount(np.int32(ages))) / len(ages)
    np.testing.assert_allclose(cdf, (np.arange(1, 65) / 64) ** (1 / recency), atol=0.015)
