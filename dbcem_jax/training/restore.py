"""Rebuilds a stored run's algorithm and states, and rejects any that differ from the run's."""

import contextlib
import dataclasses
import shlex
from typing import Any

import jax

from dbcem_jax.algorithms.api import Algorithm
from dbcem_jax.algorithms.context import CustomParts
from dbcem_jax.config.fields import validate_settings
from dbcem_jax.config.run import RunConfig
from dbcem_jax.data.replay import ReplayBufferState
from dbcem_jax.envs.base import Env
from dbcem_jax.envs.factory import make_env
from dbcem_jax.envs.spaces import Spaces
from dbcem_jax.errors import InputError
from dbcem_jax.jax_utils.tree import get_named_leaves, unwrap_keys
from dbcem_jax.registry import get_algorithm_spec, get_import_path, is_import_path
from dbcem_jax.storage.policy_file import read_policy
from dbcem_jax.storage.run_directory import RunDirectory
from dbcem_jax.storage.run_writer import Snapshot
from dbcem_jax.storage.stored_config import StoredConfig, find_differences
from dbcem_jax.training.fingerprints import get_fingerprints

_PENDING_TRUNCATED = "replay.pending.truncated"


def restore_algorithm(
    config: StoredConfig,
    algo: Algorithm | str | None,
    env_name: str | None,
    accept_code_change: bool,
) -> tuple[Algorithm, StoredConfig]:
    """The user's objects, with the run's own settings. Also returns the config to store next."""
    if not isinstance(algo, Algorithm):
        algo = _build_from_names(config, algo, env_name)
    elif env_name is not None:
        raise InputError("env has no effect, because algo has its own. Leave it out.")
    fingerprints, env = get_fingerprints(algo), algo.env
    if (env.name or "").lower() == (config.env or "").lower():
        env = env.replace(name=config.env)
    if env.is_time_limit_inferred:
        env = env.replace_time_limit(config.time_limit)
    settings = algo.spec.validate(config.settings) if algo.name == config.algo else {}
    chosen = {k: v for k, v in algo.overrides.items() if v not in (None, "auto") and k in settings}
    actual = {"algo": algo.name, "env": env.name, "time_limit": env.time_limit, **chosen}
    stored = {"algo": config.algo, "env": config.env, "time_limit": config.time_limit, **settings}
    differences = find_differences({name: stored[name] for name in actual}, actual)
    if config.fingerprints is not None:
        parts = {"own parts": sorted(config.fingerprints)}, {"own parts": sorted(fingerprints)}
        differences += find_differences(*parts)
    if differences:
        raise InputError(f"this is not the run's experiment: {'; '.join(differences)}.")
    changed = [
        part + original.describe_change(fingerprints[part])
        for part, original in (config.fingerprints or {}).items()
        if not original.matches(fingerprints[part])
    ]
    if changed and not accept_code_change:
        raise InputError(
            f"the code of your {' and '.join(changed)}, or a value that it reads, differs from the "
            "run's. Restore it, or start a new run. If it behaves the same, resume with "
            "--accept-code-change, or accept_code_change=True."
        )
    if "anneal_steps" in settings and "anneal_steps" not in config.explicit_settings:
        settings["anneal_steps"] = None  # It follows the budget, which may have grown.
    if _has_moved(config) and settings.get("precision") == "bfloat16":
        settings["precision"] = "auto"
    spaces = dataclasses.replace(env.spaces, one_hot_parts=(), privileged_parts=())
    env = env.with_stored_encoding(Spaces.from_json(config.spaces) if config.spaces else spaces)
    algo = dataclasses.replace(
        algo,
        preset=config.preset,
        env=env.with_stored_engine(_get_engine(config)),
        overrides=settings,
        budget=config.run.steps,
        computing_model=config.run.computing_model,
    )
    updated = {k: v for k, v in vars(algo.hyperparams).items() if k == "anneal_steps"}
    return algo, dataclasses.replace(
        config, settings=config.settings | updated, fingerprints=fingerprints
    )


def replace_limits(
    config: StoredConfig, steps: int | None, target_return: float | None, max_seconds: float | None
) -> StoredConfig:
    """Each that is None stays."""
    values = {"steps": steps, "target_return": target_return, "max_seconds": max_seconds}
    given = validate_settings({k: v for k, v in values.items() if v is not None}, RunConfig)
    run = dataclasses.replace(config.run, **given)
    if run.steps < config.run.steps:
        raise InputError(
            f"steps ({run.steps:,}) is the whole budget, and this run already has one of "
            f"{config.run.steps:,}. Give a larger number, or none."
        )
    return dataclasses.replace(config, run=run)


def make_stored_env(stored_name: str | None, given_name: str | None, *options: Any) -> Env:
    """Builds a run's environment. A module is imported only if the user names it too."""
    if given_name is None and stored_name is None:
        raise InputError(
            "no name is stored for the environment, as for one made in Python. Give it as --env "
            "module:function, or call dbcem_jax.evaluate or dbcem_jax.resume(algo=) from Python."
        )
    if given_name is None and is_import_path(stored_name or ""):
        raise InputError(
            f"this run's environment imports code. If you trust it, add --env "
            f"{shlex.quote(stored_name or '')}, or env= in Python."
        )
    try:
        env = make_env(given_name or stored_name or "", *options)
    except InputError as error:
        if given_name or not str(error).startswith("unknown environment"):
            raise
        raise InputError(
            f"this run's environment {stored_name!r} is not registered. Add --env module:attribute."
        ) from error
    if stored_name not in (None, env.name) and stored_name.lower() != (env.name or "").lower():
        raise InputError(f"env is {env.name!r}, but the run was trained on {stored_name!r}.")
    return env.replace(name=stored_name)


