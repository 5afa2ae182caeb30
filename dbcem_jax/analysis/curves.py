"""Reads run directories into learning curves. Only identical experiments share a group."""

import collections
import dataclasses
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dbcem_jax.config.fields import format_value
from dbcem_jax.config.run import RunConfig
from dbcem_jax.errors import InputError
from dbcem_jax.registry import DEFAULT_PRESET
from dbcem_jax.storage.policy_index import describe_stale_policy
from dbcem_jax.storage.run_directory import RunDirectory, open_runs
from dbcem_jax.storage.stored_config import StoredConfig
from dbcem_jax.storage.tables import Evaluation
from dbcem_jax.types import PathLike


@dataclasses.dataclass(frozen=True)
class Curve:
    """The evaluations of one seed."""

    source: str
    seed: int
    budget: int
    env_steps: np.ndarray
    seconds: np.ndarray
    returns: np.ndarray
    metrics: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """The environment's own. NaN where an evaluation has none."""
    is_on_target: bool = False
    """Whether it stopped at `target_return`. Its last score then holds at every later step."""

    @property
    def is_finished(self) -> bool:
        return self.is_on_target or bool(self.env_steps[-1] >= self.budget)


type Curves = dict[str, dict[str, list[Curve]]]
"""By task label, then by method label."""


class _Identity(NamedTuple):
    name: str
    values: dict[str, Any]


def read_curves(directories: Sequence[PathLike]) -> tuple[Curves, list[str]]:
    """Returns the curves, and notes on what was left out or is not stored."""
    runs = [*{run.path.resolve(): run for run in open_runs(directories)}.values()]
    configs = [run.read_config() for run in runs]
    tasks = _label_tasks(runs, configs)
    methods = _label_methods(runs, configs, tasks)
    groups: dict[tuple[str, str], dict[int, Curve]] = collections.defaultdict(dict)
    notes = []
    for run, config, task, method in zip(runs, configs, tasks, methods, strict=True):
        if failure := run.read_failure():
            notes.append(f"{run.path} is left out: {failure}")
            continue
        evaluations = run.read_evaluations()
        for seed in config.run.seeds:
            if not (rows := [row for row in evaluations if row.seed == seed]):
                notes.append(f"{run.path}: seed {seed} has no evaluation yet, and is left out.")
                continue
            curve, group = _build_curve(run, config.run, rows), groups[task, method]
            if curve.is_on_target:
                notes.append(
                    f"{run.path}: seed {seed} reached its target_return at step "
                    f"{rows[-1].env_steps:,}, and keeps that score."
                )
            if curve.is_finished and (run.checkpoints.exists() or run.policy.exists()):
                notes += filter(None, [describe_stale_policy(run, seed, rows[-1].env_steps)])
            if count := rows[-1].nonfinite_episode_count:
                notes.append(f"{run.path}: seed {seed} ends with {count} non-finite episodes.")
            if seed in group:
                shorter, curve = sorted([curve, group[seed]], key=lambda c: c.env_steps[-1])
                notes.append(
                    f"{shorter.source}: seed {seed} repeats {curve.source}, and is left out."
                )
            group[seed] = curve
    if not groups:
        if all(run.read_failure() for run in runs):
            raise InputError(f"every run has failed. {notes[0]}")
        raise InputError("these runs have no evaluation yet. Wait for the first, or resume them.")
    curves: Curves = {}
    for (task, method), group in groups.items():
        curves.setdefault(task, {})[method] = list(group.values())
    return curves, notes


def _build_curve(run: RunDirectory, config: RunConfig, rows: Sequence[Evaluation]) -> Curve:
    steps, seconds, returns = np.array([(r.env_steps, r.seconds, r.return_mean) for r in rows]).T
    names = dict.fromkeys(name for row in rows for name in row.metrics)
    metrics = {name: np.array([row.metrics.get(name, np.nan) for row in rows]) for name in names}
    is_on_target = config.is_on_target(rows[-1].return_mean)
    return Curve(
        str(run.path), rows[0].seed, config.steps, steps, seconds, returns, metrics, is_on_target
    )


def _label_tasks(runs: Sequence[RunDirectory], configs: Sequence[StoredConfig]) -> list[str]:
    identities = []
    for run, config in zip(runs, configs, strict=True):
        # Formats 1 and 2 have no fingerprints, so such a run cannot be shown to match another.
        is_unknown = config.env is None and config.fingerprints is None
        values = config.task_identity | ({"run": str(run.path)} if is_unknown else {})
        identities.append(_Identity(config.run.task_name or config.env or "custom", values))
    return [_format_label(one, _find_varying_keys(one, identities)) for one in identities]


def _label_methods(
    runs: Sequence[RunDirectory], configs: Sequence[StoredConfig], tasks: Sequence[str]
) -> list[str]:
    identities, choices = [], []
    for run, config in zip(runs, configs, strict=True):
        name = config.algo if config.preset == DEFAULT_PRESET else f"{config.algo} {config.preset}"
        name = config.run.method_name or name + " with own networks" * config.custom_networks
        is_unknown = config.custom_networks and config.fingerprints is None
        values = config.method_identity | ({"run": str(run.path)} if is_unknown else {})
        identities.append(_Identity(name, values))
        chosen = [*config.explicit_settings, "algo", "algo code"]
        choices.append(_Identity(name, {key: values[key] for key in chosen if key in values}))
    labels = []
    for identity, choice, task in zip(identities, choices, tasks, strict=True):
        # Presets differ by task, so across tasks only the user's own choices tell methods apart.
        same_task = [other for other, own in zip(identities, tasks, strict=True) if own == task]
        keys = _find_varying_keys(identity, same_task)
        elsewhere = [other for other, own in zip(choices, tasks, strict=True) if own != task]
        keys += [key for key in _find_varying_keys(choice, elsewhere) if key not in keys]
        labels.append(_format_label(identity, keys))
    return labels


def _find_varying_keys(identity: _Identity, others: Sequence[_Identity]) -> list[str]:
    """Those of its keys in which another of the same name differs."""
    peers = [other.values for other in others if other.name == identity.name]
    return [
        key
        for key, value in identity.values.items()
        if any(json.dumps(peer.get(key)) != json.dumps(value) for peer in peers)
    ]


def _format_label(identity: _Identity, keys: Sequence[str]) -> str:
    details = []
    for key in keys:
        value = identity.values[key]
        text = value if isinstance(value, str) else format_value(value)
        details.append(f"{key}={text[:8] if key.endswith(' code') else text}")
    return f"{identity.name} ({', '.join(details)})" if details else identity.name
