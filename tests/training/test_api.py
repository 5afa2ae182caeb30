"""Runs under moves, copies, edits and interruptions, from Python."""

import errno
import shutil
import types
from pathlib import Path
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from commands import (
    STORED_RUNS,
    read_csv_rows,
    read_files,
)
from probes import (
    UNIT_BOX,
)

import dbcem_jax as dj
from dbcem_jax.analysis.comparison import compare_runs
from dbcem_jax.config.run import RunConfig
from dbcem_jax.storage import checkpoints
from dbcem_jax.storage.run_directory import RunDirectory
from dbcem_jax.testing import make_small_algorithm, make_target_env
from dbcem_jax.training import memory_check
from dbcem_jax.training.jobs import resolve_for_run
from dbcem_jax.training.restore import restore_algorithm

pytestmark = pytest.mark.xdist_group("api")

OPTIONS = {"eval_every": 80, "eval_episodes": 2, "checkpoint_every": 160, "quiet": True}


class SimulatedKillError(Exception):
    pass


@pytest.fixture(scope="module")
def algo():
    return make_small_algorithm("cem", make_target_env(), population=2, actor_layers=2)


@pytest.fixture(scope="module")
def reference_run(algo, tmp_path_factory):
    return dj.train(algo, 800, directory=tmp_path_factory.mktemp("reference"), **OPTIONS).directory


def test_random_kills_moves_copies_and_edits_match_reference(algo, reference_run, tmp_path):
    random, run = np.random.default_rng(0), tmp_path / "start [0]"

    def kill_at_random(evaluation):
        for table in run.glob("*.csv") if random.random() < 0.4 else ():  # As a spreadsheet does.
            header, *lines = table.read_text().replace(",", ";").replace(".", ",").splitlines()
            table.write_text("\r\n".join([header, *lines[::-1]]), "utf-8-sig")
        if random.random() < 0.35:
            raise SimulatedKillError

    kill_count = 0
    while True:
        try:
            if kill_count:
                dj.resume(run, algo=algo, callback=kill_at_random, quiet=True)
            else:
                dj.train(algo, 800, directory=run, callback=kill_at_random, **OPTIONS)
            break
        except SimulatedKillError:
            kill_count += 1
            move_fn = shutil.copytree if random.random() < 0.5 else shutil.move
            run = Path(move_fn(run, tmp_path / f"moved\\[{kill_count}] *"))
    assert kill_count >= 3
    assert read_csv_rows(run, "evaluations") == read_csv_rows(reference_run, "evaluations")
    assert RunDirectory(run).read_iterations(0) == RunDirectory(reference_run).read_iterations(0)
    chex.assert_trees_all_equal(dj.load_policy(run), dj.load_policy(reference_run))


def test_process_stops_when_its_directory_is_replaced(algo, reference_run, tmp_path):
    run, files = tmp_path / "run", {}

    def replace_directory(evaluation):
        shutil.rmtree(run)
        files.update(read_files(shutil.copytree(reference_run, run)))

    with pytest.raises(dj.RunError, match="moved, deleted or replaced"):
        dj.train(algo, 800, directory=run, callback=replace_directory, **OPTIONS)
    assert read_files(run) == files


def test_failed_first_save_reports_that_nothing_is_stored(algo, tmp_path):
    failure = OSError(errno.ENOSPC, "No space left on device")
    with (
        mock.patch.object(checkpoints, "save_checkpoint", side_effect=failure),
        pytest.raises(dj.RunError, match="has no checkpoint and no policy"),
    ):
        dj.train(algo, 80, directory=tmp_path, **OPTIONS)
    assert "no policy is stored" in compare_runs([tmp_path]).notes[0]


def test_resume_rejects_another_environment_unless_accepted(reference_run, tmp_path):
    run = shutil.copytree(reference_run, tmp_path / "run")
    other = make_small_algorithm(
        "cem", make_target_env(reward_scale=2), population=2, actor_layers=2
    )
    with pytest.raises(dj.InputError, match="code of your env"):
        dj.resume(run, algo=other)
    config = RunDirectory(run).read_config()
    assert restore_algorithm(config, other, None, True)[1].task_identity != config.task_identity
    v5 = dj.make_algorithm("dbcem-td3", dj.make_env("Hopper-v5", time_limit=20))
    with pytest.raises(dj.InputError, match="env is 'Hopper-v5', expected 'Hopper-v4'"):
        restore_algorithm(RunDirectory(STORED_RUNS / "format-1").read_config(), v5, None, False)


@pytest.mark.parametrize(("settings", "expected"), [({}, 240), ({"anneal_steps": 50}, 50)])
def test_extension_stretches_a_derived_schedule(settings, expected, tmp_path):
    algo = make_small_algorithm("ncnes", make_target_env(), distributions=1, samples=4, **settings)
    dj.train(algo, 80, directory=tmp_path, **OPTIONS)
    dj.resume(tmp_path, 240, algo=algo, quiet=True)
    assert RunDirectory(tmp_path).read_config().settings["anneal_steps"] == expected
    assert (
        checkpoints.load_newest(tmp_path / "checkpoints").arrays["hyperparams.anneal_steps"]
        == expected
    )


def test_caller_matmul_precision_reaches_tracing(tmp_path):
    precisions = set()

    def step(state, action):
        precisions.add(jax.config.jax_default_matmul_precision)
        return state, state, action[0], True

    env = dj.from_functions(lambda _: (jnp.zeros(1), jnp.zeros(1)), step, UNIT_BOX, 1)
    precisions.clear()  # Making the environment traces a step too.
    with jax.default_matmul_precision("highest"):
        dj.train(make_small_algorithm("cem", env, population=2), 2, directory=tmp_path, **OPTIONS)
    assert precisions == {"highest"}


def test_memory_estimate_follows_the_budget(monkeypatch):
    monkeypatch.setattr(
        memory_check, "get_host_memory_limit", lambda: 2e9 + psutil.Process().memory_info().rss
    )
    env = dj.from_functions(
        lambda _: (0, jnp.zeros(4000)), lambda *_: (0, jnp.zeros(4000), 0, 0), UNIT_BOX
    )

    def check(steps):
        run = RunConfig(steps=steps)
        algo = resolve_for_run(dj.make_algorithm("dbcem-td3", env), run)
        memory_check.check_memory_requirements(algo, steps, 1, 1)

    check(1000)
    with pytest.raises(dj.InputError, match="GB of memory"):
        check(10**6)
    gpu = types.SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": 10**12})
    monkeypatch.setattr(jax, "local_devices", lambda: [gpu])
    with pytest.raises(dj.InputError, match="GB of host memory"):
        check(10**6)
