"""Runs the command, and reads what it wrote."""

import csv
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest

from dbcem_jax.cli.main import main
from dbcem_jax.config.run import RunConfig
from dbcem_jax.storage.run_directory import RunDirectory
from dbcem_jax.storage.stored_config import DeviceDescription, StoredConfig
from dbcem_jax.storage.tables import TableWriter

STORED_RUNS = Path(__file__).parent / "stored"


def start_command(*arguments, **options):
    command = [sys.executable, "-m", "dbcem_jax", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, **pipes, **options)


def run_command(*arguments, status=0, **options):
    process = start_command(*arguments, **options)
    output, errors = process.communicate()
    assert process.returncode == status, errors
    assert "Traceback" not in errors
    return output, errors


def get_cli_error(capsys, command):
    """Runs the command in this process. It must exit with status 2 and one line."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as raised:
        main(shlex.split(command))
    assert raised.value.code == 2
    (line,) = (
        capsys.readouterr().err.removeprefix("Loading JAX and the environment...\n").splitlines()
    )
    return line


def wait_until(condition_fn, process):
    while not condition_fn():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)


def read_csv_rows(run, table):
    with (run / f"{table}.csv").open() as file:
        return [{k: v for k, v in row.items() if k != "seconds"} for row in csv.DictReader(file)]


def read_files(directory):
    return {
        path: path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and path.name != ".lock"
    }


def write_fake_run(
    path, algo, returns_by_seed, steps=200, interval=100, run=None, config=None, **settings
):
    """A config and an evaluation every `interval` steps, with no checkpoint or policy."""
    path.mkdir()
    values = {"env": "Hopper-v4", "engine": "mujoco", "fingerprints": {}, "custom_networks": False}
    RunDirectory(path).write_config(
        StoredConfig(
            algo=algo,
            preset="fast",
            time_limit=1000,
            run=RunConfig(steps=steps, seeds=tuple(returns_by_seed), **run or {}),
            settings=settings,
            explicit_settings=list(settings),
            spaces=None,
            device=DeviceDescription("cpu", "cpu", 1),
            versions={},
            **values | (config or {}),
        )
    )
    TableWriter(path / "evaluations.csv").rewrite(
        [
            {
                "seed": seed,
                "env_steps": interval * n,
                "seconds": n,
                "return_mean": r,
                "return_std": 0,
            }
            for seed, returns in returns_by_seed.items()
            for n, r in enumerate(returns, 1)
        ]
    )
    return str(path)
