"""What is particular to DBCEM-TD3, and how it behaves as a library."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import UNIT_BOX, compute_return, run_steps

import dbcem_jax as dj
from dbcem_jax.jax_utils.tree import get_byte_count
from dbcem_jax.testing import make_small_algorithm, make_target_env


@pytest.fixture(scope="module")
def algo():
    return make_small_algorithm("dbcem-td3", make_target_env())


def test_paper_preset_follows_published_algorithm():
    settings = dj.make_algorithm("dbcem-td3", dj.make_env("halfcheetah"), "paper").settings
    assert (settings.actors, settings.actor_buffer_size, settings.fitness_decay) == (3, 10, 0.7)
    assert settings.actor_layers == settings.critic_layers == (400, 300)

    algo = make_small_algorithm(
        "dbcem-td3", make_target_env(), "paper", learning_starts=320, updates_per_step=1
    )
    state = algo.init(jax.random.key(0))
    assert state.env_steps == 10 * 20
    updates, evolved = [], []
    for _ in range(12):
        before = state.agent
        state, metrics = algo.step(state)
        after = state.agent
        updates.append(after.critic_buffer.opt_state[0].count.tolist())
        evolved.append(bool(metrics["evolved"]))
        unchanged = jnp.array_equal(before.gaussian.mean, after.gaussian.mean)
        assert unchanged == jnp.array_equal(
            before.actor_buffer.candidates, after.actor_buffer.candidates
        )
        assert unchanged != metrics["evolved"]
    assert updates[:3] == [[0] * 3, [60] * 3, [120] * 3]
    assert any(evolved)


def test_iteration_without_evolution_only_decays_fitness(algo):
    state = run_steps(algo, 400)
    buffer = state.agent.actor_buffer.replace(fitness=jnp.full(10, 50.0, "f"))
    after, metrics = algo.step(state.replace(agent=state.agent.replace(actor_buffer=buffer)))
    assert not metrics["evolved"]
    chex.assert_trees_all_equal(after.agent.gaussian, state.agent.gaussian)
    expected = 0.8 * 50 + 0.2 * metrics["fitness_max"]  # Every new fitness is negative.
    np.testing.assert_allclose(after.agent.actor_buffer.fitness, expected, rtol=1e-3)


def test_overlap_buffers_collecting_actors_with_their_rewards(algo):
    state = run_steps(algo, 400)
    buffer = state.agent.actor_buffer.replace(fitness=jnp.full(10, -jnp.inf, "f"))
    after = algo.step(state.replace(agent=state.agent.replace(actor_buffer=buffer)))[0].agent
    np.testing.assert_array_equal(after.actor_buffer.candidates[:2], state.agent.candidates)
    assert not np.array_equal(after.candidates, state.agent.candidates)
    rewards = jax.jit(algo.functions.off_policy.collect)(
        state.collector, algo.functions.off_policy.get_behavior(state)
    )[1].segment.reward
    expected = [20 * rewards[:, actor::2].mean() for actor in range(2)]
    np.testing.assert_allclose(after.actor_buffer.fitness[:2], expected, rtol=1e-4)


@pytest.mark.parametrize(
    "variant",
    [
        {"reward_scale": 1000.0, "observation_scale": 1000.0, "low": 0.0, "high": 1.0},
        {"reward_scale": 0.001, "observation_scale": 0.001, "low": -0.4, "high": 0.4},
    ],
)
def test_learning_is_invariant_to_scales_and_bounds(variant):
    algo = make_small_algorithm("dbcem-td3", make_target_env(**variant), discount=0.5)
    assert compute_return(algo, run_steps(algo, 3000)) / variant["reward_scale"] > -0.3


def test_constant_rewards_give_no_nan():
    def step(state, action):
        return state, state, 0.0, False

    env = dj.from_functions(lambda _: (jnp.zeros(1), jnp.zeros(1)), step, UNIT_BOX, time_limit=20)
    state = run_steps(make_small_algorithm("dbcem-td3", env), 1000)
    chex.assert_tree_all_finite((state.agent.gaussian, state.agent.critic_buffer, state.replay))


def test_nonfinite_episodes_are_counted_and_learning_continues():
    algo = make_small_algorithm("dbcem-td3", make_target_env(nonfinite_fraction=0.012))
    state = run_steps(algo, 3000, discount=0.5)
    finite_steps = state.env_steps - state.nonfinite_episode_count
    assert state.nonfinite_episode_count > 10
    assert state.replay.insert_count + state.replay.pending.valid.sum() == finite_steps
    chex.assert_tree_all_finite((state.agent.gaussian, state.replay, state.observation_statistics))
    assert compute_return(algo, state) > -0.3


def test_step_is_pure(algo):
    state = run_steps(algo, 400)
    first, second = algo.step(state), algo.step(state)
    chex.assert_trees_all_equal(first[0].agent, second[0].agent)
    assert state.env_steps == 400


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_types_hold_with_x64_and_either_key(make_key):
    with jax.enable_x64(True):
        algo = make_small_algorithm(
            "dbcem-td3", dj.make_env("hopper", time_limit=20), learning_starts=0
        )
        state = jax.eval_shape(algo.init, make_key(0))
        assert jax.eval_shape(algo.step, state)[0] == state
        if make_key is jax.random.key:
            assert np.isfinite(algo.step(algo.init(make_key(0)))[1]["critic_loss"])


@pytest.mark.slow
def test_hyperparams_are_swept_under_vmap_and_scan(algo):
    def compute_losses(discount):
        state = algo.init(jax.random.key(0), discount=discount)
        return jax.lax.scan(lambda state, _: algo.step(state), state, length=7)[1]["critic_loss"]

    swept = jax.jit(jax.vmap(compute_losses))(jnp.array([0.0, 0.9]))
    state = algo.init(jax.random.key(0), discount=0.9)
    for _ in range(7):
        state, metrics = algo.step(state)
    np.testing.assert_allclose(swept[1, -1], metrics["critic_loss"], rtol=1e-2)
    assert abs(swept[0, -1] / swept[1, -1] - 1) > 0.1
    with pytest.raises(dj.InputError, match="unknown hyperparameter 'batch_size'"):
        algo.init(jax.random.key(0), batch_size=3)


def test_donated_step_does_not_copy_replay_buffer():
    algo = make_small_algorithm("dbcem-td3", make_target_env(), replay_size=1_000_000)
    memory = (
        jax.jit(algo.step, donate_argnums=0).lower(algo.state_shapes).compile().memory_analysis()
    )
    assert (
        memory.temp_size_in_bytes
        < 0.1 * get_byte_count(algo.state_shapes)
        < memory.alias_size_in_bytes
    )


def test_custom_networks_train_and_load(tmp_path):
    class Residual(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Dense(16)(x)
            return nn.Dense(1)(x + nn.Dense(16)(nn.gelu(x)))

    algo = make_small_algorithm(
        "dbcem-td3", make_target_env(), actor=Residual(), critic=Residual(), discount=0.5
    )
    result = dj.train(algo, 3000, directory=tmp_path, quiet=True)
    assert result.final[0].return_mean > -0.5
    with pytest.raises(dj.InputError, match="your own network"):
        dj.load_policy(tmp_path)
    policy = dj.load_policy(tmp_path, actor=Residual())
    assert policy(jnp.array([3.5, 7.0]))[0] == pytest.approx(0.5, abs=0.2)
