"""The command's process: its caches, limits and pipes."""

import os
import shlex
import subprocess
import sys

import pytest
from commands import (
    start_command,
)

from dbcem_jax.cli.process import configure_jax
from dbcem_jax.storage import checkpoints


@pytest.mark.parametrize(("directory", "limit"), [(None, str(2**30)), ("mine", None)])
def test_only_our_own_compilation_cache_is_capped(directory, limit, monkeypatch):
    monkeypatch.setattr(
        os, "environ", {"JAX_COMPILATION_CACHE_DIR": directory} if directory else {}
    )
    configure_jax()
    assert os.environ.get("JAX_COMPILATION_CACHE_MAX_SIZE") == limit


@pytest.mark.skipif(sys.platform != "linux", reason="needs ulimit -v")
def test_small_address_space_is_rejected(tmp_path):
    command = f"ulimit -v 2000000; {shlex.quote(sys.executable)} -m dbcem_jax train --env ant"
    result = subprocess.run(command, shell=True, capture_output=True, text=True, cwd=tmp_path)
    assert (result.returncode, os.listdir(tmp_path)) == (2, [])
    assert "Raise `ulimit -v`" in result.stderr


def test_run_finishes_quietly_in_its_directory_after_its_pipes_close(tmp_path):
    flags = "--env gym:HalfCheetah-v5 --algo cem --population 2 --time-limit 5 --steps 20 --out run"
    process = start_command("train", *flags.split(), "--eval-every", 10, cwd=tmp_path)
    assert [process.stderr.readline().split()[0] for _ in range(2)] == ["Loading", "Whole"]
    process.stdout.close()
    process.stderr.close()
    assert process.wait() == 0
    assert os.listdir(tmp_path) == ["run"]
    assert checkpoints.list_checkpoints(tmp_path / "run" / "checkpoints") == [20]
