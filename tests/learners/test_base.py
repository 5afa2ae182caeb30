"""The critics against probe environments with known values."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
from probes import (
    UNIT_BOX,
    run_steps,
)

import dbcem_jax as dj
from dbcem_jax.algorithms.dbcem_td3 import PAIR_AXIS
from dbcem_jax.jax_utils.sharding import AxisGroup
from dbcem_jax.learners.sac import sample_tanh_gaussian
from dbcem_jax.learners.train_state import TrainState
from dbcem_jax.testing import make_small_algorithm, make_target_env

PLAIN = {"discount": 0.5, "scale_rewards": False, "tau": 0.2, "updates_per_step": 2}


def make_constant_reward_env(terminates):
    """Pays 1 for two steps, and shows nothing of the time limit, if that is what ends it."""

    def step(time, action):
        return time + 1, jnp.where(terminates, time + 1.0, 0)[None], 1.0, terminates & (time == 1)

    return dj.from_functions(lambda _: (jnp.int32(0), jnp.zeros(1)), step, UNIT_BOX, time_limit=2)


def compute_q_values(algo, state, observation, action):
    inputs = algo.policy(state).normalize(jnp.array([[observation]]))
    q_fn = jax.vmap(make_learner(algo).compute_q_values, (0, None, None))
    return q_fn(state.agent.critic_buffer.params, inputs, jnp.array([[action]]))


def make_learner(algo, **options):
    return dj.BuildContext(algo.env, algo.config).make_learner(dj.Td3Learner, **options)


@pytest.mark.parametrize(
    ("preset", "terminates", "expected"), [("fast", True, [1 + 0.5, 1]), ("paper", False, [2])]
)
def test_q_values_bootstrap_on_truncation_only(preset, terminates, expected):
    settings = PLAIN | {"action_noise": 0.5, "critic_learning_rate": 1e-3}
    algo = make_small_algorithm(
        "dbcem-td3", make_constant_reward_env(terminates), preset, **settings
    )
    state = run_steps(algo, 1200)
    for observation, value in enumerate(expected):
        np.testing.assert_allclose(
            compute_q_values(algo, state, observation, 0.3), value, atol=0.06
        )


def test_q_values_and_best_action_match_closed_form():
    def step(state, action):
        return state, state, -((action[0] - 0.4) ** 2), True

    env = dj.from_functions(lambda _: (jnp.zeros(1), jnp.zeros(1)), step, UNIT_BOX, time_limit=1)
    algo = make_small_algorithm("dbcem-td3", env, action_noise=0.5, **PLAIN)
    state = run_steps(algo, 1200)
    for action in (-0.5, 0.0, 0.8):
        expected = -((action - 0.4) ** 2)
        np.testing.assert_allclose(compute_q_values(algo, state, 0.0, action), expected, atol=0.05)
    assert algo.act(state, jnp.zeros(1))[0] == pytest.approx(0.4, abs=0.1)


@pytest.mark.parametrize(
    ("name", "preset", "critic_updates", "actor_updates"),
    [("td3", "paper", 60, 30), ("sac", "paper", 60, 60), ("td3", "fast", 4, 2)],
)
def test_update_counts(name, preset, critic_updates, actor_updates):
    """With `fast`, 20 steps earn 2.5 updates an iteration, and the updates lag by one."""
    sizes = {"actor_layers": 4, "critic_layers": 4, "replay_size": 64, "learning_starts": 0}
    segments = {"num_envs": 2, "rollout_length": 10} if preset == "fast" else {}
    state = run_steps(dj.make_algorithm(name, make_target_env(), preset, **sizes, **segments), 60)
    actor, critic = state.agent
    assert optax.tree.get(critic.opt_state, "count") == critic_updates
    assert optax.tree.get(actor.opt_state, "count") == actor_updates
    assert state.update_budget == (3.5 if preset == "fast" else 0)


def test_tanh_gaussian_density_is_derivative_of_its_cdf():
    mean, std = 0.3, 0.7
    action, log_density = sample_tanh_gaussian(jnp.array([mean, np.log(std)]), jnp.array([1.2]))
    edges = np.arctanh(float(action[0]) + np.array([-1e-5, 1e-5]))
    mass = np.diff(scipy.stats.norm.cdf(edges, mean, std))[0]
    assert log_density == pytest.approx(np.log(mass / 2e-5), abs=1e-4)


@pytest.mark.parametrize(("shared", "expected"), [(False, [1, 2]), (True, [1, 1])])
def test_shared_critic_selects_first_target_params(shared, expected):
    learner = make_learner(
        make_small_algorithm("td3", make_target_env()),
        pool=AxisGroup((PAIR_AXIS,)),
        shared_critic=shared,
    )
    critics = TrainState(-jnp.ones(2), jnp.array([1, 2]), None, None)
    assert (
        jax.vmap(learner.get_actor_loss_critic_params, axis_name=PAIR_AXIS)(critics).tolist()
        == expected
    )


def test_dynamics_critic_predicts_next_observation_and_reward():
    def step(state, action):
        return action, action, 1 + action[0], False

    env = dj.from_functions(lambda _: (jnp.zeros(1), jnp.zeros(1)), step, UNIT_BOX, time_limit=20)
    plain = {"normalize_observations": False, "n_step": 1, "action_noise": 1}
    algo = make_small_algorithm("td3", env, dynamics_hidden_size=32, **PLAIN | plain)
    state, network = run_steps(algo, 1000), make_learner(algo).critic_network
    head = jax.tree.map(lambda heads: heads[0], state.agent.critic.params)
    value, prediction = network.apply(
        head, jnp.array([[0.3, -0.5], [0.3, 0.9]]), method="compute_value_and_prediction"
    )
    np.testing.assert_allclose(prediction[:, 0], [-0.5, 0.9], atol=0.1)
    assert prediction[0, 1] / prediction[1, 1] == pytest.approx(0.5 / 1.9, abs=0.1)
    assert value[1, 0] - value[0, 0] == pytest.approx(1.4, abs=0.2)
