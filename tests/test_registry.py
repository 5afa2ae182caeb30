"""Algorithms and environments that users register."""

import dataclasses
import os
import re
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import (
    get_cli_error,
    read_csv_rows,
)
from probes import (
    UNIT_BOX,
    run_steps,
)

import dbcem_jax as dj
from dbcem_jax import registry
from dbcem_jax.analysis.comparison import compare_runs
from dbcem_jax.cli.main import main
from dbcem_jax.storage.run_directory import RunDirectory
from dbcem_jax.testing import check_algorithm, check_types, make_small_algorithm, make_target_env

pytestmark = pytest.mark.usefixtures("working_directory")

EXTENDING_PAGE = (Path(__file__).parents[1] / "docs" / "extending.md").read_text()
VARIANT_SOURCE, _, RANDOM_SEARCH_SOURCE = re.findall(r"```python\n(.*?)```", EXTENDING_PAGE, re.S)[
    :3
]
ENV_SOURCE = """
import pathlib
import dbcem_jax as dj

pathlib.Path("imported").touch()

def make():
    return dj.testing.make_target_env()
"""


def test_documented_variant_trains_resumes_compares_and_exports(capsys):
    assert len(VARIANT_SOURCE.splitlines()) < 40
    Path("my_td3.py").write_text(VARIANT_SOURCE)
    Path("my_env.py").write_text(ENV_SOURCE)
    env, algo = "--env my_env:make", "--algo my_td3:SPEC"
    sizes = "--actor-layers 8 --critic-layers 8 --batch-size 8 --learning-starts 256 --whiten false"
    main(f"train {env} {algo} {sizes} --expectile 0.7 --steps 512 --out run".split())
    assert f"dbcem resume run {env} {algo}" in capsys.readouterr().out

    # A new process has neither imported nor registered anything.
    def forget_modules():
        registry._algorithms.pop("td3-expectile", None)
        for name in ("my_td3", "my_env"):
            sys.modules.pop(name, None)

    forget_modules()
    Path("imported").unlink()
    assert "Add --algo module:attribute" in get_cli_error(capsys, "resume run")
    for command in (f"resume run {algo}", "eval run", f"diagnose run --output a.png {algo}"):
        assert f"add {env}" in get_cli_error(capsys, command)
    assert not Path("imported").exists()
    assert "algo is 'td3'" in get_cli_error(capsys, f"resume run {env} --algo td3")

    forget_modules()
    Path("my_td3.py").write_text(VARIANT_SOURCE.replace("**2", "**4 + 0"))
    assert "the code of your algo" in get_cli_error(capsys, f"resume run {env} {algo}")
    forget_modules()
    Path("my_td3.py").write_text(f"# A comment.\n\n{VARIANT_SOURCE}")
    main(f"resume run {env} {algo} --steps 700".split())
    rows = read_csv_rows(Path("run"), "iterations")
    assert [(row["env_steps"], float(row["critic_loss"]) > 0) for row in rows][-1] == ("768", True)

    forget_modules()
    assert RunDirectory("run").read_config().settings["expectile"] == 0.7
    assert compare_runs(["run"]).tasks[0].method == "td3-expectile"
    main(["export", "run", "--output", "policy.onnx"])
    assert Path("policy.onnx").stat().st_size > 0


def test_variant_loss_changes_what_the_critic_learns():
    Path("my_td3.py").write_text(VARIANT_SOURCE)

    def step(key, action):
        key, reward_key = jax.random.split(key)
        return key, jnp.zeros(1), jax.random.rademacher(reward_key, (), jnp.float32), True

    env = dj.from_functions(lambda key: (key, jnp.zeros(1)), step, UNIT_BOX, 1)
    algo = make_small_algorithm("my_td3:SPEC", env, scale_rewards=False, n_step=1)
    learner = dj.BuildContext(env, algo.config).make_learner(dj.Td3Learner)
    params = run_steps(algo, 2000, expectile=0.9).agent.critic.params
    # The 0.9 expectile of ±1 is 0.8, and the mean is 0.
    q_values = learner.compute_q_values(params, jnp.zeros((1, 1)), jnp.zeros((1, 1)))
    np.testing.assert_allclose(q_values, 0.8, atol=0.15)


def test_documented_algorithm_from_scratch_conforms():
    exec(VARIANT_SOURCE + RANDOM_SEARCH_SOURCE, {"__name__": __name__})
    check_algorithm("random-search", steps=20_000)
    with pytest.raises(dj.InputError, match="random-search has no critic"):
        dj.make_algorithm("random-search", make_target_env(), critic=nn.Dense(1))


def test_check_types_finds_a_state_that_changes_type():
    def build(context):
        functions = dj.build_td3(context)

        def step(state):
            state, metrics = functions.step(state)
            return state.replace(iteration=jnp.float32(1)), metrics

        return functions._replace(step=step)

    with pytest.raises(AssertionError, match="iteration"):
        check_types(dj.register_algorithm("broken", base="td3", build=build))


def test_entry_points_are_listed_lazily_and_loaded_by_name(capsys):
    Path("plugin-1.dist-info").mkdir()
    Path("plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
    Path("plugin-1.dist-info/entry_points.txt").write_text(
        "[dbcem_jax.algorithms]\nslow-td3 = a_plugin\n[dbcem_jax.envs]\ntarget = a_plugin\n"
    )
    Path("a_plugin.py").write_text(
        "import dbcem_jax as dj\n"
        "dj.register_algorithm('slow-td3', base='td3', presets={'fast': {'tau': 0.01}})\n"
        "dj.register_env('target', build='dbcem_jax.testing:make_target_env',\n"
        "    kwargs={'low': 0}, presets={'fast': {'discount': 0.5, 'population': 4}})\n"
    )
    sys.path.append(os.getcwd())
    main(["list"])
    assert re.search(r"target\n.*slow-td3 +from a_plugin", capsys.readouterr().out, re.S)
    assert "a_plugin" not in sys.modules
    algo = dj.make_algorithm("slow-td3", dj.make_env("target"))
    assert (algo.env.name, algo.env.spaces.actions.low) == ("target", (0,))
    assert (algo.settings.tau, algo.settings.discount) == (0.01, 0.5)


@dataclasses.dataclass(frozen=True)
class IntegerHyperparams(dj.Hyperparams):
    count: int = 1


class UndecoratedConfig(dj.Config):
    size: int = 1


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("td3", {"base": "td3"}, "is built in"),
        ("a b", {"base": "td3"}, "name must consist"),
        ("mine", {}, "needs build= or base="),
        ("mine", {"base": "td4"}, "Did you mean td3"),
        ("mine", {"base": "td3", "presets": {"fast": {"discont": 1}}}, "Did you mean discount"),
        ("mine", {"base": "td3", "presets": {"fast": {"discount": 2}}}, "at most 1"),
        ("mine", {"build": print, "hyperparams_type": IntegerHyperparams}, "must be a float"),
        ("mine", {"build": print, "config_type": UndecoratedConfig}, "be decorated"),
    ],
)
def test_bad_registration_is_rejected(name, options, message):
    with pytest.raises(dj.InputError, match=message):
        dj.register_algorithm(name, **options)
