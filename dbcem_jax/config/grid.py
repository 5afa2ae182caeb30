"""Expands a sweep's grid into its points."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from dbcem_jax.config.fields import Setting, format_value
from dbcem_jax.errors import InputError
from dbcem_jax.types import Settings

MAX_POINTS = 1000

type Grid = Mapping[str, Iterable[Any]]


def parse_grid(arguments: Sequence[str], settings: Mapping[str, Setting]) -> dict[str, list[Any]]:
    """Parses each `NAME=VALUE,VALUE`. Spaces separate the items of a tuple."""
    grid: dict[str, list[Any]] = {}
    for argument in arguments:
        name, _, text = argument.partition("=")
        name, values = name.strip().replace("-", "_"), [v.strip() for v in text.split(",")]
        if not all(values):
            raise InputError(f"grid must be like discount=0.99,0.995, not {argument!r}.")
        if name in grid:
            raise InputError(f"grid has {name} twice. Give all its values in one --grid.")
        is_tuple = name in settings and settings[name].is_tuple
        if is_tuple and any(value[0] in "[(" or values.count(value) > 1 for value in values):
            raise InputError(
                f'separate the items of {name} by spaces: --grid "{name}=64 64,32 32".'
            )
        grid[name] = [value.split() if is_tuple else value for value in values]
    return grid


def expand_grid(
    grid: Grid, fixed: Settings, validate_fn: Callable[[Settings], Settings]
) -> list[dict[str, Any]]:
    """Every combination of the values. `fixed` has the settings that were given one value."""
    if not isinstance(grid, Mapping) or not grid:
        raise InputError("a sweep needs a grid: --grid discount=0.99,0.995, or a dict of lists.")
    axes = {}
    for name, values in grid.items():
        if name in fixed:
            raise InputError(f"{name} is in the grid, and also has a value. Leave one out.")
        values = values.tolist() if hasattr(values, "tolist") else values
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise InputError(f"the grid's {name} is {values!r}, expected a list of values.")
        axes[name] = [validate_fn({name: value})[name] for value in values]
        if not axes[name] or len(set(axes[name])) < len(axes[name]):
            raise InputError(f"the grid's {name} is {axes[name]}. Give each value once.")
    if (count := math.prod(map(len, axes.values()))) > MAX_POINTS:
        raise InputError(f"the grid has {count:,} points, above the limit of {MAX_POINTS:,}.")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def format_point(point: Settings) -> str:
    return ", ".join(f"{name}={format_value(value)}" for name, value in point.items())
