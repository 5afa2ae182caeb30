"""NCNES and CEM give the serial result on several devices, and on several hosts."""

import dataclasses
import os
import signal
import socket
import threading

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import read_csv_rows, run_command, start_command, wait_until
from probes import evaluate_runner, make_run_config

import dbcem_jax as dj
from dbcem_jax.algorithms.context import BuildContext
from dbcem_jax.algorithms.evolution_strategy import get_rollout_batch_size
from dbcem_jax.cli.main import main
from dbcem_jax.jax_utils.host_callback import call_host
from dbcem_jax.testing import make_small_algorithm, make_target_env
from dbcem_jax.training.batch_runner import BatchRunner
from dbcem_jax.training.devices import plan_execution
from dbcem_jax.training.work_queue import WorkQueue

pytestmark = pytest.mark.xdist_group("devices")


@pytest.mark.parametrize(
    ("name", "model"), [("ncnes", "island"), ("ncnes", "hybrid"), ("cem", None)]
)
def test_two_devices_match_serial_result(name, model, monkeypatch, two_cpu_devices):
    monkeypatch.setattr(
        "dbcem_jax.training.devices._get_pool_thread_count", lambda: 3
    )  # As the command has.
    algo = make_small_algorithm(name, make_target_env(), fitness_episodes=3, random_episodes=True)
    algo = dataclasses.replace(algo, computing_model=model)
    results = []
    for device_count in (1, 2):
        batch = BatchRunner(
            algo,
            make_run_config([1], 3),
            plan_execution(algo, 1, np.array([jax.devices()[:device_count]])),
        )
        batch.init()
        log = batch.advance(np.array([8000]))[0]
        results.append((log, batch.read(jax.tree.leaves), evaluate_runner(batch)))
    chex.assert_trees_all_equal(*results)
    episodes = np.diff(log["env_steps"]) / 20 / (32 if name == "cem" else 35)
    assert np.all((episodes >= 1) & (episodes <= 3))
    assert len(set(episodes)) > 1


def test_accelerators_divide_population_into_equal_batches(monkeypatch, two_cpu_devices):
    def get_sizes():
        algo = make_small_algorithm("ncnes", make_target_env())
        actor, search = (
            BuildContext(algo.env, algo.config).make_actor(),
            dj.search.NCNES(samples=10),
        )
        batch_size = get_rollout_batch_size(algo.config, search, actor, 35, 2)
        return batch_size, max(algo.workload.device_counts)

    assert get_sizes() == (5, 7)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert get_sizes() == (18, 35)


def test_work_queue_gives_next_task_to_idle_device(two_cpu_devices):
    others_done = threading.Semaphore(0)

    def run_callback(results, indices):
        if indices[0, 0] == 0:  # An even split would leave two tasks waiting behind this one.
            assert all(others_done.acquire(timeout=20) for _ in range(5))
        else:
            others_done.release()
        results[:] = 10 * indices

    def run_task(index):
        result = call_host(run_callback, [jax.ShapeDtypeStruct((1,), jnp.int32)], index[None])[0][0]
        return result, jax.lax.axis_index("devices")

    queue = WorkQueue(("devices",), local_size=2, queue_axis="seeds")
    mesh = jax.sharding.Mesh(np.array([jax.devices()]), ("seeds", "devices"))
    run = jax.jit(
        jax.shard_map(
            lambda: queue.map(run_task, 6),
            mesh=mesh,
            in_specs=(),
            out_specs=jax.P(),
            check_vma=False,
        )
    )
    for _ in range(2):
        results, devices = map(np.asarray, run())
        assert results.tolist() == [0, 10, 20, 30, 40, 50]
        assert np.all(devices[1:] != devices[0])


def start_two_hosts(tmp_path, *arguments):
    """The second works in a directory of its own, as if it shared no disk."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        hosts = "--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--processes", 2
    (tmp_path / "elsewhere").mkdir(exist_ok=True)
    return [
        start_command(*arguments, *hosts, "--process-id", number, cwd=directory)
        for number, directory in enumerate([tmp_path, tmp_path / "elsewhere"])
    ]


@pytest.mark.slow
def test_two_hosts_match_serial_result_after_either_is_killed(tmp_path, two_cpu_devices):
    flags = "--env hopper --algo ncnes --steps 24000 --time-limit 50 --seeds 3 --eval-episodes 3"
    flags = ["train", *flags.split(), "--checkpoint-every", 3000, "--out"]
    run, serial = tmp_path / "run", tmp_path / "serial"
    run_command(*flags, serial, "--computing-model", "serial")

    for dying, arguments in ((1, [*flags, "run"]), (0, ["resume", "run"])):
        saved = set(run.glob("checkpoints/*[0-9]"))
        processes = start_two_hosts(tmp_path, *arguments)
        try:
            wait_until(
                lambda saved=saved: set(run.glob("checkpoints/*[0-9]")) - saved, processes[0]
            )
            processes[dying].send_signal(signal.SIGTERM if dying else signal.SIGKILL)
            errors = processes[1 - dying].communicate(timeout=60)[1]
        finally:
            for process in processes:
                process.kill()
        assert processes[1 - dying].returncode != 0
        # JAX itself may notice first that the coordinator is gone.
        assert "another process of this run" in errors or (not dying and "Terminating" in errors)
        assert "Traceback" not in errors

    run_command("resume", run)
    for table in ("evaluations", "iterations"):
        assert read_csv_rows(run, table) == read_csv_rows(serial, table)
    chex.assert_trees_all_equal(dj.load_policy(run), dj.load_policy(serial))
    assert os.listdir(tmp_path / "elsewhere") == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--processes 2", "need --coordinator"),
        ("--coordinator localhost --processes 2", "HOST:PORT"),
        ("--coordinator localhost:7000 --processes 2 --process-id 2", "below N"),
    ],
)
def test_bad_host_flags_are_rejected(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["resume", "run", *flags.split()])
    assert message in capsys.readouterr().err
