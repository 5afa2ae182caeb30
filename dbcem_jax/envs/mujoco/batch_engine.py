"""Physics by MuJoCo's C library: one `mujoco.batch` call steps a whole batch on a thread pool.

The whole float64 state travels in the JAX arrays, as pairs of uint32. So the engine is a pure
function, and `vmap`, checkpoints and exact resumes need nothing special.
"""

import collections
import concurrent.futures
import contextlib
import copy
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import mujoco
import mujoco.batch
import numpy as np
import optax

from dbcem_jax.envs.mujoco.engine import (
    POST_CONSTRAINT_FIELDS,
    SUBTREE_VELOCITY_FIELDS,
    DataFields,
    PhysicsState,
    Simulation,
)
from dbcem_jax.envs.mujoco.randomization import BatchModels, write_flat_rows
from dbcem_jax.errors import InputError, RunError
from dbcem_jax.jax_utils.host_callback import call_host
from dbcem_jax.jax_utils.tree import ravel_tree

_STATE = int(mujoco.mjtState.mjSTATE_INTEGRATION)
_INSTABILITIES = slice(
    int(mujoco.mjtWarning.mjWARN_BADQPOS), int(mujoco.mjtWarning.mjWARN_BADCTRL) + 1
)
_OVERFLOWS = slice(
    int(mujoco.mjtWarning.mjWARN_CONTACTFULL), int(mujoco.mjtWarning.mjWARN_CNSTRFULL) + 1
)


class _Batch:
    """A fixed number of simulations, for one caller at a time. Both methods work in place."""

    def __init__(self, engine: "BatchEngine", count: int) -> None:
        self._simulation = simulation = engine.simulation
        self._batch = mujoco.batch.Batch(simulation.model, count, min(engine.num_threads, count))
        self.models = BatchModels(self._batch, simulation.randomized_fields)
        self._controls = self._batch.bind("ctrl")
        self._reset_fields = [self._batch.bind(name) for name in simulation.reset_fields]
        self._fields = [self._batch.bind(name) for name in simulation.fields]
        stages = mujoco.mjtStage
        self._final_stage = (
            stages.mjSTAGE_ACC if simulation.refreshes_fields else stages.mjSTAGE_NONE
        )

    def reset(
        self, states: np.ndarray, fields: np.ndarray, mask: np.ndarray, initial: np.ndarray
    ) -> None:
        keyframe = self._simulation.keyframe
        self._batch.reset(mask, keyframe=keyframe, stage=mujoco.mjtStage.mjSTAGE_NONE)
        write_flat_rows(self._reset_fields, initial, mask)
        with contextlib.suppress(mujoco.batch.SimulationError):
            self._batch.forward(mask)
        self._read_results(states, fields, mask)

    def step(
        self, states: np.ndarray, fields: np.ndarray, mask: np.ndarray, controls: np.ndarray
    ) -> None:
        self._batch.state[:], self._controls[:] = states, controls
        with contextlib.suppress(mujoco.batch.SimulationError):
            self._batch.step(mask, self._simulation.frame_skip, stage=self._final_stage)
        self._read_results(states, fields, mask)

    def _read_results(self, states: np.ndarray, fields: np.ndarray, mask: np.ndarray) -> None:
        np.copyto(states, self._batch.state, where=mask[:, None])
        np.concatenate([field.reshape(len(mask), -1) for field in self._fields], 1, out=fields)
        warning_counts, has_failed = self._batch.warning[:, :, 1], self._batch.status != 0
        if warning_counts.any() or has_failed.any():
            errors = [self._batch.error(row) for row in np.flatnonzero(has_failed & mask).tolist()]
            if warning_counts[:, _OVERFLOWS].any() or any(map(_is_overflow, errors)):
                raise _make_overflow_error(self._simulation)
            # After an instability MuJoCo resets the simulation, so its values are finite but wrong.
            fields[warning_counts[:, _INSTABILITIES].any(axis=1) | has_failed] = np.nan
            warning_counts[:] = 0
        fields[~mask] = 0


