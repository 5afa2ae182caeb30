"""Physics by MJX, wholly on the device."""

import copy
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import optax

from dbcem_jax.envs.mujoco import engine
from dbcem_jax.envs.mujoco.engine import DataFields, PhysicsState, Simulation, trace_physics
from dbcem_jax.envs.mujoco.randomization import ModelConstants, get_model_field
from dbcem_jax.errors import InputError

with trace_physics():
    from mujoco import mjx

_CARRIED_FIELDS = ("time", "qpos", "qvel", "act", "qacc_warmstart")
# A batch iterates until its slowest member converges, so the worst case sets the cost.
MAX_SOLVER_ITERATIONS, MAX_LINE_SEARCH_ITERATIONS = 4, 6


class MjxEngine:
    """MJX's JAX implementation. `WarpEngine` overrides what differs."""

    name = "mjx"

    @trace_physics()
    def __init__(self, simulation: Simulation) -> None:
        self.simulation, self._initial = simulation, simulation.make_data()
        model = _prepare_model(simulation)
        missing = sorted(set(simulation.fields) - engine.MJX_FIELDS)
        missing += ["plugins"] * bool(model.nplugin) + ["delays"] * bool(model.nhistory)
        try:
            if missing := missing + self.find_unsupported_features():
                raise NotImplementedError(f"it lacks {', '.join(missing)}")
            self._model = self.put_model(model)
            self._data = self.get_initial_data(1)
        except NotImplementedError as error:
            others = "mujoco or warp" if self.name == "mjx" and not missing else "mujoco"
            raise InputError(
                f"engine {self.name} cannot simulate this model: {str(error).rstrip('.')}. "
                f"Use engine {others}."
            ) from error
        self._constants = ModelConstants(simulation.model, simulation.randomized_fields)

    @trace_physics()
    def reset(
        self,
        state: PhysicsState | None,
        initial: DataFields,
        model_values: DataFields,
        mask: jax.Array,
    ) -> PhysicsState:
        constants = self._constants.compute(model_values, mask | (state is None))
        result = self.run(self._reset, initial, {**model_values, **constants})
        return result if state is None else optax.tree.where(mask, result, state)

    @trace_physics()
    def step(self, state: PhysicsState, control: jax.Array, mask: jax.Array) -> PhysicsState:
        return self.run(self._step, state, control)

    def put_model(self, model: mujoco.MjModel) -> Any:
        self._host_model = _limit_solver(model)
        return mjx.put_model(self._host_model, impl="jax")

    def make_data(self, env_count: int) -> Any:
        return mjx.make_data(self._host_model, impl="jax")

    def get_initial_data(self, env_count: int) -> Any:
        values = {name: getattr(self._initial, name) for name in engine.STATE_FIELDS}
        return _replace_fields(self.make_data(env_count), values)

    def run(self, physics_fn: Callable[..., Any], *arguments: Any) -> Any:
        return physics_fn(self._data, *arguments)

    def finish_step(self, model: Any, data: Any) -> Any:
        if engine.POST_CONSTRAINT_FIELDS.intersection(self.simulation.fields):
            data = mjx.rne_postconstraint(model, data)
        if engine.SUBTREE_VELOCITY_FIELDS.intersection(self.simulation.fields):
            data = mjx.subtree_vel(model, data)
        return data

    def find_unsupported_features(self) -> list[str]:
        """Those that it would ignore without an error."""
        model, fields = self.simulation.model, self.simulation.fields
        force_sensors = [mujoco.mjtSensor.mjSENS_FORCE.value, mujoco.mjtSensor.mjSENS_TORQUE.value]
        senses_forces = "sensordata" in fields and np.isin(model.sensor_type, force_sensors)
        reads_forces = np.any(senses_forces) or {"cfrc_ext", "cfrc_int"} & set(fields)
        has_spatial_tendons = np.any(model.wrap_type != mujoco.mjtWrap.mjWRAP_JOINT.value)
        return ["the forces of spatial tendons on bodies"] * bool(
            reads_forces and has_spatial_tendons
        )

    def _get_episode_model(self, model_values: DataFields) -> Any:
        model = _replace_fields(self._model, model_values)
        if "dof_frictionloss" not in model_values:
            return model
        # With a loss of exactly 0, MJX's friction constraint would lock the joint.
        return model.replace(dof_frictionloss=jnp.maximum(model.dof_frictionloss, 1e-9))

    def _reset(self, defaults: Any, initial: DataFields, model_values: DataFields) -> PhysicsState:
        model = self._get_episode_model(model_values)
        # The compiler drops whatever no field needs, the solver included.
        data = mjx.forward(model, _replace_fields(defaults, initial))
        data = self.finish_step(model, data) if self.simulation.refreshes_fields else data
        return self._read_state(data.replace(qacc_warmstart=defaults.qacc_warmstart), model_values)

    def _step(self, defaults: Any, state: PhysicsState, control: jax.Array) -> PhysicsState:
        model_values = state.model_values
        model = self._get_episode_model(model_values)

        def run_stage(stage_fn: Callable[..., Any], state: PhysicsState) -> PhysicsState:
            data = _replace_fields(defaults, {**state.engine_state, "ctrl": control})
            return self._read_state(self.finish_step(model, stage_fn(model, data)), model_values)

        state = jax.lax.scan(
            lambda state, _: (run_stage(mjx.step, state), None),
            state,
            length=self.simulation.frame_skip,
        )[0]
        if not self.simulation.refreshes_fields:
            return state
        return state.replace(fields=run_stage(mjx.forward, state).fields)

    def _read_state(self, data: Any, model_values: DataFields) -> PhysicsState:
        # MJX has matrices as (3, 3), where MuJoCo has 9 values.
        shapes = {name: np.shape(getattr(self._initial, name)) for name in self.simulation.fields}
        carried = (*_CARRIED_FIELDS, *self.simulation.reset_fields)
        return PhysicsState(
            {name: get_mjx_field(data, name) for name in carried},
            {n: get_mjx_field(data, n).astype(jnp.float32).reshape(s) for n, s in shapes.items()},
            model_values,
        )


