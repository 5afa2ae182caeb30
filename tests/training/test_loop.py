import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import UNIT_BOX

import dbcem_jax as dj
from dbcem_jax.storage import checkpoints
from dbcem_jax.testing import make_small_algorithm, make_target_env


def test_divergence_stops_run_and_keeps_checkpoint(tmp_path):
    algo = make_small_algorithm(
        "dbcem-td3", make_target_env(), critic_learning_rate=1e30, learning_starts=1500
    )
    with pytest.raises(dj.RunError, match="diverged"):
        dj.train(algo, 5000, directory=tmp_path, checkpoint_every=1000, quiet=True)
    arrays = checkpoints.load_newest(tmp_path / "checkpoints").arrays
    chex.assert_tree_all_finite({k: v for k, v in arrays.items() if "critic" in k})


def test_callback_stops_run_and_tensorboard_logs_it(tmp_path):
    observations, events = [], []

    def callback(evaluation):
        observations.append(evaluation.env_steps)
        events.append(evaluation)
        return len(observations) == 2

    algo = make_small_algorithm("td3", make_target_env())
    result = dj.train(
        algo, 8000, [1], tmp_path, eval_every=100, callback=callback, quiet=True, tensorboard=True
    )
    assert observations == [100, 200]
    assert result.final[1].env_steps == 200
    assert events[-1].training_metrics["env_steps"] == 200
    chex.assert_trees_all_equal(
        events[-1].policy.params, dj.load_policy(tmp_path, which="last").params
    )
    (path,) = tmp_path.glob("tensorboard/seed_1/events.*")
    # Once for each evaluation, and once as the metric of the hyperparameters' table.
    assert path.read_bytes().count(b"evaluations/return_mean") == 3
    assert b"critic_learning_rate" in path.read_bytes()
    with pytest.raises(dj.InputError, match="made in Python"):
        dj.resume(tmp_path)
    with pytest.raises(dj.InputError, match=r"discount is 0.1, expected 0.96"):
        dj.resume(tmp_path, algo=make_small_algorithm("td3", make_target_env(), discount=0.1))


def test_any_environment_state_is_saved_and_resumed(tmp_path):
    def reset(key):
        state = {
            "key": jax.random.key(jax.random.bits(key)),
            "empty": jnp.zeros((0, 3)),
            "reward/narrow": jnp.bfloat16(0),
            "count": 0,
        }
        return state, jnp.zeros(1)

    def step(state, action):
        key, noise_key = jax.random.split(state["key"])
        observation = jax.random.normal(noise_key, (1,))
        return state | {"key": key, "count": state["count"] + 1}, observation, action[0], False

    algo = make_small_algorithm("td3", dj.from_functions(reset, step, UNIT_BOX, 7))
    dj.train(algo, 80, directory=tmp_path / "whole", quiet=True)
    dj.train(algo, 60, directory=tmp_path / "parts", quiet=True)
    dj.resume(tmp_path / "parts", 80, algo=algo, quiet=True)
    chex.assert_trees_all_equal(*(dj.load_policy(tmp_path / run) for run in ("whole", "parts")))


def test_always_nonfinite_environment_stops_run(tmp_path):
    env = dj.from_functions(
        lambda _: (0, np.zeros(1)), lambda *_: (0, np.ones(1), np.nan, 0), UNIT_BOX, 5
    )
    with pytest.raises(dj.RunError, match="NaN or infinity"):
        dj.train(make_small_algorithm("td3", env), directory=tmp_path, quiet=True)


def test_faulty_step_and_callback_are_rejected_before_anything_is_written(tmp_path):
    env = dj.from_functions(
        lambda _: (0, np.zeros(1)), lambda *_: (0, np.ones(1), np.ones(2), 0), UNIT_BOX
    )
    with pytest.raises(dj.InputError, match=r"reward has shape \(2,\)"):
        dj.train(make_small_algorithm("td3", env), directory=tmp_path)
    with pytest.raises(dj.InputError, match="lambda evaluation"):
        dj.train(make_small_algorithm("td3", env), directory=tmp_path, callback=lambda: 0)
    assert not list(tmp_path.iterdir())


def test_policy_outlives_a_donated_state():
    algo = make_small_algorithm("td3", make_target_env())
    state = jax.tree.map(lambda leaf: jnp.ones(leaf.shape, leaf.dtype), algo.state_shapes)
    policy, expected = algo.policy(state), algo.act(state, np.ones(2))
    jax.tree.map(lambda leaf: leaf.delete(), state)
    assert policy(np.ones(2)) == expected
