"""Work that is divided between the members of named `vmap` or `shard_map` axes."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from dbcem_jax.jax_utils.tree import get_batch_size, tree_index


@dataclasses.dataclass(frozen=True)
class AxisGroup:
    """With no axes it has one member, which does everything."""

    axes: tuple[str, ...] = ()
    """Outermost first."""

    def add_axis(self, axis: str) -> "AxisGroup":
        return AxisGroup((*self.axes, axis))

    @property
    def size(self) -> int:
        return math.prod(map(jax.lax.axis_size, self.axes))

    @property
    def index(self) -> jax.Array:
        index = jnp.int32(0)
        for axis in self.axes:
            index = index * jax.lax.axis_size(axis) + jax.lax.axis_index(axis)
        return index

    def gather[T](self, tree: T) -> T:
        """Every member's rows, concatenated in order."""
        for axis in reversed(self.axes):
            tree = jax.lax.all_gather(tree, axis, tiled=True)
        return tree

    def shard_rows[T](self, rows_fn: Callable[..., T], *trees: Any) -> T:
        """`rows_fn(*trees)`, where each member computes an equal shard of the rows."""
        if not self.axes:
            return rows_fn(*trees)
        row_count = get_batch_size(trees)

        def get_shard(leaf: jax.Array) -> jax.Array:
            shape = (self.size, -(-row_count // self.size), *leaf.shape[1:])
            return jnp.resize(leaf, shape)[self.index]

        return tree_index(self.gather(rows_fn(*jax.tree.map(get_shard, trees))), slice(row_count))

    def map[T](
        self, task_fn: Callable[[jax.Array], T], count: int, is_assignment_fixed: bool = False
    ) -> T:
        """`task_fn(index)` for each index, stacked. Each member runs an equal shard in sequence.

        Unless `is_assignment_fixed`, a subclass may move tasks to idle members.
        """
        indices = jnp.arange(count, dtype=jnp.int32)
        return self.shard_rows(lambda shard: jax.lax.map(task_fn, shard), indices)


NO_AXES = AxisGroup()