def get_mjx_field(data: Any, name: str) -> jax.Array:
    """MJX keeps the fields that not all of its backends have under the private `_impl`."""
    return getattr(data._impl if hasattr(data._impl, name) else data, name)


def _replace_fields(owner: Any, values: DataFields) -> Any:
    """In the shapes and dtypes of `owner`, an MJX model or data."""
    old = {name: get_model_field(owner, name) for name in values}
    return owner.tree_replace(
        {name: jnp.asarray(values[name], a.dtype).reshape(a.shape) for name, a in old.items()}
    )


def _prepare_model(simulation: Simulation) -> mujoco.MjModel:
    model = copy.copy(simulation.model)
    if model.opt.solver == mujoco.mjtSolver.mjSOL_PGS:  # MJX has no PGS.
        model.opt.solver = mujoco.mjtSolver.mjSOL_NEWTON
        model.opt.iterations = mujoco.MjOption().iterations
    if "dof_frictionloss" in simulation.randomized_fields:
        model.dof_frictionloss = 1  # MJX allocates a constraint only where it is positive.
    return model


def _limit_solver(model: mujoco.MjModel) -> mujoco.MjModel:
    # Only Newton's method converges this soon. Limits that the model sets itself stay.
    defaults = mujoco.MjOption()
    if model.opt.solver == mujoco.mjtSolver.mjSOL_NEWTON:
        if model.opt.iterations == defaults.iterations:
            model.opt.iterations = MAX_SOLVER_ITERATIONS
        if model.opt.ls_iterations == defaults.ls_iterations:
            model.opt.ls_iterations = MAX_LINE_SEARCH_ITERATIONS
    return model
