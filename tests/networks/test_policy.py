"""A policy as users call it, save it and load it."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from probes import (
    UNIT_BOX,
    make_untrained_policy,
)

import dbcem_jax as dj
from dbcem_jax.networks.mlp import MLP
from dbcem_jax.storage.policy_file import write_policy
from dbcem_jax.testing import make_target_env

SPACES = dj.Spaces.of({"angle": np.zeros(2), "speed": np.zeros(2)}, UNIT_BOX)
OBSERVATION = {"angle": np.float32([90, 100]), "speed": np.float32([120, 70])}


def save_and_load(policy, directory, **options):
    write_policy(directory, 0, policy, make_target_env())
    return dj.load_policy(directory, **options)


def test_loaded_policy_can_be_jitted_and_passed_as_argument(tmp_path):
    policy = save_and_load(make_untrained_policy(SPACES, MLP((4,), 1)), tmp_path)
    expected = policy(OBSERVATION)
    np.testing.assert_allclose(jax.jit(policy)(OBSERVATION), expected, rtol=1e-6)
    np.testing.assert_allclose(jax.jit(lambda p, x: p(x))(policy, OBSERVATION), expected, rtol=1e-6)


def test_loaded_policy_rejects_wrong_keys(tmp_path):
    policy = save_and_load(make_untrained_policy(SPACES, MLP((4,), 1)), tmp_path)
    assert policy(dict(reversed(OBSERVATION.items()))) == policy(OBSERVATION)
    with pytest.raises(dj.InputError, match=r"keys \['speed', 'theta'\], expected \['angle', "):
        policy({"theta": OBSERVATION["angle"], "speed": OBSERVATION["speed"]})


@pytest.mark.parametrize(
    "make_network",
    [
        lambda name: MLP((4,), 1, name),
        lambda name: nn.Sequential([nn.Dense(4), getattr(nn, name), nn.Dense(1)]),
    ],
)
def test_load_policy_rejects_another_activation(make_network, tmp_path):
    policy = make_untrained_policy(SPACES, make_network("relu"))
    assert save_and_load(policy, tmp_path, actor=make_network("relu"))(OBSERVATION) == policy(
        OBSERVATION
    )
    with pytest.raises(dj.InputError, match="not the network that was trained"):
        dj.load_policy(tmp_path, actor=make_network("tanh"))
    with pytest.raises(dj.InputError, match="does not fit the stored parameters"):
        dj.load_policy(tmp_path, actor=nn.Dense(1))
