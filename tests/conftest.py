import gc
import os
import subprocess
import sys

import jax
import pytest

from dbcem_jax import registry

gc.set_threshold(50_000)
# Tests spend their time compiling, not computing.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
# The workers and the commands that they start share one GPU, if there is one.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
# Several CPU devices, so that seeds are really sharded.
jax.config.update("jax_num_cpu_devices", 2)


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Shared by the workers and by the commands that tests start, and apart from the user's."""
    directory = tmp_path_factory.getbasetemp()
    directory = directory.parent if "PYTEST_XDIST_WORKER" in os.environ else directory
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(directory / "jax-cache")
    # One entry that was written with no limit makes every later write fail.
    os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"] = str(2**30)
    jax.config.update("jax_compilation_cache_dir", str(directory / "jax-cache"))
    jax.config.update("jax_compilation_cache_max_size", 2**30)  # Turns on its lock.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """JAX's caches hold millions of objects, which each garbage collection would scan."""
    gc.freeze()
    yield
    jax.clear_caches()


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """For commands in this process, which also set environment variables and import modules."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return tmp_path


@pytest.fixture(autouse=True)
def isolated_registry(monkeypatch):
    monkeypatch.setattr(registry, "_algorithms", registry._algorithms.copy())
    monkeypatch.setattr(registry, "_envs", registry._envs.copy())


@pytest.fixture
def two_cpu_devices():
    if jax.default_backend() != "cpu":
        pytest.skip("tests how a CPU is divided into devices")


@pytest.fixture(scope="session")
def opengl():
    backend = {"MUJOCO_GL": "egl"} if sys.platform == "linux" else {}
    command = [sys.executable, "-c", "import mujoco; mujoco.GLContext(8, 8)"]
    if subprocess.run(command, env=backend | dict(os.environ), capture_output=True).returncode:
        pytest.skip("needs OpenGL: apt install libegl1 libgl1-mesa-dri")
