"""A probe environment and the conformance checks that every algorithm must pass."""

import shutil
import tempfile
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from dbcem_jax.algorithms.api import Algorithm, make_algorithm
from dbcem_jax.envs.adapters.functions import from_functions
from dbcem_jax.envs.base import Env
from dbcem_jax.envs.spaces import Box
from dbcem_jax.jax_utils.tree import tree_index
from dbcem_jax.registry import AlgorithmSpec, get_algorithm_spec
from dbcem_jax.storage.policy_file import load_policy
from dbcem_jax.storage.run_directory import RunDirectory
from dbcem_jax.storage.run_writer import load_snapshot
from dbcem_jax.training.api import resume, train
from dbcem_jax.training.restore import restore_algorithm, restore_states

_SMALL_SETTINGS = {
    "actor_layers": (16,),
    "dynamics_hidden_size": None,
    "critic_layers": (32, 32),
    "batch_size": 32,
    "actor_batch_size": 32,
    "updates_per_step": 0.5,
    "learning_starts": 200,
    "replay_size": 8192,
    "precision": "float32",
    "whiten": False,
    "actor_learning_rate": 3e-3,
    "critic_learning_rate": 3e-3,
    "observation_buffer_size": 256,
}


def make_target_env(
    reward_scale: float = 1.0,
    observation_scale: float = 1.0,
    low: float = -1.0,
    high: float = 1.0,
    nonfinite_fraction: float = 0.0,
) -> Env:
    """Makes a probe environment whose best return is 0. A constant action scores about -4.3.

    Each of 20 steps shows a target in [-0.8, 0.8], and costs the squared distance of the action
    from it, in half-ranges. The second element of the observation is constant.

    Args:
        reward_scale: Multiplies the rewards.
        observation_scale: Multiplies the observations.
        low: The action's lower bound.
        high: Its upper bound.
        nonfinite_fraction: The fraction of steps that give NaN.

    Returns:
        The environment.
    """

    def reset(key: jax.Array) -> tuple[Any, jax.Array]:
        key, target_key = jax.random.split(key)
        target = jax.random.uniform(target_key, (), jnp.float32, -0.8, 0.8)
        return (key, target), observation_scale * jnp.stack([target + 3, jnp.float32(7)])

    def step(state: Any, action: jax.Array) -> tuple[Any, jax.Array, jax.Array, bool]:
        error = (2 * action[0] - low - high) / (high - low) - state[1]
        next_state, observation = reset(state[0])
        nan = jnp.where(jnp.abs(state[1]) < 0.8 * nonfinite_fraction, jnp.float32(jnp.nan), 0)
        return next_state, observation + nan, nan - reward_scale * error**2, False

    return from_functions(reset, step, Box.between([low], [high]), time_limit=20)


def make_small_algorithm(
    name: str | AlgorithmSpec, env: Env, preset: str = "fast", **settings: Any
) -> Algorithm:
    """Makes an algorithm with small networks and batches and no whitening, so tests are quick.

    Args:
        name: As for `make_algorithm`.
        env: The environment.
        preset: The preset.
        **settings: Further arguments of `make_algorithm`.

    Returns:
        The algorithm.
    """
    spec = name if isinstance(name, AlgorithmSpec) else get_algorithm_spec(name)
    algo = make_algorithm(spec, env, preset, **settings)
    names = spec.settings.keys() - algo.custom.get_unused_settings().keys()
    small: dict[str, Any] = {key: value for key, value in _SMALL_SETTINGS.items() if key in names}
    if algo.uses_segments:
        small |= {"num_envs": 2 * algo.config.num_actors, "rollout_length": 10}
    return make_algorithm(spec, env, preset, **small | settings)


def check_types(name: str | AlgorithmSpec, preset: str = "fast", **settings: Any) -> None:
    """Asserts that `step` keeps the state's types, under `vmap` and x64. It compiles nothing.

    Args:
        name: As for `make_algorithm`.
        preset: The preset.
        **settings: Further arguments of `make_algorithm`.
    """
    with jax.enable_x64(True):
        algo = make_small_algorithm(name, make_target_env(), preset, **settings)
        states = jax.eval_shape(jax.vmap(algo.init), jax.random.split(jax.random.key(0), 2))
        stepped, metrics = jax.eval_shape(jax.vmap(algo.step), states)
        policy = jax.eval_shape(jax.vmap(algo.policy), states)
        population = jax.eval_shape(jax.vmap(algo.functions.get_population or algo.policy), states)
    chex.assert_trees_all_equal_shapes_and_dtypes(stepped, states)
    chex.assert_trees_all_equal_structs(population, policy)
    assert stepped == states, "step changes whether a leaf of the state is weakly typed"
    assert all(value.shape == (2,) for value in metrics.values()), "a metric is not a scalar"


def check_algorithm(
    name: str | AlgorithmSpec,
    preset: str = "fast",
    steps: int | None = None,
    min_return: float = -1.0,
    **settings: Any,
) -> None:
    """Runs the conformance checks on `make_target_env`, and raises `AssertionError` on a failure.

    The algorithm must keep its state's types, learn, keep NaN out of its state, count its steps,
    resume exactly, and save the policy that it acts with.

    Args:
        name: As for `make_algorithm`.
        preset: The preset.
        steps: The budget. By default 8,000 with a replay buffer, and else 60,000.
        min_return: What the final policy must exceed.
        **settings: Further arguments of `make_algorithm`.
    """
    spec = name if isinstance(name, AlgorithmSpec) else get_algorithm_spec(name)
    steps = steps or (8000 if "replay_size" in spec.settings else 60_000)
    defaults = {"discount": 0.5, "discounts": (0.0, 0.5)}
    settings = {key: value for key, value in defaults.items() if key in spec.settings} | settings
    check_types(spec, preset, **settings)
    algo = make_small_algorithm(spec, make_target_env(nonfinite_fraction=0.001), preset, **settings)
    with tempfile.TemporaryDirectory() as temporary:
        run = RunDirectory(temporary)
        options: Any = {"eval_episodes": 16, "checkpoint_every": steps * 3 // 4, "quiet": True}
        final = train(algo, steps, [3], run.path, **options).final[3]
        state = _load_state(algo, run)
        policy = load_policy(run.path, actor=algo.policy(state).network, which="last")
        shutil.rmtree(run.checkpoints / str(final.env_steps))
        resume(run.path, algo=algo, quiet=True)
        resumed_state = _load_state(algo, run)
    assert final.return_mean > min_return, f"the return is only {final.return_mean:.2f}"
    max_steps = steps + algo.workload.max_steps_per_iteration
    assert steps <= final.env_steps < max_steps, f"it took {final.env_steps} of {steps} steps"
    assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves(state)), "the state has NaN"
    chex.assert_trees_all_equal(state, resumed_state, custom_message="the resumed run differs")
    if hasattr(state, "observation_statistics") and hasattr(state, "nonfinite_episode_count"):
        count = state.observation_statistics.count + state.nonfinite_episode_count
        assert count in (final.env_steps, state.nonfinite_episode_count), "steps are miscounted"
    observations = np.array([[2.5, 7], [3.7, 7]], np.float32)
    np.testing.assert_array_equal(policy(observations), algo.act(state, observations))
    np.testing.assert_allclose(jax.jit(jax.vmap(policy))(observations), policy(observations), 1e-5)


def _load_state(algo: Algorithm, directory: RunDirectory) -> Any:
    algo, config = restore_algorithm(directory.read_config(), algo, None, accept_code_change=False)
    snapshot = load_snapshot(directory, config)
    assert snapshot
    return tree_index(restore_states(snapshot, algo, config, directory), 0)
