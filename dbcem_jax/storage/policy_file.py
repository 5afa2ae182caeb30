"""The files under `policy/`: one NumPy archive a seed, with plain arrays and a JSON description."""

import contextlib
import dataclasses
import json
import logging
from pathlib import Path
from typing import Any

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from dbcem_jax.config.run import Which
from dbcem_jax.envs.base import Env, require_env
from dbcem_jax.envs.spaces import Spaces, convert_lists_to_tuples
from dbcem_jax.errors import InputError
from dbcem_jax.networks.cnn import NatureCNN
from dbcem_jax.networks.mlp import MLP
from dbcem_jax.networks.normalization import RunningStatistics
from dbcem_jax.networks.policy import Policy, require_policy
from dbcem_jax.storage.atomic_write import write_atomically
from dbcem_jax.storage.migrations import FORMAT_VERSION, migrate_variance
from dbcem_jax.storage.policy_index import (
    describe_stale_policy,
    find_policy_files,
    get_policy_path,
    open_policy_file,
)
from dbcem_jax.storage.run_directory import RunDirectory
from dbcem_jax.types import PathLike

_NETWORKS = {
    "mlp": (MLP, ("hidden", "outputs", "activation", "norm")),
    "dqn": (NatureCNN, ("frames", "hidden", "outputs", "activation", "channels")),
}
_PROBE_COUNT = 8


@dataclasses.dataclass(frozen=True)
class SavedPolicy:
    seed: int
    policy: Policy
    env: str | None
    time_limit: int | None


def save_policy(policy: Policy, directory: PathLike, env: Env | None = None) -> None:
    """Stores a policy for `load_policy`, and for the commands `eval`, `export` and `video`.

    Args:
        policy: One policy, such as `algo.policy(state)`.
        directory: Any but a run's. It is created, and a policy saved there before is replaced.
        env: Its name and time limit are stored, so that the commands need no `--env`.
    """
    policy, root = require_policy(policy), Path(directory).expanduser().absolute()
    runs = [root, *(path.parent for path in (root, root.parent) if path.name == "policy")]
    if any(RunDirectory(path).config.exists() or RunDirectory(path).is_sweep for path in runs):
        raise InputError(f"{directory} belongs to a run. Choose another directory.")
    env = env and require_env(env).with_stored_encoding(policy.spaces)
    try:
        write_policy(RunDirectory(root).policy, 0, policy, env)
    except OSError as error:
        raise InputError(f"cannot write a policy in {directory}: {error.strerror}.") from error


def write_policy(
    directory: Path, seed: int, policy: Policy, env: Env | None, env_steps: int | None = None
) -> None:
    network, statistics = policy.network, policy.observation_statistics
    description: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "env": env and env.name,
        "time_limit": env and env.time_limit,
        "env_steps": env_steps,
        "spaces": dataclasses.asdict(policy.spaces),
    }
    for name, (network_type, fields) in _NETWORKS.items():
        is_described = type(network) is network_type
        description[name] = {f: getattr(network, f) for f in fields} if is_described else None
    tree = {"weights": policy.params, "moments": vars(statistics) if statistics else {}}
    if not any(map(description.get, _NETWORKS)):
        tree["probe_outputs"] = _compute_probe_outputs(policy)
    directory.mkdir(parents=True, exist_ok=True)
    with write_atomically(get_policy_path(directory, seed)) as partial:
        arrays = traverse_util.flatten_dict(tree, sep="/")
        np.savez(partial, description=json.dumps(description), **arrays)


def load_policy(
    directory: PathLike,
    seed: int | None = None,
    actor: nn.Module | None = None,
    which: Which = "best",
) -> Policy:
    """Loads a run's policy. It imports and unpickles nothing that the files name.

    Args:
        directory: A run, its `policy/` directory, or one that `save_policy` wrote.
        seed: By default, the lowest.
        actor: The network again, if the run was trained with your own.
        which: "best" is the policy that the run's evaluations chose. "last" is that of the
            newest checkpoint.

    Returns:
        The deterministic policy.

    Raises:
        InputError: `actor` computes other outputs than the network that was trained.
    """
    return read_policy(directory, seed, actor, which).policy


def read_policy(
    directory: PathLike,
    seed: int | None = None,
    actor: nn.Module | None = None,
    which: Which = "best",
) -> SavedPolicy:
    files = find_policy_files(directory, which)
    seed = min(files) if seed is None else seed
    if seed not in files:
        raise InputError(f"{directory} has no seed {seed}. Its seeds are {list(files)}.")
    with open_policy_file(files[seed]) as (description, archive):
        arrays = {name: archive[name] for name in archive if name != "description"}
        if description["format_version"] < 3 and "moments/variance" in arrays:
            arrays["moments/variance"] = migrate_variance(arrays["moments/variance"])
        tree = traverse_util.unflatten_dict(jax.tree.map(jnp.asarray, arrays), sep="/")
        name = next(filter(description.get, _NETWORKS), None)
        network: Any = name and _NETWORKS[name][0](**convert_lists_to_tuples(description[name]))
        statistics = RunningStatistics(**tree["moments"]) if "moments" in tree else None
        policy = Policy(
            tree["weights"], statistics, network, Spaces.from_json(description["spaces"])
        )
        saved = SavedPolicy(seed, policy, description["env"], description["time_limit"])
    if actor is None and network is None:
        raise InputError(
            "this policy uses your own network. Load it from Python, with "
            "load_policy(directory, actor=YourNetwork())."
        )
    if actor is None:
        return saved
    expected = _compute_probe_outputs(policy) if network else tree.get("probe_outputs")
    policy = dataclasses.replace(policy, network=actor)
    _require_same_network(policy, expected)
    return dataclasses.replace(saved, policy=policy)


def read_newest_policy(directory: PathLike, seed: int | None, which: Which) -> SavedPolicy:
    """Says so if the run has evaluated a later policy than it has stored."""
    saved, run = read_policy(directory, seed, which=which), RunDirectory(directory)
    with contextlib.suppress(InputError):  # The policy does not need the table.
        steps = [row.env_steps for row in run.read_evaluations() if row.seed == saved.seed]
        if steps and (note := describe_stale_policy(run, saved.seed, steps[-1])):
            logging.getLogger(__name__).warning(note)
    return saved


def _require_same_network(policy: Policy, expected: np.ndarray | None) -> None:
    """Formats 1 and 2 have no `expected` outputs, so only the parameters' shapes are checked."""
    try:
        outputs = _compute_probe_outputs(policy)
    except flax.errors.FlaxError as error:
        raise InputError(f"actor does not fit the stored parameters: {error}") from error
    if expected is None:
        return
    tolerance = 1e-3 * np.abs(expected).max()
    if outputs.shape != expected.shape or not np.allclose(outputs, expected, 0, tolerance, True):
        raise InputError(
            "actor is not the network that was trained: with the stored parameters it gives other "
            "outputs. Check its activations, normalization and layers."
        )


def _compute_probe_outputs(policy: Policy) -> np.ndarray:
    shape = (_PROBE_COUNT, len(policy.spaces.actor_columns))
    inputs = 2 * np.sin(np.arange(np.prod(shape), dtype=float) ** 1.5).reshape(shape)
    with jax.default_matmul_precision("highest"):
        return np.asarray(policy.network.apply(policy.params, np.float32(inputs)))
