"""What `auto` picks, and the settings that follow from the number of environments."""

import types

import jax
import pytest

import dbcem_jax as dj
from dbcem_jax.config.run import RunConfig
from dbcem_jax.envs.mujoco import engine_selection
from dbcem_jax.training.jobs import resolve_for_run


@pytest.fixture
def use_machine(monkeypatch):
    def use(device_kind, core_count):
        platform = "cpu" if device_kind == "cpu" else "gpu"
        device = types.SimpleNamespace(platform=platform, device_kind=device_kind)
        mock_jax = types.SimpleNamespace(local_devices=lambda: [device])
        monkeypatch.setattr(engine_selection, "jax", mock_jax)
        monkeypatch.setattr(jax, "default_backend", lambda: platform)
        monkeypatch.setattr(engine_selection, "get_core_count", lambda: core_count)
        monkeypatch.setattr(engine_selection, "measure_step_seconds", lambda *_: 160e-6)

    return use


@pytest.mark.parametrize(
    ("device_kind", "core_count", "steps", "settings", "engine", "num_envs"),
    [
        ("cpu", 1, 1e8, {}, "mujoco", 64),
        ("cpu", 1, 1e4, {"num_envs": "none"}, "mujoco", 8),
        ("NVIDIA H100", 16, 1e8, {}, "mujoco", 64),
        ("NVIDIA H100", 1, 1e6, {}, "mjx", 1024),
        ("NVIDIA H100", 1, 1e5, {}, "mujoco", 8),
        ("NVIDIA H100", 1, 1e6, {"num_envs": 64}, "mujoco", 64),
        ("NVIDIA H100", 1, 1e6, {"rollout_length": None}, "mujoco", None),
        ("Tesla T4", 2, 1e6, {}, "mujoco", 16),
    ],
)
def test_auto_engine(device_kind, core_count, steps, settings, engine, num_envs, use_machine):
    use_machine(device_kind, core_count)
    algo = resolve_for_run(
        dj.make_algorithm("td3", dj.make_env("hopper"), **settings), RunConfig(steps=steps)
    )
    assert (algo.env.engine, algo.settings.num_envs) == (engine, num_envs)


def test_named_engine_is_kept(use_machine):
    use_machine("NVIDIA H100", 1)
    algo = dj.make_algorithm("td3", dj.make_env("hopper", "mujoco"))
    assert resolve_for_run(algo, RunConfig(steps=10**8)).env.engine == "mujoco"


def test_explicit_settings_win_over_those_of_num_envs():
    env = dj.make_env("hopper", "mujoco")
    defaults = dj.make_algorithm("td3", env, num_envs=2048).settings
    assert (
        defaults.updates_per_step
        < dj.make_algorithm("td3", env, num_envs=8).settings.updates_per_step
    )
    algo = dj.make_algorithm("td3", env, num_envs=2048, updates_per_step=1, rollout_length=50)
    settings = resolve_for_run(algo, RunConfig(steps=1000)).settings
    assert (settings.num_envs, settings.updates_per_step, settings.rollout_length) == (2048, 1, 50)
    assert settings.batch_size == defaults.batch_size


def test_default_num_envs_covers_every_actor():
    algo = dj.make_algorithm("cem-td3", dj.make_env("hopper", "mujoco"), population=100)
    assert algo.settings.num_envs == 100
