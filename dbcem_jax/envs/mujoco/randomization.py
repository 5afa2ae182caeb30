"""Values of `MjData` and `MjModel` fields that differ between episodes."""

import copy
import functools
import math
import operator
import threading
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import mujoco.batch
import numpy as np

from dbcem_jax.envs.mujoco.engine import DataFields
from dbcem_jax.envs.validation import require_signature, trace_function
from dbcem_jax.errors import InputError, RunError
from dbcem_jax.jax_utils.host_callback import call_host
from dbcem_jax.jax_utils.tree import ravel_tree, unravel_tree

type SampleFn = Callable[[jax.Array], DataFields]

RESET_FIELDS = "qpos qvel act ctrl mocap_pos mocap_quat userdata".split()
_NONNEGATIVE_FIELDS = """body_mass body_inertia dof_armature dof_damping dof_frictionloss
    geom_friction geom_size pair_friction tendon_damping""".split()
RANDOMIZED_FIELDS = [
    *_NONNEGATIVE_FIELDS,
    *"""actuator_biasprm actuator_forcerange actuator_gainprm actuator_gear body_ipos geom_rgba
    geom_solimp geom_solref jnt_range jnt_stiffness opt.gravity tendon_stiffness""".split(),
]
"""Those that every engine reads again at each step."""
_INERTIAL_CONSTANTS = (
    "body_subtreemass body_invweight0 dof_invweight0 tendon_invweight0 actuator_acc0".split()
)
# What `mj_setConst` derives from a field, and a step reads.
_CONSTANTS = {
    **dict.fromkeys(
        ("body_mass", "body_inertia", "body_ipos", "dof_armature"), _INERTIAL_CONSTANTS
    ),
    "actuator_gear": ["actuator_acc0"],
    "geom_size": ["geom_rbound", "geom_aabb"],
}
_HINTS = {
    "userdata": ' Reserve it with <size nuserdata="N"/>.',
    **dict.fromkeys(("mocap_pos", "mocap_quat"), ' It has a row for each <body mocap="true">.'),
}
_CHECKED_SAMPLE_COUNT = 32


def make_reset_fn(user_fn: Any, model: mujoco.MjModel) -> tuple[SampleFn, tuple[str, ...]]:
    """Validates the user's `reset`. Returns it in MuJoCo's shapes, and the names that it sets."""
    sample_fn, samples = _validate("reset", user_fn, (), mujoco.MjData(model), RESET_FIELDS)
    return sample_fn, tuple(sorted(samples))


def make_randomize_fn(user_fn: Any, model: mujoco.MjModel) -> tuple[SampleFn, tuple[str, ...]]:
    """The same for the user's `randomize`."""
    view = _ModelView(model)
    sample_fn, samples = _validate("randomize", user_fn, (view,), model, RANDOMIZED_FIELDS)
    for name in samples.keys() & _NONNEGATIVE_FIELDS:
        if (lowest := samples[name].min()) < 0:
            raise InputError(f"randomize gave {name} the negative value {lowest:.3g}. Clip it.")
    try:
        if samples:
            set_model_values(copy.copy(model), {name: rows[0] for name, rows in samples.items()})
    except RunError as error:
        raise InputError(str(error)) from None
    return sample_fn, tuple(sorted(samples))


def get_model_field(model: Any, name: str) -> Any:
    return operator.attrgetter(name)(model)


def set_model_values(model: mujoco.MjModel, values: Mapping[str, Any]) -> None:
    """Changes `model` in place, with the constants that depend on those fields."""
    for name, value in values.items():
        get_model_field(model, name)[:] = value
    try:
        mujoco.mj_setConst(model, mujoco.MjData(model))
    except mujoco.FatalError as error:
        raise _make_rejection_error(error) from error


class BatchModels:
    """The model values of each simulation of a `mujoco.batch.Batch`."""

    def __init__(self, batch: mujoco.batch.Batch, names: tuple[str, ...]) -> None:
        self._batch, self._fields = batch, [batch.expand(name) for name in names]
        width = sum(field[0].size for field in self._fields)
        self._values = np.full((batch.nsim, width), np.nan, np.float32)

    def update(self, values: np.ndarray, mask: np.ndarray) -> None:
        """`values` has a flat row for each simulation. Only rows that changed cost time."""
        changed = mask & (values != self._values).any(axis=1)
        if changed.any():
            write_flat_rows(self._fields, values, changed)
            try:
                self._batch.set_const(changed)
            except mujoco.batch.SimulationError as error:
                raise _make_rejection_error(error) from error
            self._values[changed] = values[changed]


