"""Physics by MuJoCo Warp, through MJX. It has the meshes and contacts that MJX's own lacks."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import mujoco

from dbcem_jax.envs.mujoco import engine
from dbcem_jax.envs.mujoco.mjx_engine import MjxEngine, get_mjx_field, mjx
from dbcem_jax.errors import require_extra
from dbcem_jax.jax_utils.tree import tree_index

with require_extra("warp"):
    import warp
    from mujoco.mjx.third_party.mujoco_warp import OverflowType

# For each environment, unless the model's <size> sets nconmax or njmax.
MAX_CONTACTS, MAX_CONSTRAINTS = 64, 256
_SENSOR_MASKS = ("sensor_plain_types", "sensor_maybe_plain_types")
_OVERFLOWS = int(OverflowType.ALL & ~(OverflowType.ITERATIONS | OverflowType.LS_ITERATIONS))


class WarpEngine(MjxEngine):
    name = "warp"

    def put_model(self, model: mujoco.MjModel) -> Any:
        warp.config.log_level = max(warp.config.log_level, warp.LOG_WARNING)
        fields = set(self.simulation.fields)
        self._host_model = model
        device_model = mjx.put_model(model, impl="warp")
        # MJX 4.2 passes these 50-bit masks as int32, which raises. Warp converts a float back.
        masks = {
            f"_impl.{name}": float(get_mjx_field(device_model, name)) for name in _SENSOR_MASKS
        }
        options = {
            "opt._impl.warn_overflow": _OVERFLOWS,
            "opt._impl.run_rne_postconstraint": bool(fields & engine.POST_CONSTRAINT_FIELDS),
        }
        return device_model.tree_replace(masks | options)

    def make_data(self, env_count: int) -> Any:
        model = self._host_model
        contact_count = model.nconmax if model.nconmax > 0 else MAX_CONTACTS
        constraint_count = model.njmax if model.njmax > 0 else MAX_CONSTRAINTS
        return mjx.make_data(
            model, impl="warp", naconmax=env_count * contact_count, njmax=constraint_count
        )

    def run(self, physics_fn: Callable[..., Any], *arguments: Any) -> Any:
        # All environments share one contact buffer, so its size depends on every enclosing vmap.
        @jax.custom_batching.custom_vmap
        def run_rows(rows: Any) -> Any:
            data = self.get_initial_data(len(jax.tree.leaves(rows)[0]))
            return jax.vmap(lambda row: physics_fn(data, *row))(rows)

        @run_rows.def_vmap
        def merge_axes(size: int, is_batched: Any, rows: Any) -> Any:
            def merge(leaf: jax.Array, has_axis: bool) -> jax.Array:
                leaf = leaf if has_axis else jnp.broadcast_to(leaf, (size, *leaf.shape))
                return leaf.reshape(size * leaf.shape[1], *leaf.shape[2:])

            def split(leaf: jax.Array) -> jax.Array:
                return leaf.reshape(size, len(leaf) // size, *leaf.shape[1:])

            results = jax.tree.map(split, run_rows(jax.tree.map(merge, rows, is_batched[0])))
            return results, jax.tree.map(lambda _: True, results)

        return tree_index(run_rows(tree_index(arguments, jnp.newaxis)), 0)

    def finish_step(self, model: Any, data: Any) -> Any:
        # Warp drops what overflows and prints the limit to raise. Such a step must not be stored.
        has_overflow = get_mjx_field(data, "overflow") & _OVERFLOWS != 0
        return data.replace(qvel=jnp.where(has_overflow, jnp.nan, data.qvel))

    def find_unsupported_features(self) -> list[str]:
        return sorted(engine.SUBTREE_VELOCITY_FIELDS.intersection(self.simulation.fields))
