"""Reward scaling, against the Bellman equation."""

import jax.numpy as jnp
import numpy as np
import pytest

from dbcem_jax.data.replay import Transitions
from dbcem_jax.data.reward_scaling import RewardStatistics
from dbcem_jax.data.segment import Segment


def compute_td_target(batch, discount, next_values):
    reward, weight = batch.compute_td_terms(discount)
    return reward + weight * next_values


def get_statistics(rewards, terminated):
    segment = Segment.empty((len(rewards), 1), 1, 1)
    columns = {
        "reward": np.float32(rewards),
        "terminated": terminated,
        "valid": np.ones_like(terminated),
    }
    return RewardStatistics.empty().add(
        segment.replace(**{k: v[:, None] for k, v in columns.items()})
    )


def make_transitions(rewards, horizon, continues):
    return Transitions(None, None, *map(np.float32, (rewards, horizon, continues)), None)


@pytest.mark.parametrize("seed", range(8))
def test_rescaled_values_are_an_increasing_affine_map_of_the_true_ones(seed):
    random, discount = np.random.default_rng(seed), 0.9
    scale, offset = 10 ** random.uniform(-3, 3), random.choice([0, 100, -1000])
    rewards = scale * (offset + random.normal(size=100_000))
    statistics = get_statistics(rewards, np.arange(len(rewards)) < seed % 2)
    horizon, continues = random.integers(1, 4, 50), random.random(50) < 0.7
    batch = make_transitions(
        rewards[:150].reshape(50, 3) * (np.arange(3) < horizon[:, None]), horizon, continues
    )
    rescaled = statistics.rescale(batch, jnp.float32(discount), 1000)
    # A constant reward r is worth r / (1 - discount), which gives two points of the map.
    constants = make_transitions([[0.0], [scale * 1000]], [1, 1], [1, 1])
    intercept, at_constant = statistics.rescale(constants, jnp.float32(discount), 1000).rewards[
        :, 0
    ] / (1 - discount)
    slope = (at_constant - intercept) * (1 - discount) / (scale * 1000)
    next_values = np.float32(scale * (offset / (1 - discount) + random.normal(size=50)))
    expected = slope * compute_td_target(batch, discount, next_values) + intercept
    actual = compute_td_target(rescaled, discount, slope * next_values + intercept)
    assert slope > 0
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=0.05)


@pytest.mark.parametrize("offset", [0, 100, -1e4])
def test_offset_does_not_shrink_the_differences_between_rewards(offset):
    rewards = offset + np.random.default_rng(0).normal(size=1000)
    batch = make_transitions(rewards[:, None], np.ones(1000), np.ones(1000))
    rescaled = get_statistics(rewards, np.zeros(1000, bool)).rescale(batch, jnp.float32(0.99), 1000)
    assert 0.03 < rescaled.rewards.std() < 0.13
    assert abs(rescaled.rewards.mean()) < 0.11