class _RowwiseBatch(_Batch):
    """For the fields that `mujoco.batch` cannot compute after a step.

    It steps row by row on Python threads, which run in parallel because MuJoCo releases the GIL.
    """

    def __init__(self, engine: "BatchEngine", count: int) -> None:
        super().__init__(engine, count)
        self._data = [self._simulation.make_data() for _ in range(min(engine.num_threads, count))]
        model, is_randomized = self._simulation.model, bool(self._simulation.randomized_fields)
        self._thread_models = [copy.copy(model) if is_randomized else model for _ in self._data]
        self._executor = concurrent.futures.ThreadPoolExecutor(len(self._data))

    def reset(
        self, states: np.ndarray, fields: np.ndarray, mask: np.ndarray, initial: np.ndarray
    ) -> None:
        super().reset(states, fields, mask, initial)
        if self._simulation.refreshes_fields:
            self._run_rows(states, fields, mask, None)

    def step(
        self, states: np.ndarray, fields: np.ndarray, mask: np.ndarray, controls: np.ndarray
    ) -> None:
        self._run_rows(states, fields, mask, controls)

    def _run_rows(
        self, states: np.ndarray, fields: np.ndarray, mask: np.ndarray, controls: np.ndarray | None
    ) -> None:
        simulation = self._simulation
        rows = iter(np.flatnonzero(mask).tolist())
        needs_subtree_velocity = SUBTREE_VELOCITY_FIELDS.intersection(simulation.fields)

        def run_thread(model: mujoco.MjModel, data: mujoco.MjData) -> None:
            control, warning_counts = data.ctrl, data.warning.number
            for row in rows:
                if simulation.randomized_fields:
                    self._batch.get_model(row, model)
                mujoco.mj_setState(model, data, states[row], _STATE)
                if controls is not None:
                    control[:] = controls[row]
                    mujoco.mj_step(model, data, simulation.frame_skip)
                    mujoco.mj_getState(model, data, states[row], _STATE)
                if simulation.refreshes_fields:
                    mujoco.mj_forward(model, data)
                mujoco.mj_rnePostConstraint(model, data)
                if needs_subtree_velocity:
                    mujoco.mj_subtreeVel(model, data)
                values = [getattr(data, name) for name in simulation.fields]
                np.concatenate(values, axis=None, out=fields[row])
                if np.count_nonzero(warning_counts):
                    if warning_counts[_OVERFLOWS].any():
                        raise _make_overflow_error(simulation)
                    if warning_counts[_INSTABILITIES].any():
                        fields[row] = np.nan
                    warning_counts[:] = 0

        fields[:] = 0
        first, *others = zip(self._thread_models, self._data, strict=True)
        futures = [self._executor.submit(run_thread, *pair) for pair in others]
        try:
            run_thread(*first)
            for future in futures:
                future.result()
        except mujoco.FatalError as error:
            if _is_overflow(error):
                raise _make_overflow_error(simulation) from error
            raise
        finally:  # The other threads write into buffers that XLA frees after this call.
            concurrent.futures.wait(futures)


def _is_overflow(message: object) -> bool:
    return any(phrase in str(message) for phrase in ("stack overflow", "arena", "out of memory"))


def _make_overflow_error(simulation: Simulation) -> RunError:
    return RunError(
        f"the model's contacts overflow its arena of {simulation.model.narena:,} bytes, so MuJoCo "
        'would drop some. Raise it in the model, as with <size memory="64M"/>.'
    )


class BatchEngine:
    """Its methods take one environment. Under `vmap`, the whole batch is one host call."""

    def __init__(self, simulation: Simulation, num_threads: int) -> None:
        self.simulation, self.num_threads = simulation, num_threads
        try:
            batch = mujoco.batch.Batch(simulation.model, 1, 1)
            self.field_shapes = {name: batch.bind(name).shape[1:] for name in simulation.fields}
        except ValueError as error:
            raise InputError(f"mujoco.batch cannot simulate this model: {error}") from error
        self._word_count = 2 * batch.nstate
        is_rowwise = (POST_CONSTRAINT_FIELDS | SUBTREE_VELOCITY_FIELDS) & set(simulation.fields)
        self._batch_type = _RowwiseBatch if is_rowwise else _Batch
        # By batch size. Several threads may be stepping at once.
        self._idle: dict[int, list[_Batch]] = collections.defaultdict(list)

    def reset(
        self,
        state: PhysicsState | None,
        initial: DataFields,
        model_values: DataFields,
        mask: jax.Array,
    ) -> PhysicsState:
        words = jnp.zeros(self._word_count, jnp.uint32) if state is None else state.engine_state
        result = self._call(self._batch_type.reset, words, mask, ravel_tree(initial), model_values)
        if state is None:
            return result
        # The callback has kept the other rows' words.
        return optax.tree.where(mask, result, state.replace(engine_state=result.engine_state))

    def step(self, state: PhysicsState, control: jax.Array, mask: jax.Array) -> PhysicsState:
        method = self._batch_type.step
        return self._call(method, state.engine_state, mask, control, state.model_values)

    def _call(
        self,
        method: Callable[..., None],
        words: jax.Array,
        mask: jax.Array,
        inputs: jax.Array,
        model_values: DataFields,
    ) -> PhysicsState:
        def run_batch(
            new_words: np.ndarray,
            fields: np.ndarray,
            words: np.ndarray,
            mask: np.ndarray,
            inputs: np.ndarray,
            model_rows: np.ndarray | None = None,
        ) -> None:
            idle = self._idle[len(mask)]
            try:
                batch = idle.pop()
            except IndexError:
                batch = self._batch_type(self, len(mask))
            if model_rows is not None:
                batch.models.update(model_rows, mask[:, 0])
            new_words[:] = words
            method(batch, new_words.view(np.float64), fields, mask[:, 0], inputs)
            idle.append(batch)

        ends = np.cumsum([math.prod(shape) for shape in self.field_shapes.values()])
        results = [
            jax.ShapeDtypeStruct(words.shape, jnp.uint32),
            jax.ShapeDtypeStruct((ends[-1],), jnp.float32),
        ]
        model_row = [ravel_tree(model_values)] if model_values else []
        words, flat = call_host(run_batch, results, words, mask[None], inputs, *model_row)
        parts = zip(self.field_shapes.items(), jnp.split(flat, ends[:-1]), strict=True)
        fields = {name: part.reshape(shape) for (name, shape), part in parts}
        return PhysicsState(words, fields, model_values)
