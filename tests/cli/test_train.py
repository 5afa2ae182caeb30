"""Runs and their files, through the command, as users start and stop them."""

import dataclasses
import itertools
import json
import os
import re
import resource
import shutil
import signal
import sys
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from commands import read_csv_rows, read_files, run_command, start_command, wait_until

import dbcem_jax as dj
from dbcem_jax.storage import checkpoints
from dbcem_jax.storage.run_directory import RunDirectory
from dbcem_jax.storage.run_writer import load_snapshot
from dbcem_jax.training.restore import restore_algorithm, restore_states

pytestmark = pytest.mark.xdist_group("runs")

SMALL_RUN_FLAGS = (
    "--env hopper --steps 6e3 --seeds 4 5 --eval-every 2_000 --eval-episodes 2 "
    "--checkpoint-every 1000 --learning-starts 1000 --actor-layers 16 --critic-layers 16 "
    "--batch-size 16 --time-limit 100 --dynamics-hidden-size none"
).split()


def edit_config(run, old, new):
    (run / "config.json").write_text((run / "config.json").read_text().replace(old, new))


def assert_same_run(one, other):
    for table in ("evaluations", "iterations"):
        assert read_csv_rows(one, table) == read_csv_rows(other, table)
    for seed, which in itertools.product((4, 5), ("best", "last")):
        chex.assert_trees_all_equal(
            *(dj.load_policy(run, seed, which=which) for run in (one, other))
        )


@pytest.fixture(scope="module")
def train_output(tmp_path_factory):
    directory = tmp_path_factory.mktemp("home") / "mes expériences"
    directory.mkdir()
    return directory, *run_command("train", *SMALL_RUN_FLAGS, cwd=directory)


@pytest.fixture(scope="module")
def reference_run(train_output):
    return train_output[0] / "runs" / "hopper-v4-dbcem-td3-1"


@pytest.fixture
def copied_run(reference_run, tmp_path):
    return shutil.copytree(reference_run, tmp_path / "déplacé [ici] a\\b")


