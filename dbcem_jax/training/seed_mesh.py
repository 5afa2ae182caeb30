"""Maps a function of one seed over a run's seeds, on a mesh of devices."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dbcem_jax.jax_utils.tree import tree_index
from dbcem_jax.training.devices import get_compiler_options

SEED_AXIS, DEVICE_AXIS = "seeds", "devices"


class SeedMesh:
    """Runs the seeds in batches of `batch_size`, each sharded over the rows of `devices`."""

    def __init__(self, devices: np.ndarray, seed_count: int, batch_size: int) -> None:
        self.devices, self.seed_count, self.batch_size = devices, seed_count, batch_size
        self._mesh = jax.sharding.Mesh(devices, (SEED_AXIS, DEVICE_AXIS))
        self.sharding = jax.NamedSharding(self._mesh, jax.P(SEED_AXIS))

    def jit(self, seed_fn: Callable[..., Any], donate: bool = False, optimize: bool = True) -> Any:
        """`seed_fn` over one batch. `donate` applies to its first argument."""

        @functools.wraps(seed_fn)
        def run_on_device(*arguments: Any) -> Any:
            # Under vmap, every loop with a traced bound would copy its state at each iteration.
            if self.batch_size == len(self.devices):
                return tree_index(seed_fn(*tree_index(arguments, 0)), jnp.newaxis)
            return jax.vmap(seed_fn)(*arguments)

        spec = self.sharding.spec
        sharded = jax.shard_map(
            run_on_device, mesh=self._mesh, in_specs=spec, out_specs=spec, check_vma=False
        )
        options = get_compiler_options(self.devices)
        if not optimize and self.devices[0, 0].platform == "cpu":
            options["xla_backend_optimization_level"] = 0
        return jax.jit(sharded, donate_argnums=(0,) if donate else (), compiler_options=options)

    def shard(self, tree: Any) -> list[Any]:
        """Splits host rows into batches on the devices. The last seed pads the last batch."""
        indices = np.arange(math.ceil(self.seed_count / self.batch_size) * self.batch_size)
        batches = indices.clip(max=self.seed_count - 1).reshape(-1, self.batch_size)

        def put_rows(rows: np.ndarray, leaf: np.ndarray) -> jax.Array:
            def get_shard(index: Any) -> np.ndarray:
                return leaf[rows[index[0]]]

            # `device_put` would send each host's copy to the others, to compare them.
            shape = (len(rows), *leaf.shape[1:])
            return jax.make_array_from_callback(shape, self.sharding, get_shard)

        return [jax.tree.map(functools.partial(put_rows, rows), tree) for rows in batches]

    def gather(self, batches: list[Any]) -> Any:
        """Inverts `shard`."""

        def concatenate(*parts: jax.Array) -> np.ndarray:
            # One CPU device's array needs no copy.
            rows = np.concatenate(parts) if parts[1:] else np.asarray(parts[0])
            return rows[: self.seed_count]

        return jax.tree.map(concatenate, *batches)