class ModelConstants:
    """Derives a randomized model's constants on the host, because MJX has no `mj_setConst`."""

    def __init__(self, model: mujoco.MjModel, names: tuple[str, ...]) -> None:
        constants = {c: getattr(model, c) for name in names for c in _CONSTANTS.get(name, ())}
        self._shapes = {name: np.float32(a) for name, a in sorted(constants.items()) if a.size}
        self._batch, self._lock = mujoco.batch.Batch(model, 1, 1), threading.Lock()
        self._models = BatchModels(self._batch, names)

    def compute(self, values: DataFields, mask: jax.Array) -> DataFields:
        if not self._shapes:
            return {}
        size = sum(array.size for array in self._shapes.values())
        results = [jax.ShapeDtypeStruct((size,), jnp.float32)]
        (flat,) = call_host(self._compute_rows, results, mask[None], ravel_tree(values))
        return unravel_tree(flat, self._shapes)

    def _compute_rows(self, results: np.ndarray, mask: np.ndarray, values: np.ndarray) -> None:
        results[:] = 1  # Unused, but finite in a division.
        with self._lock:
            for row in np.flatnonzero(mask):
                self._models.update(values[row, None], mask[row])
                constants = [self._batch.expand(name) for name in self._shapes]
                np.concatenate(constants, axis=None, out=results[row])


def write_flat_rows(fields: list[np.ndarray], values: np.ndarray, mask: np.ndarray) -> None:
    """Splits each masked row of `values` over that row of `fields`."""
    rows, offset = values[mask], 0
    for field in fields:
        size = math.prod(field.shape[1:])
        field[mask] = rows[:, offset : offset + size].reshape(len(rows), *field.shape[1:])
        offset += size


class _ModelView:
    """An `MjModel` whose float arrays are JAX arrays, so they have `.at` and are immutable."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._model, name)
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":
            return jnp.array(value, jnp.float32)
        return _ModelView(value) if name == "opt" else value


def _validate(
    argument: str, user_fn: Any, extra_arguments: tuple[Any, ...], owner: Any, names: list[str]
) -> tuple[SampleFn, dict[str, np.ndarray]]:
    if user_fn is None:
        return lambda _: {}, {}
    require_signature(argument, user_fn, "key", *["model"] * len(extra_arguments))
    sample_fn = functools.partial(_sample, argument, user_fn, extra_arguments, owner, names)
    keys = jax.random.split(jax.random.key(0), _CHECKED_SAMPLE_COUNT)
    trace_function(argument, sample_fn, keys[0])
    samples = jax.device_get(jax.jit(jax.vmap(sample_fn))(keys))
    for name, rows in samples.items():
        if not np.isfinite(rows).all():
            raise InputError(f"{argument} gave NaN or infinity for {name}.")
    return sample_fn, samples


def _sample(
    argument: str,
    user_fn: Callable[..., Any],
    extra_arguments: tuple[Any, ...],
    owner: Any,
    names: list[str],
    key: jax.Array,
) -> DataFields:
    values, result = user_fn(key, *extra_arguments), {}
    if not isinstance(values, Mapping):
        raise InputError(
            f"{argument} returned a {type(values).__name__}, expected a dict such as "
            f"{{{names[0]!r}: ...}}."
        )
    for name, value in values.items():
        if name not in names:
            raise InputError(f"{argument} cannot set {name!r}. It can set: {', '.join(names)}.")
        array, shape = jnp.asarray(value, jnp.float32), get_model_field(owner, name).shape
        if 0 in shape or [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
            raise InputError(
                f"{argument} gave {name} the shape {array.shape}, but the model's is {shape}."
                + _HINTS.get(name, "")
            )
        result[name] = array.reshape(shape)
    return result


def _make_rejection_error(error: Exception) -> RunError:
    return RunError(f"MuJoCo rejects a model that randomize gave: {error}")