def test_train_writes_directory_and_prints_next_commands(train_output, reference_run):
    directory, output, errors = train_output
    assert os.listdir(directory) == ["runs"]
    names = {"config.json", "evaluations.csv", "iterations.csv", "checkpoints", "policy", ".lock"}
    assert set(os.listdir(reference_run)) == names
    loading, compiling, *evaluations = errors.splitlines()
    assert loading.startswith("Loading")
    assert re.fullmatch(r"8 environments with engine mujoco on .* Compiling\.\.\.", compiling)
    assert all(line.startswith("seed ") for line in evaluations)
    assert "dbcem eval runs/hopper-v4-dbcem-td3-1" in output

    config = json.loads((reference_run / "config.json").read_text())
    assert (config["steps"], config["seeds"], config["engine"]) == (6000, [4, 5], "mujoco")
    assert config["device"]["count"] == min(jax.device_count(), 2)
    header = (reference_run / "evaluations.csv").read_text().splitlines()[0]
    assert header == "seed,env_steps,seconds,return_mean,return_std,nonfinite_episode_count"
    for seed in ("4", "5"):
        evaluations = [
            row for row in read_csv_rows(reference_run, "evaluations") if row["seed"] == seed
        ]
        assert [int(row["env_steps"]) // 2000 for row in evaluations] == [1, 2, 3]
        assert f"{float(evaluations[-1]['return_mean']):,.1f}" in output
        iterations = [
            row for row in read_csv_rows(reference_run, "iterations") if row["seed"] == seed
        ]
        assert [int(row["iteration"]) for row in iterations] == list(range(1, len(iterations) + 1))
        assert int(iterations[-2]["env_steps"]) < 6000 <= int(iterations[-1]["env_steps"])


def test_resume_after_kill_and_signals_matches_reference(reference_run, tmp_path):
    run = tmp_path / "a run [1]"
    process = start_command("train", *SMALL_RUN_FLAGS, "--out", run)
    wait_until((run / "config.json").exists, process)
    with pytest.raises(dj.InputError, match="another process is writing"):
        dj.resume(run)
    wait_until(lambda: list(run.glob("checkpoints/*tmp*")), process)
    process.kill()  # While the first checkpoint is half written.
    process.communicate()

    for number in (signal.SIGINT, signal.SIGTERM):
        saved = set(run.glob("checkpoints/*[0-9]"))
        process = start_command("resume", run)
        wait_until(lambda saved=saved: set(run.glob("checkpoints/*[0-9]")) - saved, process)
        process.send_signal(number)
        errors = process.communicate(timeout=60)[1]
        assert process.returncode == 128 + number
        assert errors.endswith(f"Saved. To resume: dbcem resume '{run}'\n")

    run_command("resume", run)
    assert_same_run(run, reference_run)
    seconds = [row.seconds for row in RunDirectory(run).read_evaluations()]
    assert seconds == sorted(seconds)


def test_resume_skips_corrupt_checkpoint(reference_run, copied_run):
    newest = max(copied_run.glob("checkpoints/*"), key=lambda path: int(path.name))
    largest = max(newest.rglob("*"), key=lambda path: path.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.write_bytes(content)
    errors = run_command("resume", copied_run)[1]
    assert f"{newest} is corrupt" in errors
    assert_same_run(copied_run, reference_run)


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_full_disk_keeps_last_checkpoint(reference_run, copied_run):
    process = start_command(
        "resume", copied_run, "--steps", 7000, env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    )
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (200_000, 200_000))
    errors = process.communicate()[1]
    assert process.returncode == 1
    assert "seed 5  step 7," in errors  # Saved on two devices, it trained on with one.
    assert re.search(r"newest checkpoint in .* is of step 6,144\.", errors.splitlines()[-1])
    for command in (["compare"], ["export", "--output", copied_run / "policy.onnx"]):
        assert "its stored policy is of step 6,144" in "".join(run_command(*command, copied_run))
    assert "Traceback" not in errors
    assert sorted(os.listdir(copied_run / "checkpoints")) == sorted(
        os.listdir(reference_run / "checkpoints")
    )
    assert checkpoints.load_newest(copied_run / "checkpoints").arrays["env_steps"].min() >= 6000


def test_run_moves_between_the_default_device_and_a_cpu(copied_run):
    before = read_csv_rows(copied_run, "iterations")
    run_command("resume", copied_run, "--steps", 6500, env=os.environ | {"JAX_PLATFORMS": "cpu"})
    after = read_csv_rows(copied_run, "iterations")
    assert after[: len(before)] == before
    assert 6500 <= int(after[-1]["env_steps"]) < 6500 + 8 * 32


def test_checkpoint_of_another_engine_starts_new_episodes(reference_run):
    run = RunDirectory(reference_run)
    snapshot = load_snapshot(run, run.read_config())
    config = dataclasses.replace(run.read_config(), engine="mjx")
    algo, config = restore_algorithm(config, None, None, accept_code_change=False)
    states, arrays = restore_states(snapshot, algo, config, run), snapshot.state_arrays
    assert states.collector is None
    assert states.replay.pending.truncated.all()
    np.testing.assert_array_equal(states.agent.gaussian.mean, arrays["agent.gaussian.mean"])


def test_evaluation_settings_do_not_change_training(reference_run, tmp_path):
    run_command(
        "train", *SMALL_RUN_FLAGS, "--out", tmp_path, "--eval-every", 700, "--eval-episodes", 3
    )
    for seed in (4, 5):
        chex.assert_trees_all_equal(
            *(dj.load_policy(run, seed, which="last") for run in (tmp_path, reference_run))
        )


def test_eval_needs_only_policy_directory(reference_run, tmp_path):
    shutil.copytree(reference_run / "policy", tmp_path / "policy")
    scores = json.loads(run_command("eval", tmp_path, "--json", "--episodes", 4)[0])
    assert [list(score) for score in scores] == [
        ["seed", "return_mean", "return_std", "nonfinite_episode_count", "metrics"]
    ] * 2
    finals = {row.seed: row.return_mean for row in RunDirectory(reference_run).read_evaluations()}
    for score in scores:
        assert score["return_mean"] == pytest.approx(finals[score["seed"]], rel=0.2)


@pytest.mark.parametrize(
    ("corrupt_fn", "message"),
    [
        (lambda run: shutil.rmtree(run / "checkpoints"), "checkpoints of .* are missing"),
        (lambda run: [p.unlink() for p in run.glob("checkpoints/*/manifest*")], "every checkpoint"),
        (lambda run: [shutil.rmtree(run / d) for d in ("checkpoints", "policy")], "are missing"),
        (lambda run: edit_config(run, '"relu"', '"tanh"'), "activation is 'tanh', expected 'relu'"),
        (lambda run: edit_config(run, '"time_limit": 100', '"time_limit": []'), "time_limit"),
        (lambda run: edit_config(run, '"steps": 6000', '"steps": "x"'), "steps must be a whole"),
        (lambda run: edit_config(run, '"n_step": 2', '"n_step": {}'), "n_step must be a whole"),
        (lambda run: edit_config(run, '"count": ', '"count": null, "x": '), "device.count"),
        (lambda run: (run / "config.json").write_text("{"), "config.json is corrupt"),
        (lambda run: (run / "config.json").write_text('{"format_version": 99}'), "Upgrade"),
    ],
)
def test_rejected_resume_changes_nothing(copied_run, corrupt_fn, message):
    corrupt_fn(copied_run)
    before = read_files(copied_run)
    with pytest.raises(dj.InputError, match=message):
        dj.resume(copied_run)
    assert read_files(copied_run) == before


def test_load_policy_rejects_bad_input(copied_run):
    with pytest.raises(dj.InputError, match=r"no seed 0. Its seeds are \[4, 5\]"):
        dj.load_policy(copied_run, seed=0)
    with pytest.raises(dj.InputError, match="expected an observation of shape"):
        dj.load_policy(copied_run)(np.zeros(3))
    np.savez(copied_run / "policy" / "seed_4.npz", description=np.array({"pickled": Path()}))
    with pytest.raises(dj.InputError, match=r"corrupt .*allow_pickle"):
        dj.load_policy(copied_run)
