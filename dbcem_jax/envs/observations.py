"""The structure of observations. Worker processes import this, so it imports no JAX."""

from collections.abc import Mapping
from typing import Any

Observation = Any
"""An array, or dicts and tuples of arrays."""


def get_named_parts(observation: Observation, prefix: str = "") -> dict[str, Any]:
    """The arrays by their dotted paths. Mappings go by sorted key, whatever their own order."""
    if isinstance(observation, Mapping):
        items = [(key, observation[key]) for key in sorted(observation)]
    elif isinstance(observation, tuple):
        items = list(enumerate(observation))
    else:
        return {prefix[:-1]: observation}
    return {
        k: v for key, item in items for k, v in get_named_parts(item, f"{prefix}{key}.").items()
    }


def has_mapping(observation: Observation) -> bool:
    if isinstance(observation, tuple):
        return any(map(has_mapping, observation))
    return isinstance(observation, Mapping)
