import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import UNIT_BOX, run_steps

import dbcem_jax as dj
from dbcem_jax.learners.value_heads import CategoricalHead, ScalarHead, compute_huber_loss
from dbcem_jax.testing import make_small_algorithm, make_target_env

HEAD = CategoricalHead(21)


def test_pessimism_one_is_minimum_of_twins():
    outputs = jax.random.normal(jax.random.key(0), (2, 50, 1))
    hyperparams = types.SimpleNamespace(pessimism=1)
    targets = ScalarHead().compute_target(outputs, jnp.zeros(50), jnp.ones(50), hyperparams)
    np.testing.assert_allclose(targets, outputs.min(axis=0), atol=1e-6)


@pytest.mark.parametrize(("width", "slopes"), [(None, [-2e6, 2e-6, 6]), (0.5, [-1, 2e-6, 1])])
def test_huber_loss_gradient_is_clipped(width, slopes):
    errors = jnp.array([-1e6, 1e-6, 3])
    gradient = jax.grad(lambda errors: compute_huber_loss(errors, width).sum())(errors)
    np.testing.assert_allclose(gradient, slopes, rtol=1e-6)


def test_projection_matches_linear_interpolation():
    random = np.random.default_rng(0)
    values = np.concatenate([random.normal(0, 20, 30), [-1e6, 1e6, 0], HEAD.atoms[[0, 3, -1]]])
    probabilities = random.dirichlet(np.ones(len(values)))
    expected = [probabilities @ np.interp(values, HEAD.atoms, hat) for hat in np.eye(21)]
    np.testing.assert_allclose(HEAD.project(values, probabilities), expected, atol=1e-6)


@pytest.mark.parametrize(("network_count", "pessimism"), [(1, 0.5), (2, 0), (2, 1), (3, 0.5)])
def test_categorical_target_has_the_scalar_target_as_its_mean(network_count, pessimism):
    random, hyperparams = np.random.default_rng(0), types.SimpleNamespace(pessimism=pessimism)
    logits = np.float32(random.normal(size=(network_count, 8, 21)))
    terms = np.float32(random.uniform(-5, 5, 8)), np.float32([0, 0.9] * 4)
    targets = HEAD.compute_target(logits, *terms, hyperparams)
    expected = ScalarHead().compute_target(HEAD.get_value(logits)[..., None], *terms, hyperparams)
    np.testing.assert_allclose(targets @ HEAD.atoms, expected[:, 0], atol=1e-3)
    np.testing.assert_allclose(targets.sum(axis=1), 1, atol=1e-6)


def test_categorical_critic_finds_best_action():
    def step(state, action):
        return state, state, -((action[0] - 0.4) ** 2), True

    env = dj.from_functions(lambda _: (jnp.zeros(1), jnp.zeros(1)), step, UNIT_BOX, time_limit=1)
    algo = make_small_algorithm("td3", env, critic_atoms=41, updates_per_step=2)
    assert algo.act(run_steps(algo, 1000), jnp.zeros(1))[0] == pytest.approx(0.4, abs=0.1)


def test_atoms_need_scaled_rewards():
    with pytest.raises(dj.InputError, match="critic_atoms needs scale_rewards"):
        dj.make_algorithm("td3", make_target_env(), critic_atoms=41, scale_rewards=False)
