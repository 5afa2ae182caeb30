"""Starts a new run from what another has learned.

The networks, their optimizers, the search and the observation statistics carry over. What depends
on the rewards that were collected does not, because the new task may pay others.
"""

import re
from typing import Any

import jax
import numpy as np

from dbcem_jax.algorithms.api import Algorithm
from dbcem_jax.envs.spaces import Spaces
from dbcem_jax.errors import InputError
from dbcem_jax.jax_utils.tree import get_named_leaves, unwrap_keys
from dbcem_jax.storage.migrations import Arrays
from dbcem_jax.storage.run_directory import RunDirectory
from dbcem_jax.storage.run_writer import load_snapshot
from dbcem_jax.storage.stored_config import StoredConfig, find_differences

SETTINGS = {"random_start": False, "exploration_steps": 0}
"""Replace the preset's, so that the trained actor collects from the first step."""
_NEW_ARRAYS = re.compile(
    r"(key|hyperparams|iteration|env_steps|nonfinite_episode_count|collector|replay|update_budget"
    r"|reward_statistics|exploration_step_count|averaged_params|search\.(key|best_fitness)"
    r"|selection\.scores)(\.|$)"
)
_INITIAL_SETTINGS = {"scale", "initial_spread", "uniform_spread", "initial_variance"}
_ARCHITECTURE_SETTINGS = re.compile(
    r"(actor|critic)_(layers|activation|norm|heads|atoms)|dynamics_hidden_size"
    r"|normalize_observations|convolutions|scale_rewards"
)


def load_arrays(algo: Algorithm, config: StoredConfig) -> Arrays:
    """With a row for each seed: the source's seed of that number, or else its seeds in turn."""
    directory = RunDirectory(config.run.init_from or "")
    source = directory.read_config()
    differences = find_differences(_get_architecture(source), _get_architecture(config))
    if source.spaces and (
        problems := algo.env.spaces.find_differences(Spaces.from_json(source.spaces))
    ):
        raise InputError(f"the environment does not fit {directory.path}: {'; '.join(problems)}.")
    for part in ("actor", "critic"):
        old, new = ((c.fingerprints or {}).get(part) for c in (source, config))
        if (
            source.fingerprints is not None
            and (old or new)
            and not (old and new and old.matches(new))
        ):
            differences.append(f"the {part} is another network")
    if differences:
        raise _make_mismatch_error(directory, "; ".join(differences))
    for name in sorted(_INITIAL_SETTINGS.intersection(config.explicit_settings)):
        if config.settings[name] != source.settings[name]:
            raise InputError(
                f"{name} has no effect, because init_from continues the search of "
                f"{directory.path}. Leave it out."
            )
    if (snapshot := load_snapshot(directory, source)) is None:
        raise InputError(f"init_from needs a checkpoint, and {directory.path} has none.")
    seeds, arrays = source.run.seeds, {}
    rows = [
        seeds.index(s) if s in seeds else i % len(seeds) for i, s in enumerate(config.run.seeds)
    ]
    for name, leaf in get_named_leaves(jax.eval_shape(unwrap_keys, algo.state_shapes)).items():
        array = snapshot.state_arrays.get(name)
        if _NEW_ARRAYS.match(name) or (
            array is None and name.startswith(("horizon.", "selection."))
        ):
            continue
        if array is None or array.shape[1:] != leaf.shape:
            problem = "missing" if array is None else f"{array.shape[1:]}, expected {leaf.shape}"
            raise _make_mismatch_error(directory, f"its array {name} is {problem}")
        arrays[name] = array[rows]
    return arrays


def replace_arrays(states: Any, arrays: Arrays) -> Any:
    """The rows of `arrays` repeat for each run of a sweep."""
    leaves = [
        np.resize(arrays[name], leaf.shape).astype(leaf.dtype) if name in arrays else leaf
        for name, leaf in get_named_leaves(states).items()
    ]
    return jax.tree.unflatten(jax.tree.structure(states), leaves)


def _get_architecture(config: StoredConfig) -> dict[str, Any]:
    settings = {k: v for k, v in config.settings.items() if _ARCHITECTURE_SETTINGS.fullmatch(k)}
    return {"algo": config.algo, **settings}


def _make_mismatch_error(directory: RunDirectory, problem: str) -> InputError:
    return InputError(
        f"cannot start from {directory.path}: {problem}. Use that run's algorithm, preset and "
        "network sizes."
    )