def get_resume_command(config: StoredConfig, directory: RunDirectory) -> str:
    if config.env is None or config.has_custom_parts:
        function = "resume_sweep" if directory.is_sweep else "resume"
        return f"dbcem_jax.{function}({str(directory.path)!r}, algo=algo)"
    env_path = config.env if is_import_path(config.env) else get_import_path(config.env)
    paths = {"env": env_path, "algo": get_import_path(config.algo)}
    flags = "".join(f" --{flag} {shlex.quote(path)}" for flag, path in paths.items() if path)
    return f"dbcem resume {directory.quoted_path}{flags}"


def require_stored_actor(algo: Algorithm, config: StoredConfig, directory: RunDirectory) -> None:
    """Checkpoints of formats 1 and 2 do not describe the actor, but their policy files do."""
    if config.spaces is not None or config.custom_networks:
        return
    stored = None
    with contextlib.suppress(InputError):  # Resuming writes a missing or corrupt file again.
        stored = read_policy(directory.path).policy.network
    actual = jax.eval_shape(algo.policy, algo.state_shapes).network
    if stored is not None and stored != actual:
        fields = [{k: v for k, v in vars(n).items() if k[0] != "_"} for n in (stored, actual)]
        raise InputError(
            f"the actor in {directory.config} differs from the stored policy's: "
            f"{'; '.join(find_differences(*fields))}. Restore the original config.json."
        )


def restore_states(
    snapshot: Snapshot, algo: Algorithm, config: StoredConfig, directory: RunDirectory
) -> Any:
    """A checkpoint's states, with a row for each seed."""
    arrays, shapes = dict(snapshot.state_arrays), jax.eval_shape(unwrap_keys, algo.state_shapes)
    collector_names = {name for name in get_named_leaves(shapes) if name.startswith("collector.")}
    if algo.env.engine and not collector_names <= arrays.keys():
        # Another engine saved it. The episodes in progress are truncated, and new ones start.
        shapes = shapes.replace(collector=None)
        if _PENDING_TRUNCATED in arrays:
            arrays[_PENDING_TRUNCATED] = arrays[_PENDING_TRUNCATED].copy()
            arrays[_PENDING_TRUNCATED][:, -1] = True
    if (name := "hyperparams.anneal_steps") in arrays:
        arrays[name] = arrays[name] * 0 + algo.hyperparams.anneal_steps

    def make_error(name: str, problem: str) -> InputError:
        return InputError(
            f"checkpoint array {name!r} in {directory.path} {problem}. Restore the original "
            "config.json and environment, or start a new run."
        )

    expected = get_named_leaves(shapes)
    for name in sorted(expected.keys() - arrays.keys()):
        raise make_error(name, "is missing")
    states = jax.tree.map(
        lambda node, shape: node.pad(shape.capacity) if _is_replay(node) else node,
        jax.tree.unflatten(jax.tree.structure(shapes), [arrays[name] for name in expected]),
        shapes,
        is_leaf=_is_replay,
    )
    for name, array in get_named_leaves(states).items():
        if array.shape != (shape := (len(config.run.seeds), *expected[name].shape)):
            raise make_error(name, f"has shape {array.shape}, expected {shape}")
    return states


def flatten_states(states: Any) -> dict[str, Any]:
    """The arrays that `restore_states` reads."""
    trimmed = jax.tree.map(lambda n: n.trim() if _is_replay(n) else n, states, is_leaf=_is_replay)
    return get_named_leaves(trimmed)


def _build_from_names(
    config: StoredConfig, algo_name: str | None, env_name: str | None
) -> Algorithm:
    if config.has_custom_parts:
        raise InputError(
            "this run's networks, optimizers or schedules were made in Python. Make the algorithm "
            "again and call dbcem_jax.resume(directory, algo=algo)."
        )
    try:
        # Without the colon, a name from the file cannot import a module.
        spec = get_algorithm_spec(algo_name or config.algo.replace(":", " "))
    except InputError as error:
        if algo_name:
            raise
        raise InputError(
            f"this run's algorithm {config.algo!r} is not registered. Add --algo module:attribute "
            "or, in Python, import its module first."
        ) from error
    env = make_stored_env(config.env, env_name, _get_engine(config), config.time_limit)
    return Algorithm(spec, config.preset, env, {}, CustomParts())


def _is_replay(node: Any) -> bool:
    return isinstance(node, ReplayBufferState)


def _has_moved(config: StoredConfig) -> bool:
    return config.device.platform != jax.default_backend()


def _get_engine(config: StoredConfig) -> str:
    # The engine that suited one kind of device may be far slower on another.
    return "auto" if _has_moved(config) else config.engine or "auto"
