"""Bad input is rejected at once, with its cause, and nothing is written."""

import subprocess
import sys

import pytest
from commands import get_cli_error

import dbcem_jax as dj
from dbcem_jax.cli.main import main
from dbcem_jax.registry import list_algorithms

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian", "Did you mean train?"),
        ("train", "--env ant"),
        ("train --env hoper", "Did you mean hopper"),
        ("train --env gym:Pendulm-v1", "Did you mean Pendulum-v1"),
        ("train --env ant --algo dbcem_td3", "Did you mean dbcem-td3"),
        ("train --env ant --preset papr", "Did you mean paper"),
        ("train --env ant --engine mxj", "Did you mean mjx"),
        ("train --env ant --discont 0.9", "Did you mean --discount"),
        ("train --env ant --discount 1.5", "discount must be at most 1"),
        ("train --env ant --discount nan", "must be a number"),
        ("train --env ant --discount 0,99", "such as 0.5"),
        ("train --env ant --actors 0", "actors must be at least 1"),
        ("train --env ant --actors 11", "must not exceed actor_buffer_size (10)"),
        ("train --env ant --algo td3 --actors 2", "td3 has no setting actors"),
        ("train --env ant --steps -5", "steps must be at least 1"),
        ("train --env ant --steps 1.5", "whole number"),
        ("train --env ant --steps 3e9", "at most 2,000,000,000"),
        ("train --env ant --steps 2e9 --time-limit 1e8", "time_limit must be at most"),
        ("train --env ant --seeds 1 2 1", "Give each seed once"),
        ("train --env ant --seeds -1", "at least 0"),
        ("train --env ant --interleave maybe", "true or false"),
        ("train --env ant --replay-size 1e9 --steps 1e9", "GB of memory"),
        ("train --env ant --num-envs 1", "num_envs (1) must be at least 2"),
        ("train --env ant --num-envs 8 --preset paper", "Set rollout_length"),
        ("train --env ant --rollout-length -1", "at least 1"),
        ("train --env ant --algo cem-td3 --overlap", "cannot overlap"),
        ("train --env gym:CartPole-v1", "discrete"),
        ("train --env gym:Pendulum-v1 --engine mjx", "no choice of physics engine"),
        ("train --env nowhere:make", "no module 'nowhere'"),
        ("train --env my_env.py:make()", "module:function"),
        ("train --env probes:make_countr_env", "Did you mean make_counter_env"),
        ("train --env ant --config absent.toml", "cannot read absent.toml"),
        ("train --env ant --coordinator host:70000 --processes 2", "port must be 1 to 65535"),
        ("train --env ant --buffer-size 1e6", "--replay-size or --actor-buffer-size"),
        ("train --env ant --gamma 0.9", "Did you mean --discount"),
        ("train --env ant --actor-rate 1", "--actor-learning-rate"),
        ("train --env ant --algo cerl --discount 0.9", "Did you mean --discounts"),
        ("train --env ant --algo ddpg --pessimism 1", "no effect, because critic_heads is 1"),
        ("train --env ant --anneal false --anneal-steps 9", "no effect, because anneal is false"),
        ("train --env ant --computing-model island", "no effect on dbcem-td3"),
        ("train --env ant --algo probes:UNIT_BOX", "result of dbcem_jax.register_algorithm"),
        ("train --env gym:ALE/Pong-v5", "use atari:pong"),
        ("resume nothing", "is not a run"),
        ("eval nothing", "no trained policy"),
        ("eval nothing --episodes 0", "episodes must be at least 1"),
    ],
)
def test_bad_command_is_rejected(command, message, capsys, tmp_path):
    assert message in get_cli_error(capsys, command)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "message"), [("config.json", "already holds a run"), ("notes.txt", "is not empty")]
)
def test_existing_directory_is_not_overwritten(name, message, capsys, tmp_path):
    (tmp_path / name).write_text("mine")
    assert message in get_cli_error(capsys, "train --env ant --out .")
    assert "Choose another directory" in get_cli_error(capsys, f"train --env ant --out {name}")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "mine")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"discont = 0.9", "Did you mean discount"),
        (b"env = ant", "not valid TOML"),
        (b"[train]\nsteps = 5", "top level"),
        (b"n-step = 1\nn_step = 2", "twice"),
        (b'out = "runs\\table"', "single quotes"),
        (b"actors = true", "whole number"),
        ("out = 'été'".encode("cp1252"), "UTF-8"),
    ],
)
def test_bad_config_file_is_rejected(content, message, capsys, tmp_path):
    (tmp_path / "run.toml").write_bytes(content)
    assert message in get_cli_error(capsys, "train --env ant --config run.toml")


def test_flags_override_windows_config_file(tmp_path, monkeypatch):
    text = 'env = "Ant"\r\nsteps = 1e6\r\nseeds = 3\r\nn-step = 4\r\ndiscount = 0.5 # été\r\n'
    (tmp_path / "run.toml").write_bytes(text.encode("utf-8-sig"))

    def train(algo, steps, seeds, **_):
        raise SystemExit(
            (algo.env.name, steps, seeds, algo.settings.n_step, algo.settings.discount)
        )

    monkeypatch.setattr(dj, "train", train)
    with pytest.raises(SystemExit) as stop:
        main(["train", "--config", "run.toml", "--discount", "0.9"])
    assert stop.value.code == ("Ant-v4", 1_000_000, 3, 4, 0.9)


def test_list_prints_algorithms_and_settings(capsys):
    main(["list"])
    main(["list", "dbcem-td3"])
    output = capsys.readouterr().out
    assert all(name in output for name in [*list_algorithms(), "halfcheetah", "--fitness-decay"])


def test_help_and_rejections_import_no_jax():
    code = """
import contextlib, sys
from dbcem_jax.cli.main import main
for command in ("train --help", "list", "train --env ant --discount 2", "train --env nat"):
    with contextlib.suppress(SystemExit):
        main(command.split())
assert "jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
