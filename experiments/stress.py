"""Checks that are too long for the tests.

    python experiments/stress.py [kills] [scale]

kills    kills runs at random moments, and requires the reference run's rows and parameters
scale    multiplies one size at a time by ten, and prints the seconds and the peak memory
"""

import contextlib
import random
import shutil
import subprocess
import sys
from pathlib import Path

import chex
import jax.numpy as jnp
from harness import DBCEM, open_cold_start, run_and_measure

import dbcem_jax as dj
from dbcem_jax.storage import checkpoints
from dbcem_jax.storage.run_directory import RunDirectory

SMALL = "--actor-layers 16 --critic-layers 16 --batch-size 16 --actor-batch-size 16"
KILL_COUNTS = {
    # On two cores, three pairs take one, so the other collects concurrently.
    f"--env hopper --steps 30000 --actors 3 {SMALL}": 50,
    "--env gym:CartPole-v1 --algo ncnes --steps 100000": 15,
}
SCALED_FLAGS = {
    "usual": "",
    "population": "--actors 20 --actor-buffer-size 100",
    "seeds": f"--seeds {' '.join(map(str, range(10)))}",
    "episode length": "--time-timeout 10000",
    "observation size": "--env stress:make_wide_env",
    "replay and steps": "--steps 1200000",
}


def run_kill_test():
    for flags, count in KILL_COUNTS.items():
        with open_cold_start() as (run, environment):
            train = [*DBCEM, "train", *flags.split(), "--checkpoint-every", "1000", "--out"]
            quiet = {"env": environment, "stderr": subprocess.DEVNULL}
            for name in ("cold", "warm"):
                seconds = run_and_measure([*train, f"{run}-{name}"], **quiet)[1]
            reference, generator, remaining, finished_count = (
                read_outcome(f"{run}-warm"),
                random.Random(0),
                count,
                0,
            )
            while remaining or run.exists():
                exists = (run / "config.json").exists()
                command = [*DBCEM, "resume", run] if exists else [*train, run]
                timeout = generator.uniform(0, seconds) if remaining else None
                remaining -= 1
                with contextlib.suppress(subprocess.TimeoutExpired):  # It sends SIGKILL.
                    subprocess.run(
                        command, check=True, timeout=timeout, stdout=subprocess.DEVNULL, **quiet
                    )
                    chex.assert_trees_all_equal(read_outcome(run), reference)
                    shutil.rmtree(run)
                    remaining, finished_count = remaining + 1, finished_count + 1
        print(
            f"{flags}: {count} kills, and {finished_count} runs that ended as the reference one did"
        )


def read_outcome(path):
    run = RunDirectory(path)
    arrays = dict(checkpoints.load_newest(run.checkpoints).arrays)
    del arrays["run.seconds"], arrays["run.evaluations"]
    evaluations = [(row.env_steps, row.return_mean) for row in run.read_evaluations()]
    return arrays, evaluations, run.read_iterations(0), dj.load_policy(path)


def make_narrow_env(size=30):
    """Its steps cost next to nothing, and its episodes last to the time limit."""

    def step(state, action):
        state = 0.9 * jnp.roll(state, 1) + action[0]
        return state, state, -jnp.abs(state[0] - 1), False

    return dj.from_functions(lambda _: (jnp.zeros(size),) * 2, step, dj.Box.between([-1], [1]))


def make_wide_env():
    return make_narrow_env(300)


def run_scale_test():
    for name, flags in SCALED_FLAGS.items():
        flags = f"--env stress:make_narrow_env --steps 120000 --updates-per-step 0.01 {flags}"
        with open_cold_start() as (run, environment):
            command = [*DBCEM, "train", *flags.split(), "--out", run]
            quiet = {"env": environment, "stderr": subprocess.DEVNULL}
            _, seconds, megabytes = run_and_measure(command, cwd=Path(__file__).parent, **quiet)
        print(f"{name}: {seconds:.0f} s, {megabytes:,} MB", flush=True)


if __name__ == "__main__":
    checks = {"kills": run_kill_test, "scale": run_scale_test}
    for name in sys.argv[1:] or checks:
        checks[name]()
