"""The collector and the learner as separate programs, on separate devices."""

import re
from unittest import mock

import chex
import jax
import numpy as np
import pytest
from probes import make_run_config

import dbcem_jax as dj
from dbcem_jax.jax_utils.tree import tree_index
from dbcem_jax.testing import make_small_algorithm, make_target_env
from dbcem_jax.training.devices import ExecutionConfig, plan_execution
from dbcem_jax.training.overlapped_runner import OverlappedRunner


def start_runner(algo, seeds):
    """The second CPU device collects. The learner has the accelerator, or else the first."""
    learner, collector = np.array([jax.devices()[:1]]), np.array([jax.devices("cpu")[1:2]])
    execution = ExecutionConfig(learner, collector, collector, len(seeds), num_threads=2)
    assert execution.is_collection_concurrent
    runner = OverlappedRunner(algo, make_run_config(seeds), execution)
    runner.init()
    return runner


def test_ant_segment_makes_one_transfer_each_way():
    algo = dj.make_algorithm("dbcem-td3", dj.make_env("ant", "mujoco"), learning_starts=0)
    runner, size = start_runner(algo, [0]), algo.workload.max_steps_per_iteration
    runner.advance(np.array([size]))
    # The guard rejects any transfer that does not go through `device_put`.
    jax.config.update("jax_transfer_guard", "disallow")
    try:
        with mock.patch.object(jax, "device_put", wraps=jax.device_put) as device_put:
            (log,) = runner.advance(np.array([3 * size]))
    finally:
        jax.config.update("jax_transfer_guard", None)
    learner, collector = {jax.devices()[0]}, {jax.devices("cpu")[1]}
    calls = [call.args for call in device_put.call_args_list]
    transfers = [(array.devices(), sharding.device_set) for array, sharding in calls]
    assert transfers == [(collector, learner), (learner, collector)] * 2
    assert log["env_steps"].tolist() == [2 * size, 3 * size]
    assert np.all(log["critic_loss"] > 0)


@pytest.mark.parametrize(("engine", "method"), [("mujoco", "learn"), ("mjx", "step")])
def test_ant_device_programs_lower_without_host_callback(engine, method):
    algo = dj.make_algorithm("dbcem-td3", dj.make_env("ant", engine))
    behavior = jax.eval_shape(algo.functions.off_policy.get_behavior, algo.state_shapes)

    def learn(state, behavior, rollout):
        state = algo.functions.off_policy.learn_during_collection(state.replace(collector=None))[0]
        state, metrics = algo.functions.off_policy.learn_after_collection(state, behavior, rollout)
        return state, metrics, algo.functions.off_policy.get_behavior(state)

    program, arguments = algo.step, [algo.state_shapes]
    if method == "learn":
        rollout = jax.eval_shape(
            algo.functions.off_policy.collect, algo.state_shapes.collector, behavior
        )[1]
        program, arguments = learn, [algo.state_shapes, behavior, rollout]
    exported = jax.export.export(jax.jit(program), platforms=["cuda", "tpu"])(*arguments)
    assert exported.platforms == ("cuda", "tpu")
    pattern = r"custom_call @\w*callback|stablehlo\.(?:send|recv)"
    assert not re.findall(pattern, exported.mlir_module())


def test_concurrent_seeds_match_step():
    algo = make_small_algorithm("dbcem-td3", make_target_env(), anneal=False)
    runner = start_runner(algo, [1, 2])
    logs = runner.advance(np.array([400, 400]))
    state, losses = algo.init(jax.random.split(jax.random.PRNGKey(2))[0]), []
    while state.env_steps < 400:
        state, metrics = algo.step(state)
        losses.append(metrics["critic_loss"])
    assert losses[-1] > 0
    np.testing.assert_allclose(logs[1]["critic_loss"], losses, rtol=0.02)
    chex.assert_trees_all_close(
        tree_index(runner.read(lambda s: s.replay), 1), state.replay, atol=0.02
    )


@pytest.mark.parametrize(
    ("core_count", "overlap", "is_concurrent", "num_threads"),
    [(1, True, False, 1), (4, True, True, 3), (4, False, False, 4)],
)
def test_cpu_collector_takes_spare_cores(
    core_count, overlap, is_concurrent, num_threads, monkeypatch, two_cpu_devices
):
    monkeypatch.setattr("dbcem_jax.training.devices.get_core_count", lambda: core_count)
    algo = make_small_algorithm("td3", make_target_env(), overlap=overlap)
    execution = plan_execution(algo, 1, np.array([jax.devices()[:1]]))
    assert execution.is_collection_concurrent == is_concurrent
    assert execution.num_threads == num_threads
