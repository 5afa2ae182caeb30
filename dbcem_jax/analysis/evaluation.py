"""Scores policies on new episodes."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping

import jax
import numpy as np

from dbcem_jax.config.fields import build_dataclass
from dbcem_jax.config.run import RunConfig, Which
from dbcem_jax.data.episodes import evaluate_policy
from dbcem_jax.envs.base import Env, require_env
from dbcem_jax.errors import InputError
from dbcem_jax.jax_utils.backend import COMPILER_OPTIONS
from dbcem_jax.jax_utils.host_callback import reraise_callback_errors
from dbcem_jax.networks.policy import Policy, require_policy
from dbcem_jax.storage.policy_file import SavedPolicy, read_newest_policy
from dbcem_jax.storage.policy_index import find_policy_files
from dbcem_jax.storage.run_directory import RunDirectory
from dbcem_jax.training.fingerprints import compute_fingerprint
from dbcem_jax.training.restore import make_stored_env
from dbcem_jax.training.runner import EpisodeScores
from dbcem_jax.types import PathLike

# Distinct from every stream that training or its evaluations use.
_STREAM = 0xE7A1


@dataclasses.dataclass(frozen=True)
class Score:
    """What `evaluate` returns."""

    seed: int
    return_mean: float
    return_std: float
    nonfinite_episode_count: int
    metrics: Mapping[str, float]
    """The environment's own, such as "is_success": means of the episodes' final values."""


@reraise_callback_errors()
def evaluate(policy: Policy, env: Env, episodes: int = 10, seed: int = 0) -> Score:
    """Runs a policy for whole episodes, with no exploration noise.

    Args:
        policy: From `load_policy`, `algo.policy(state)` or a callback.
        env: Any environment with the policy's spaces.
        episodes: How many, up to 4,096. They run as one batch.
        seed: Selects the episodes. None of them is one that training or its evaluations use.

    Returns:
        The mean and the standard deviation of the returns, and the environment's metrics.
    """
    try:
        config = build_dataclass(RunConfig, {"eval_episodes": episodes, "seeds": [seed]})
    except InputError as error:
        raise InputError(str(error).removeprefix("eval_").replace("seeds", "seed")) from None
    key = jax.random.fold_in(jax.random.key(np.uint32(config.seeds[0])), _STREAM)
    scores = _run_episodes(require_policy(policy), require_env(env), config.eval_episodes, key)
    return Score(config.seeds[0], **scores.summarize())


def build_env_for_policy(saved: SavedPolicy, env_name: str | None, engine: str = "auto") -> Env:
    env = make_stored_env(saved.env, env_name, engine, saved.time_limit)
    return env.with_stored_encoding(saved.policy.spaces)


@reraise_callback_errors()
def score_run(
    directory: PathLike, episode_count: int, engine: str, env_name: str | None, which: Which
) -> list[Score]:
    seeds = find_policy_files(directory, which)
    policies = [read_newest_policy(directory, seed, which) for seed in seeds]
    env = build_env_for_policy(policies[0], env_name, engine)
    _report_changed_env(RunDirectory(directory), env)
    return [evaluate(saved.policy, env, episode_count, saved.seed) for saved in policies]


@jax.jit(static_argnums=(1, 2), compiler_options=COMPILER_OPTIONS)
def _run_episodes(policy: Policy, env: Env, episode_count: int, key: jax.Array) -> EpisodeScores:
    env = env.with_stored_encoding(policy.spaces)
    return EpisodeScores.create(evaluate_policy(env, policy, key, episode_count), env.time_limit)


def _report_changed_env(run: RunDirectory, env: Env) -> None:
    """Scoring a policy on a changed task is legitimate, but should not go unnoticed."""
    with contextlib.suppress(InputError):  # A policy needs no config.json.
        stored = (run.read_config().fingerprints or {}).get("env")
        if stored and not stored.matches(current := compute_fingerprint(env)):
            message = "The environment's code differs from the run's%s."
            logging.getLogger(__name__).warning(message, stored.describe_change(current))
