"""Action spaces, and the layout of flat observations."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from dbcem_jax.envs.observations import Observation, get_named_parts, has_mapping
from dbcem_jax.errors import InputError

PRIVILEGED_KEY = "privileged_state"


@dataclasses.dataclass(frozen=True)
class Box:
    """Continuous actions between `low` and `high`, both flattened from `shape`."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    shape: tuple[int, ...]

    @classmethod
    def between(cls, low: Any, high: Any) -> "Box":
        """Creates a box.

        Args:
            low: Finite lower bounds, as an array or a nested list.
            high: Finite upper bounds. The two are broadcast together.

        Returns:
            The box, with their shape.
        """
        low, high = np.broadcast_arrays(np.asarray(low, np.float32), np.asarray(high, np.float32))
        if not np.all(np.maximum(abs(low), abs(high)) < 1e30):
            raise InputError(
                f"the action space is unbounded ({low} to {high}). Give it finite bounds."
            )
        if np.any(low > high):
            raise InputError(f"the lower action bound {low} is above the upper, {high}. Swap them.")
        return cls(tuple(low.ravel().tolist()), tuple(high.ravel().tolist()), low.shape)

    @property
    def size(self) -> int:
        return len(self.low)

    def denormalize_action(self, normalized: jax.Array) -> jax.Array:
        # Policies and their noise act in [-1, 1].
        low, high = np.array(self.low, np.float32), np.array(self.high, np.float32)
        action = jnp.clip((high + low) / 2 + (high - low) / 2 * normalized, low, high)
        return action.reshape(normalized.shape[:-1] + self.shape)


@dataclasses.dataclass(frozen=True)
class Discrete:
    """One of `size` integers, from `start` on."""

    size: int
    start: int = 0

    def denormalize_action(self, scores: jax.Array) -> jax.Array:
        return jnp.argmax(scores, axis=-1).astype(jnp.int32) + self.start


@dataclasses.dataclass(frozen=True)
class Spaces:
    """The shapes of an observation's parts, and the allowed actions."""

    observation_shapes: tuple[tuple[int, ...], ...]
    actions: Box | Discrete
    observation_keys: tuple[str, ...] | None = None
    """Each part's dotted path, if the observation has a dict."""
    one_hot_parts: tuple[tuple[int, int, int], ...] = ()
    """For each part that is a category: its index, the number of classes, and the first class."""
    privileged_parts: tuple[int, ...] = ()
    """The indices of the parts that only critics read."""

    @classmethod
    def of(cls, observation: Observation, actions: Box | Discrete) -> "Spaces":
        """Describes an environment from an example.

        Args:
            observation: An array, or dicts and tuples of arrays. Only critics read a dict's
                "privileged_state".
            actions: The action space.

        Returns:
            The spaces.
        """
        parts = get_named_parts(observation)
        keys = tuple(parts) if has_mapping(observation) else None
        privileged = [i for i, key in enumerate(keys or ()) if key.split(".")[0] == PRIVILEGED_KEY]
        if privileged and len(privileged) == len(parts):
            raise InputError(
                f"the observation has only {PRIVILEGED_KEY!r}, which the policy cannot read. Add "
                "another key."
            )
        return cls(tuple(map(np.shape, parts.values())), actions, keys, (), tuple(privileged))

    @property
    def part_sizes(self) -> list[int]:
        # In the flat observation.
        class_counts = {index: count for index, count, _ in self.one_hot_parts}
        return [
            math.prod(s) * class_counts.get(i, 1) for i, s in enumerate(self.observation_shapes)
        ]

    @property
    def observation_size(self) -> int:
        return sum(self.part_sizes)

    @property
    def actor_columns(self) -> np.ndarray:
        part_indices = np.repeat(np.arange(len(self.part_sizes)), self.part_sizes)
        return np.flatnonzero(~np.isin(part_indices, self.privileged_parts))

    def select_actor_inputs(self, flat: jax.Array) -> jax.Array:
        return flat[..., self.actor_columns] if self.privileged_parts else flat

    def flatten(self, observation: Observation) -> jax.Array:
        """Flattens observations for a network.

        Args:
            observation: A raw observation, with any leading batch axes.

        Returns:
            One float32 vector for each.
        """
        return self.concatenate_parts(self.get_parts(observation))

    def get_parts(self, observation: Observation) -> list[Any]:
        # A privileged part that is left out is None.
        parts, keys = get_named_parts(observation), self.observation_keys
        if keys is None or not has_mapping(observation):
            return list(parts.values())
        optional = {keys[index] for index in self.privileged_parts}
        if parts.keys() | optional != set(keys):
            required = [key for key in keys if key not in optional]
            raise InputError(f"the observation has the keys {list(parts)}, expected {required}.")
        return [parts.get(key) for key in keys]

    def concatenate_parts(self, parts: Sequence[ArrayLike | None]) -> jax.Array:
        expected = self.observation_shapes
        arrays = {i: jnp.asarray(p, jnp.float32) for i, p in enumerate(parts) if p is not None}
        first, shapes = min(arrays), [array.shape for array in arrays.values()]
        batch = shapes[0][: max(len(shapes[0]) - len(expected[first]), 0)]
        if len(parts) != len(expected) or shapes != [batch + expected[i] for i in arrays]:
            raise InputError(
                f"expected an observation of shape {', '.join(map(str, expected))}, "
                f"or a batch of them, but got {', '.join(map(str, shapes))}."
            )
        for index, class_count, start in self.one_hot_parts:
            values = arrays[index][..., None]
            # Adding 0 times the value keeps a non-finite observation non-finite.
            arrays[index] = (
                values - start == jnp.arange(class_count, dtype=jnp.float32)
            ) + 0 * values
        columns = [
            arrays[i].reshape(*batch, size)
            if i in arrays
            else jnp.zeros((*batch, size), jnp.float32)
            for i, size in enumerate(self.part_sizes)
        ]
        return jnp.concatenate(columns, axis=-1)

    def find_differences(self, stored: "Spaces") -> list[str]:
        # Why a policy with the `stored` spaces cannot act in an environment with these.
        if isinstance(self.actions, Box) and isinstance(stored.actions, Box):
            own, other = ((box.low, box.high) for box in (self.actions, stored.actions))
            is_same_shape = self.actions.shape == stored.actions.shape
            same_actions = is_same_shape and np.allclose(own, other, atol=0)
        else:
            same_actions = self.actions == stored.actions
        matches = {
            "actions": same_actions,
            "observation_keys": stored.observation_keys in (None, self.observation_keys),
            "observation_shapes": self.observation_shapes == stored.observation_shapes,
        }
        return [
            f"its {name} are {getattr(self, name)}, expected {getattr(stored, name)}"
            for name, is_same in matches.items()
            if not is_same
        ]

    @classmethod
    def from_json(cls, values: Any) -> "Spaces":
        # Inverts `dataclasses.asdict`.
        values = convert_lists_to_tuples(values)
        actions = (Box if "low" in values["actions"] else Discrete)(**values["actions"])
        return cls(**values | {"actions": actions})


def convert_lists_to_tuples(value: Any) -> Any:
    """JSON turns tuples into lists, which `jit` cannot hash."""
    if isinstance(value, dict):
        return {key: convert_lists_to_tuples(item) for key, item in value.items()}
    return tuple(map(convert_lists_to_tuples, value)) if isinstance(value, list | tuple) else value
