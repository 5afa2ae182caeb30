import dataclasses

import chex
import jax
import numpy as np
import pytest
from probes import evaluate_runner, make_run_config

from dbcem_jax.jax_utils.tree import tree_index
from dbcem_jax.testing import make_small_algorithm, make_target_env
from dbcem_jax.training.batch_runner import BatchRunner
from dbcem_jax.training.devices import plan_execution, select_devices
from dbcem_jax.training.overlapped_runner import OverlappedRunner


def test_vmapped_seeds_stop_at_their_own_targets():
    algo = make_small_algorithm("dbcem-td3", make_target_env(), rollout_length=None)
    execution = plan_execution(algo, 3, select_devices(algo, 3))
    # The fourth seed is padding.
    batch = BatchRunner(
        algo, make_run_config([1, 2, 3]), dataclasses.replace(execution, seed_batch_size=4)
    )
    batch.init()
    before = batch.get_policies()
    logs = batch.advance(np.array([300, 0, 230]))
    assert [log["env_steps"].tolist() for log in logs] == [[240, 280, 320], [], [240]]
    assert batch.read(lambda state: state.replay.insert_count).tolist() == [320, 200, 240]
    chex.assert_trees_all_equal(*(tree_index(p, 1) for p in (batch.get_policies(), before)))
    assert np.all(evaluate_runner(batch).returns < 0)


@pytest.mark.parametrize(
    ("runner_type", "settings"),
    [
        (OverlappedRunner, {}),
        pytest.param(
            BatchRunner,
            {"pooled_targets": False, "rollout_length": None},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_two_devices_match_one(runner_type, settings, two_cpu_devices):
    algo = make_small_algorithm("dbcem-td3", make_target_env(), actor_buffer_size=11, **settings)
    results = []
    for device_count in (1, 2):
        execution = plan_execution(algo, 1, np.array([jax.devices()[:device_count]]))
        runner = runner_type(algo, make_run_config([1], 3), execution)
        runner.init()
        runner.advance(np.array([320]))
        state = runner.read(lambda s: (s.agent.gaussian, s.agent.critic_buffer.params, s.replay))
        results.append((state, evaluate_runner(runner)))
    chex.assert_trees_all_close(*results, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("cores", "seeds", "actors", "shape"),
    [(4, 1, 2, (1, 2)), (4, 1, 3, (1, 1)), (4, 2, 2, (2, 1)), (1, 1, 2, (1, 1)), (2, 1, 2, (1, 1))],
)
def test_seed_uses_spare_cores_and_leaves_one_thread_idle(
    monkeypatch, cores, seeds, actors, shape, two_cpu_devices
):
    monkeypatch.setattr("dbcem_jax.training.devices.get_core_count", lambda: cores)
    algo = make_small_algorithm("dbcem-td3", make_target_env(), actors=actors)
    assert select_devices(algo, seeds).shape == shape
    assert select_devices(algo, seeds, max_per_seed=1).shape[1] == 1
