"""What the experiments share: commands from a cold start, timing, and calls to the peers."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import peers

from dbcem_jax.storage.run_directory import RunDirectory

DBCEM = [sys.executable, "-m", "dbcem_jax"]
IMAGES = Path(__file__).parents[1] / "docs" / "images"
USER_ENVIRONMENT = dict(os.environ)
"""For other processes. It has none of what a benchmark sets for its own."""


@contextlib.contextmanager
def open_cold_start():
    """Returns an unused path for a run, and an environment whose compilation cache is empty."""
    with tempfile.TemporaryDirectory() as directory:
        yield (
            Path(directory, "run"),
            USER_ENVIRONMENT | {"JAX_COMPILATION_CACHE_DIR": f"{directory}/cache"},
        )


def run_training_command(flags, timeout=None, run=None, environment=None):
    """The evaluations of `dbcem train` within `timeout` seconds, by default from a cold start."""
    with open_cold_start() as (temporary_run, cold_environment):
        run = run or temporary_run
        command = [*DBCEM, "train", *flags.split(), "--out", run]
        options = {"env": environment or cold_environment, "capture_output": True, "text": True}
        try:
            subprocess.run(command, check=True, timeout=timeout, **options)
        except subprocess.TimeoutExpired:
            print(f"Stopped after {timeout} s: {flags}")
        except subprocess.CalledProcessError as error:
            error.add_note(error.stderr)
            raise
        return RunDirectory(run).read_evaluations()


def run_and_measure(command, **options):
    """Runs it. Returns its output, its seconds and its peak memory in megabytes."""
    start_time = time.monotonic()
    process = subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, text=True, **options
    )
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    return output, time.monotonic() - start_time, round(usage.ru_maxrss * 1024 / 1e6)


def get_seconds_per_step(rows):
    """Of the first seed, from its first evaluation on, so without start-up."""
    rows = [row for row in rows if row.seed == rows[0].seed]
    if len(rows) < 2:
        return None
    return (rows[-1].seconds - rows[0].seconds) / (rows[-1].env_steps - rows[0].env_steps)


def measure_best_seconds(function, *arguments, repeat_count=5):
    """The minimum of `repeat_count` calls, after one call that compiles."""
    import jax

    timer = timeit.Timer(lambda: jax.block_until_ready(function(*arguments)))
    return min(timer.repeat(repeat_count + 1, 1)[1:])


def jit_with_options(function):
    """With the options that the command uses."""
    import jax

    import dbcem_jax as dj

    return jax.jit(function, compiler_options=dj.COMPILER_OPTIONS)


class Peers:
    """`peer("name", *arguments)` calls that function of peers.py in the peers' environment."""

    def __init__(self, python=None):
        self.python = python or Path("runs", "peers", "bin", "python")
        if not python:
            subprocess.run([sys.executable, "-m", "venv", self.python.parents[1]], check=True)
            packages = [*peers.PACKAGES, "gymnasium[mujoco]"]
            subprocess.run([self.python, "-m", "pip", "install", "-q", *packages], check=True)

    def __call__(self, function, *arguments):
        command = [self.python, peers.__file__, function, json.dumps(arguments)]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=USER_ENVIRONMENT)
        return json.loads(output.stdout.splitlines()[-1])
