"""Fingerprints the user's environment, algorithm, networks, optimizers and schedules."""

import sys
import weakref
from typing import Any

from dbcem_jax.algorithms.api import Algorithm
from dbcem_jax.envs.base import Env
from dbcem_jax.jax_utils.code_digest import compute_digest
from dbcem_jax.registry import is_built_in, is_import_path, load_builder, split_env_name
from dbcem_jax.storage.stored_config import Fingerprint

# Training may change an environment's counters and logs, so its first fingerprint is kept.
_env_fingerprints = weakref.WeakKeyDictionary[Env, Fingerprint]()


def get_fingerprints(algo: Algorithm) -> dict[str, Fingerprint]:
    parts = {**vars(algo.custom), **{f"{k} schedule": v for k, v in algo.custom.schedules.items()}}
    del parts["schedules"]
    if not is_built_in(algo.name):
        parts["algo"] = load_builder(algo.spec.build)
    fingerprints = {part: compute_fingerprint(v) for part, v in parts.items() if v is not None}
    env, name = algo.env, algo.env.name or ""
    if not is_built_in(name) and (is_import_path(name) or not split_env_name(name)[0]):
        if env not in _env_fingerprints:
            _env_fingerprints[env] = compute_fingerprint(env)
        fingerprints["env"] = _env_fingerprints[env]
    return fingerprints


def compute_fingerprint(value: Any) -> Fingerprint:
    name, python = getattr(value, "__name__", type(value).__name__), sys.version_info
    digest = compute_digest(value)
    return Fingerprint(name, digest.value, f"{python.major}.{python.minor}", digest.parts)
