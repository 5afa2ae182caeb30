"""Converts Gymnasium's spaces."""

import dataclasses
from typing import Any

import jax
import numpy as np
from gymnasium import spaces

from dbcem_jax.envs.observations import Observation, get_named_parts
from dbcem_jax.envs.spaces import Box, Discrete, Spaces
from dbcem_jax.errors import InputError


def convert_spaces(observation_space: Any, action_space: Any) -> tuple[Spaces, Observation]:
    """Returns the spaces, and an observation of zeros."""
    tree = _to_tree(observation_space)
    example = jax.tree.map(lambda space: np.zeros(space.shape, np.float32), tree)
    one_hot_parts = tuple(
        (index, int(space.n), int(space.start))
        for index, space in enumerate(get_named_parts(tree).values())
        if isinstance(space, spaces.Discrete)
    )
    converted = Spaces.of(example, _convert_actions(action_space))
    return dataclasses.replace(converted, one_hot_parts=one_hot_parts), example


def _to_tree(space: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _to_tree(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_to_tree, space))
    if space.shape is None:
        raise InputError(
            f"observations of {space} have no fixed shape. Use Box, Discrete, Dict or Tuple."
        )
    return space


def _convert_actions(space: Any) -> Box | Discrete:
    if isinstance(space, spaces.Discrete):
        return Discrete(int(space.n), int(space.start))
    if not isinstance(space, spaces.Box) or not np.issubdtype(space.dtype, np.floating):
        raise InputError(f"actions of {space} are not supported. Use a Box of floats, or Discrete.")
    # Policies act in float32, so float64 bounds are rounded inward.
    low, high = space.low.astype(np.float32), space.high.astype(np.float32)
    inner_low = np.where(low < space.low, np.nextafter(low, high), low)
    return Box.between(inner_low, np.where(high > space.high, np.nextafter(high, low), high))
