"""A task, written once in `jax.numpy`, on any physics engine."""

import abc
import contextlib
from collections.abc import Mapping
from typing import Any, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np

from dbcem_jax.config.run import ENGINE_NAMES
from dbcem_jax.envs.base import ActionFn, Env, Rendering, Timestep
from dbcem_jax.envs.mujoco.batch_engine import BatchEngine
from dbcem_jax.envs.mujoco.engine import (
    READABLE_FIELDS,
    DataFields,
    Engine,
    PhysicsState,
    Simulation,
)
from dbcem_jax.envs.mujoco.engine_selection import is_mjx_faster
from dbcem_jax.envs.mujoco.models import get_action_bounds
from dbcem_jax.envs.mujoco.randomization import get_model_field
from dbcem_jax.envs.mujoco.rendering import render_mujoco_episode
from dbcem_jax.envs.observations import Observation
from dbcem_jax.envs.spaces import Box, Spaces
from dbcem_jax.errors import InputError, make_unknown_name_error
from dbcem_jax.jax_utils.cores import get_core_count


class MujocoEnv(Env):
    """A subclass computes the observation, reward and termination from fields of `MjData`."""

    reset_noise: float = 0.01

    def __init__(self, simulation: Simulation, engine: str = "auto") -> None:
        self.simulation, self.model = simulation, simulation.model
        self.dt: float = self.model.opt.timestep * simulation.frame_skip
        data = simulation.make_data()
        for field in set(simulation.fields) - READABLE_FIELDS:
            error = make_unknown_name_error("readable field", field, sorted(READABLE_FIELDS))
            reason = "MjData has it, but it varies in size or no step computes it: "
            raise InputError(reason * hasattr(data, field) + str(error))
        self._initial_qpos, self._initial_qvel = np.float32(data.qpos), np.float32(data.qvel)
        fields: Any = {name: np.float32(getattr(data, name)) for name in simulation.fields}
        for name in simulation.randomized_fields:
            fields[name] = np.float32(get_model_field(self.model, name))
        self.spaces = self.describe_spaces(fields, get_action_bounds(self.model))
        self._num_threads = get_core_count()
        self._set_engine(engine)

    def describe_spaces(self, example: DataFields, actions: Box) -> Spaces:
        self.metric_names = ()
        return Spaces.of(jax.eval_shape(self.observe, example), actions)

    @abc.abstractmethod
    def observe(self, data: DataFields) -> Observation: ...

    @abc.abstractmethod
    def compute_reward(
        self, before: DataFields, action: jax.Array, after: DataFields
    ) -> jax.Array: ...

    def is_terminated(self, data: DataFields) -> jax.Array:
        return jnp.array(False)

    def compute_metrics(self, data: DataFields) -> Mapping[str, Any]:
        return {}

    def sample_episode(self, key: jax.Array) -> tuple[DataFields, DataFields]:
        """The values of the simulation's `reset_fields`, and of its `randomized_fields`."""
        position_key, velocity_key = jax.random.split(key)
        qpos = self._initial_qpos + self._sample_uniform_noise(position_key, self.model.nq)
        qvel = self._initial_qvel + self.sample_velocity_noise(velocity_key)
        return {"qpos": jnp.asarray(qpos), "qvel": jnp.asarray(qvel)}, {}

    def sample_velocity_noise(self, key: jax.Array) -> jax.Array:
        return self._sample_uniform_noise(key, self.model.nv)

    def reset_env(self, key: jax.Array) -> tuple[PhysicsState, Observation]:
        return self.reset_env_where(jnp.array(True), None, key)

    def reset_env_where(
        self, mask: jax.Array, state: PhysicsState | None, key: jax.Array
    ) -> tuple[PhysicsState, Observation]:
        state = self.physics.reset(state, *self.sample_episode(key), mask)
        return state, self.observe(state.readable_fields)

    def step_env(
        self, state: PhysicsState, action: jax.Array, active: jax.Array
    ) -> tuple[PhysicsState, Timestep]:
        chex.assert_shape(action, (self.model.nu,))
        action = action.astype(jnp.float32)
        physics = self.physics.step(state, action, active)
        after = physics.readable_fields
        return physics, Timestep(
            self.observe(after),
            self.compute_reward(state.readable_fields, action, after),
            self.is_terminated(after),
            jnp.array(False),
            self.compute_metrics(after),
        )

    def render_episode(self, action_fn: ActionFn, camera: str | None) -> Rendering:
        initial, simulation = self.simulation.make_data(), self.simulation

        def get_pose(state: PhysicsState) -> DataFields:
            names = ("qpos", "mocap_pos", "mocap_quat")
            return {name: state.fields.get(name, getattr(initial, name)) for name in names}

        def get_model_values(state: PhysicsState) -> DataFields:
            return {name: state.model_values[name] for name in simulation.randomized_fields}

        render_fns = render_mujoco_episode(
            self, action_fn, self.model, get_pose, camera, get_model_values
        )
        return Rendering(self.dt, render_fns)

    @property
    def runs_on_host(self) -> bool:
        return self.engine == "mujoco"

    @property
    def evaluates_on_host(self) -> bool:
        return True

    @property
    def needs_large_batch(self) -> bool:
        return not self.runs_on_host

    def with_engine(self, engine: str) -> Self:
        env = self.replace()
        env._set_engine(engine)
        return env

    def with_num_threads(self, num_threads: int) -> Self:
        if not self.runs_on_host:
            return self
        return self.replace(_num_threads=num_threads).with_engine("mujoco")

    def with_fastest_engine(self, step_count: int, num_envs: int | None) -> Self:
        if self._is_engine_auto and is_mjx_faster(self.simulation, step_count, num_envs):
            with contextlib.suppress(InputError):  # MJX lacks a feature of the model.
                return self.with_engine("mjx")
        return self

    def with_stored_engine(self, engine: str) -> Self:
        return self.with_engine(engine) if self._is_engine_auto else self

    def get_evaluation_env(self) -> Env:
        # MJX needs milliseconds a step for any batch, and the C engine is the reference physics.
        return self.with_engine("mujoco")

    def _set_engine(self, engine: str) -> None:
        if engine not in ENGINE_NAMES:
            raise make_unknown_name_error("engine", engine, ENGINE_NAMES)
        self.physics: Engine
        if engine == "mjx":
            from dbcem_jax.envs.mujoco.mjx_engine import MjxEngine

            self.physics = MjxEngine(self.simulation)
        elif engine == "warp":
            from dbcem_jax.envs.mujoco.warp_engine import WarpEngine

            self.physics = WarpEngine(self.simulation)
        else:
            self.physics = BatchEngine(self.simulation, self._num_threads)
        # `auto` is the C engine until a run's budget shows that MJX is faster.
        self._is_engine_auto = engine == "auto"
        self.engine = "mujoco" if engine == "auto" else engine

    def _sample_uniform_noise(self, key: jax.Array, size: int) -> jax.Array:
        return jax.random.uniform(key, (size,), jnp.float32, -self.reset_noise, self.reset_noise)
