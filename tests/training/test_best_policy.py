import json
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import STORED_RUNS
from flax import struct
from probes import UNIT_BOX

import dbcem_jax as dj
from dbcem_jax.cli.main import main
from dbcem_jax.training.best_policy import BestPolicies, PolicyBatch

ACTIONS = jnp.array([0.0, 0.2, 0.7, 0.5, -0.9, 0.8, -0.5])


class ScriptedState(struct.PyTreeNode):
    hyperparams: Any
    iteration: jax.Array
    env_steps: jax.Array


def build_scripted(context):
    """After iteration i, the policy's action is `ACTIONS[i]`."""
    actor = context.make_actor()

    def get_policy(state):
        params = jax.tree.map(jnp.zeros_like, actor.init(jax.random.key(0)))
        params["params"]["Dense_2"]["bias"] += jnp.arctanh(ACTIONS[state.iteration])
        return actor.build_policy(params, None)

    def step(state):
        return state.replace(iteration=state.iteration + 1, env_steps=state.env_steps + 1), {}

    def init(_, hyperparams):
        return ScriptedState(hyperparams, jnp.int32(0), jnp.int32(0))

    return dj.AlgorithmFunctions(init, step, get_policy)


def make_action_env():
    """Pays the action, and a little noise."""

    def reset(key):
        return 1e-3 * jax.random.uniform(key), jnp.zeros(1)

    return dj.from_functions(reset, lambda n, a: (n, jnp.zeros(1), a[0] + n, False), UNIT_BOX, 1)


def test_run_delivers_policy_from_before_collapse_also_across_resume(working_directory, capsys):
    dj.register_env("action", build=make_action_env)
    spec = dj.register_algorithm("scripted", build=build_scripted)
    algo = dj.make_algorithm(spec, dj.make_env("action"), normalize_observations=False)

    def get_actions():
        policies = [dj.load_policy("run", 2, which=which) for which in ("best", "last")]
        return pytest.approx([float(policy(np.zeros(1))[0]) for policy in policies], abs=1e-6)

    dj.train(algo, 3, [1, 2], "run", eval_every=1, quiet=True)
    result = dj.resume("run", 4, quiet=True)
    assert get_actions() == [0.7, -0.9]
    assert (result.best[2].env_steps, result.final[2].env_steps) == (2, 4)
    validation = np.loadtxt("run/evaluations.csv", delimiter=",", skiprows=1)[:, 3]
    assert result.best[2].return_mean == pytest.approx(0.7, abs=2e-3)
    assert result.best[2].return_mean not in validation
    dj.resume("run", 6, quiet=True)
    assert get_actions() == [0.8, -0.5]
    for flags, expected in ([], 0.8), (["--which", "last"], -0.5):
        main(["eval", "run", "--json", *flags])
        assert json.loads(capsys.readouterr().out)[0]["return_mean"] == pytest.approx(
            expected, abs=2e-3
        )
    with pytest.raises(dj.InputError, match="last"):
        dj.load_policy("run", which="latest")


@pytest.mark.parametrize(
    ("evaluations", "expected"),
    [
        ([[5, 5], [5, 5]], 2),
        ([[9, 11], [9, 9]], 2),
        ([[9, 11], [8, 8]], 1),
        # A noisy evaluation does not lower the bound that an earlier one set.
        ([[9, 9], [0, 20], [5, 5]], 2),
    ],
)
def test_newest_policy_within_noise_of_the_best_is_chosen(evaluations, expected):
    def make_batch(step):
        return PolicyBatch(np.full((2, 3), step), np.full(2, step))

    best = BestPolicies.restore(make_batch(0), {})
    for step, returns in enumerate(evaluations, 1):
        best = best.add(make_batch(step), np.array([returns] * 2), np.array([True, False]))
    policies, steps = best.fill_unevaluated(make_batch(99)).batch
    assert steps.tolist() == policies[:, 0].tolist() == [expected, 99]


def test_released_run_has_one_policy_as_best_and_last():
    best, last = (dj.load_policy(STORED_RUNS / "format-2", which=w) for w in ("best", "last"))
    chex.assert_trees_all_equal(best, last)
