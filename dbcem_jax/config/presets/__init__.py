"""Loads the preset files of this directory, one for each built-in algorithm.

A top-level table is a preset, and `large` holds only what differs from `fast`.
Beside settings, a table may hold:

- `extends`: the file whose preset of the same name it starts from.
- `tasks.NAME`: settings for one task. `atari` covers every game.
- `many_envs`: settings from 64 environments on.

Of the inherited settings, an algorithm takes those that it has.
"""

import functools
import tomllib
from importlib import resources
from typing import Any

from dbcem_jax.types import Settings

SUBTABLES = ("tasks", "many_envs")


@functools.cache
def load_presets(file_stem: str) -> dict[str, Settings]:
    text = resources.files(__name__).joinpath(f"{file_stem}.toml").read_text(encoding="utf-8")
    presets = tomllib.loads(text)
    for name, table in presets.items():
        if base := table.pop("extends", None):
            presets[name] = _merge_tables(load_presets(base)[name], table)
    return presets


def select_preset(presets: Settings, name: str) -> dict[str, Any]:
    base = presets.get("fast", {}) if name == "large" else {}
    return _merge_tables(base, presets.get(name, {}))


def override_presets(base: Settings, presets: Settings) -> dict[str, Any]:
    """Merges them. A value in `presets` also wins over the subtables of `base`."""

    def remove(table: Settings, names: set[str]) -> dict[str, Any]:
        kept = {key: value for key, value in table.items() if key not in names}
        return {k: remove(v, names) if isinstance(v, dict) else v for k, v in kept.items()}

    names = {name: set(presets.get(name, ())) - set(SUBTABLES) for name in base}
    return _merge_tables({name: remove(base[name], names[name]) for name in base}, presets)


def _merge_tables(base: Settings, table: Settings) -> dict[str, Any]:
    nested = {k: _merge_tables(base.get(k, {}), v) for k, v in table.items() if isinstance(v, dict)}
    return {**base, **table, **nested}
