"""Both engines against Gymnasium, from the same states and actions."""

import chex
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dbcem_jax as dj
from dbcem_jax.data.episodes import run_episodes
from dbcem_jax.jax_utils.tree import tree_index
from dbcem_jax.registry import TASKS

pytestmark = pytest.mark.filterwarnings("ignore:.*is out of date")

NAMES = [f"{task}-v{version}" for task in TASKS for version in (4, 5)]


def make_gymnasium_at(name, fields):
    env = gymnasium.make(name).unwrapped
    env.reset(seed=0)
    env.set_state(np.float64(fields["qpos"]), np.float64(fields["qvel"]))
    return env


def sample_actions(env, count):
    box = env.spaces.actions
    return np.random.default_rng(0).uniform(box.low, box.high, (count, box.size)).astype("float32")


@pytest.mark.parametrize("name", NAMES)
def test_c_engine_follows_gymnasium_for_a_whole_episode(name):
    env = dj.make_env(name, "mujoco")
    can_terminate = name.startswith(("Ant", "Hopper", "Walker2d", "Humanoid"))
    assert (
        any(follow_gymnasium(env, name, seed) for seed in range(1 + 9 * can_terminate))
        == can_terminate
    )


def follow_gymnasium(env, name, seed):
    """Returns whether the episode ended in a termination."""
    state, observation = env.reset(jax.random.key(seed))
    reference = make_gymnasium_at(name, state.inner.fields)
    np.testing.assert_array_equal(env.spaces.actions.low, reference.action_space.low)
    np.testing.assert_array_equal(env.spaces.actions.high, reference.action_space.high)
    np.testing.assert_allclose(observation, reference._get_obs(), rtol=1e-6, atol=1e-7)
    for action in sample_actions(env, 1000):
        state, step = env.step(state, action)
        observation, reward, terminated, _, _ = reference.step(action)
        np.testing.assert_allclose(step.observation, observation, rtol=1e-6, atol=1e-7)
        np.testing.assert_allclose(step.reward, reward, atol=1e-4)
        assert step.terminated == terminated
        if terminated:
            break
    assert step.truncated != terminated
    return terminated


@pytest.mark.parametrize("task", TASKS)
def test_initial_state_distribution_matches_gymnasium(task):
    env, reference = dj.make_env(task), gymnasium.make(f"{task}-v4")
    ours = jax.vmap(env.reset)(jax.random.split(jax.random.key(0), 1000))[1]
    theirs = np.array([reference.reset(seed=seed)[0] for seed in range(1000)])
    size = env.model.nq - env.num_excluded_positions + env.model.nv
    ours, theirs = ours[:, :size], theirs[:, :size]
    np.testing.assert_allclose(ours.std(axis=0), theirs.std(axis=0), rtol=0.12)
    np.testing.assert_allclose(ours.mean(axis=0), theirs.mean(axis=0), atol=0.2 * env.reset_noise)


# The v5 rules read all that the v4 rules do, and the rules do not depend on the engine.
@pytest.mark.parametrize(
    "task",
    [pytest.param(t, marks=[pytest.mark.slow] * (t != "HalfCheetah")) for t in TASKS],
)
def test_mjx_steps_like_gymnasium(task):
    """One step from each state of a Gymnasium episode. The tolerances are in docs/tasks.md."""
    name = f"{task}-v5"
    env = dj.make_env(name, "mjx")
    state, observation = env.reset(jax.random.key(1))
    reference = make_gymnasium_at(name, state.inner.fields)
    np.testing.assert_allclose(observation, reference._get_obs(), rtol=1e-4, atol=1e-4)
    errors = []
    for action in sample_actions(env, 60):
        physics = jax.tree.map_with_path(
            lambda path, leaf: jnp.asarray(getattr(reference.data, path[-1].key), leaf.dtype),
            state.inner,
        )
        _, step = env.step(state.replace(inner=physics), action)
        observation, reward, terminated, _, _ = reference.step(action)
        error = np.abs(step.observation - observation) / (1 + np.abs(observation))
        errors.append([error.max(), abs(step.reward - reward)])
        assert step.terminated == terminated
        if terminated:
            break
    assert np.all(np.median(errors, axis=0) < 1e-4)
    assert np.max(errors) < (0.5 if task == "Ant" else 1e-2)


def test_reduced_precision_does_not_reach_the_physics():
    env = dj.make_env("halfcheetah", "mjx")
    with jax.default_matmul_precision("bfloat16"):
        state = jax.eval_shape(env.reset, jax.random.key(0))[0]
        lines = jax.jit(env.step).lower(state, jnp.zeros(6)).as_text().splitlines()
    matmuls = [line for line in lines if "stablehlo.dot_general" in line]
    assert matmuls
    assert all("HIGHEST, HIGHEST" in line for line in matmuls)


def test_step_is_pure_under_vmap():
    env = dj.make_env("ant")
    states, _ = jax.vmap(env.reset)(jax.random.split(jax.random.key(0), 2))
    actions = sample_actions(env, 2)
    together = jax.vmap(env.step)(states, actions)[1].observation
    for row in (1, 0, 1):
        alone = env.step(jax.tree.map(lambda leaf, row=row: leaf[row], states), actions[row])
        np.testing.assert_array_equal(alone[1].observation, together[row])


@pytest.mark.parametrize("name", ["Ant-v4", "Ant-v5"])
def test_thread_count_and_masked_rows_do_not_change_results(name):
    env, keys = dj.make_env(name, "mujoco"), jax.random.split(jax.random.key(0), 5)
    states, actions = jax.vmap(env.reset)(keys)[0], sample_actions(env, 5)
    mask = np.array([True, False, True, True, False])
    expected = jax.vmap(env.with_num_threads(1).step)(states, actions)[0].inner
    stepped = jax.vmap(env.with_num_threads(3).step)(states, actions, mask)[0].inner
    chex.assert_trees_all_equal(tree_index(stepped, mask), tree_index(expected, mask))

    reset = jax.vmap(env.reset_env_where)(mask, expected, keys)[0]
    chex.assert_trees_all_equal(tree_index(reset, mask), tree_index(states.inner, mask))
    chex.assert_trees_all_equal(tree_index(reset, ~mask), tree_index(expected, ~mask))


@pytest.mark.parametrize("name", ["HalfCheetah-v4", "Ant-v5"])
def test_instability_ends_only_its_episode_silently(name, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    env = dj.make_env(name, time_limit=3)
    usual = env.sample_velocity_noise
    env.sample_velocity_noise = lambda key: usual(key) + 1e12 * (key[0] % 2)
    episodes = run_episodes(
        env, lambda *_: jnp.zeros((8, env.model.nu)), jax.random.split(jax.random.PRNGKey(0), 8)
    )
    assert 0 < episodes.is_nonfinite.sum() < 8
    np.testing.assert_array_equal(episodes.lengths, np.where(episodes.is_nonfinite, 0, 3))
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")


def test_task_names_are_normalized(caplog):
    assert dj.make_env("HALFcheetah").name == "HalfCheetah-v4"
    assert dj.make_env("walker2d-V5").name == "Walker2d-v5"
    assert not caplog.records
    assert dj.make_env("Ant-v2").name == "Ant-v4"
    assert "using Ant-v4" in caplog.text
