"""The observations that the actors of a run's newest checkpoint visit, in two dimensions."""

import dataclasses
from typing import Any

import jax
import numpy as np
import scipy.sparse.linalg

from dbcem_jax.data.episodes import Episodes, run_episodes
from dbcem_jax.envs.base import Env
from dbcem_jax.errors import InputError
from dbcem_jax.jax_utils.backend import COMPILER_OPTIONS
from dbcem_jax.jax_utils.host_callback import reraise_callback_errors
from dbcem_jax.jax_utils.tree import get_batch_size, tree_index
from dbcem_jax.networks.policy import Policy
from dbcem_jax.storage.run_directory import RunDirectory
from dbcem_jax.storage.run_writer import load_snapshot
from dbcem_jax.training.restore import restore_algorithm, restore_states

MAX_ACTORS = 3
MAX_STEPS, MAX_VALUES = 10_000, 2**24
"""Each actor takes this many steps, or fewer if its observations would hold more values."""


@reraise_callback_errors()
def project_visited_states(
    run: RunDirectory, seed: int, algo_name: str | None, env_name: str | None
) -> dict[str, np.ndarray]:
    """By actor, its observations along the first two principal components of all of theirs."""
    config = run.read_config()
    if (snapshot := load_snapshot(run, config)) is None:
        raise InputError(f"{run.path} has no checkpoint. Wait for the first, or resume the run.")
    algo, config = restore_algorithm(config, algo_name, env_name, accept_code_change=False)
    state = tree_index(restore_states(snapshot, algo, config, run), config.run.seeds.index(seed))

    @jax.jit(compiler_options=COMPILER_OPTIONS)
    def get_policies(state: Any) -> tuple[Policy, Policy | None]:
        population_fn = algo.functions.get_population
        return algo.policy(state), population_fn(state) if population_fn else None

    result, population = get_policies(state)
    policies = {"result": result}
    for index in range(min(get_batch_size(population.params), MAX_ACTORS) if population else 0):
        params = tree_index(population.params, index)
        policies[f"actor {index + 1}"] = dataclasses.replace(result, params=params)
    observations = _collect_observations(algo.env, list(policies.values()))
    return dict(zip(policies, compute_principal_components(observations), strict=True))


def compute_principal_components(observations: np.ndarray) -> np.ndarray:
    """The first two, along the last axis, after scaling each element to standard deviation 1."""
    rows = observations.reshape(-1, observations.shape[-1])
    std = rows.std(axis=0)
    rows = (rows - rows.mean(axis=0)) / np.where(std > 0, std, 1)
    if rows.shape[1] > 2 and rows.any():
        rows = rows @ scipy.sparse.linalg.svds(rows, 2, random_state=0)[2][::-1].T
    return np.pad(rows, [(0, 0), (0, 1)])[:, :2].reshape(*observations.shape[:-1], 2)


def _collect_observations(env: Env, policies: list[Policy]) -> np.ndarray:
    step_count = min(MAX_STEPS, max(MAX_VALUES // env.spaces.observation_size, 1))
    env = env.with_time_limit(step_count)

    @jax.jit(compiler_options=COMPILER_OPTIONS)
    def run_episode(policy: Policy, key: jax.Array) -> Episodes:
        return run_episodes(
            env, lambda x, _: policy.get_normalized_action(x), key[None], record=True
        )

    def collect(policy: Policy) -> np.ndarray:
        rows: list[np.ndarray] = []
        for key in jax.random.split(jax.random.key(0), step_count):
            episode = jax.device_get(run_episode(policy, key))
            rows += list(episode.steps.observations[0, : episode.lengths[0] + 1].copy())
            if len(rows) >= step_count:
                break
        return np.array(rows[:step_count])

    return np.array(list(map(collect, policies)))
