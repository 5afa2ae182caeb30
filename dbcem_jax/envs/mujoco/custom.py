"""A task made of the user's MuJoCo model and JAX functions."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import mujoco
import numpy as np

from dbcem_jax.config.run import DEFAULT_TIME_LIMIT
from dbcem_jax.envs.base import Env
from dbcem_jax.envs.mujoco.engine import READABLE_FIELDS, STATE_FIELDS, DataFields, Simulation
from dbcem_jax.envs.mujoco.models import ModelSource, load_model, select_keyframe
from dbcem_jax.envs.mujoco.randomization import SampleFn, make_randomize_fn, make_reset_fn
from dbcem_jax.envs.mujoco.task import MujocoEnv
from dbcem_jax.envs.observations import Observation
from dbcem_jax.envs.spaces import Box, Spaces
from dbcem_jax.envs.validation import (
    convert_metrics,
    convert_scalar,
    require_signature,
    trace_function,
)
from dbcem_jax.errors import InputError


class TaskFunctions(NamedTuple):
    observe: Callable[..., Any]
    reward: Callable[..., Any]
    terminated: Callable[..., Any]
    metrics: Callable[..., Any]
    reset: Callable[..., Any] | None
    randomize: Callable[..., Any] | None


class _Fields(dict[str, jax.Array]):
    def __missing__(self, name: str) -> jax.Array:
        raise InputError(f"a function reads {name!r}, which is not in fields. Add it there.")

    def __getattr__(self, name: str) -> Any:
        if name in self or name in READABLE_FIELDS:
            raise InputError(f"the fields are a dict. Write data[{name!r}] for data.{name}.")
        raise AttributeError(name)


class CustomTask(MujocoEnv):
    def __init__(
        self,
        simulation: Simulation,
        functions: TaskFunctions,
        sample_fns: tuple[SampleFn, SampleFn],
        reset_noise: float,
        engine: str,
    ) -> None:
        self._functions, self._sample_fns, self.reset_noise = functions, sample_fns, reset_noise
        super().__init__(simulation, engine)

    def describe_spaces(self, example: DataFields, actions: Box) -> Spaces:
        """Also validates the user's functions."""
        functions, action = self._functions, np.zeros(actions.shape, np.float32)
        require_signature("reward", functions.reward, "before", "action", "after")
        for name in ("observe", "terminated", "metrics"):
            require_signature(name, getattr(functions, name), "data")
        trace_function("reward", self.compute_reward, example, action, example)
        trace_function("terminated", self.is_terminated, example)
        self.metric_names = tuple(trace_function("metrics", self.compute_metrics, example))
        return Spaces.of(trace_function("observe", self.observe, example), actions)

    def observe(self, data: DataFields) -> Observation:
        return self._functions.observe(_Fields(data))

    def compute_reward(self, before: DataFields, action: jax.Array, after: DataFields) -> jax.Array:
        reward = self._functions.reward(_Fields(before), action, _Fields(after))
        return convert_scalar("the reward", reward, np.float32)

    def is_terminated(self, data: DataFields) -> jax.Array:
        return convert_scalar("terminated", self._functions.terminated(_Fields(data)), bool)

    def compute_metrics(self, data: DataFields) -> Mapping[str, Any]:
        return convert_metrics(self._functions.metrics(_Fields(data)))

    def sample_episode(self, key: jax.Array) -> tuple[DataFields, DataFields]:
        (reset_fn, randomize_fn), keys = self._sample_fns, jax.random.split(key, 3)
        return {**super().sample_episode(keys[0])[0], **reset_fn(keys[1])}, randomize_fn(keys[2])

    def get_user_code(self) -> Any:
        binary = np.empty(mujoco.mj_sizeModel(self.model), np.uint8)
        mujoco.mj_saveModel(self.model, None, binary)
        options = self.simulation.frame_skip, self.simulation.keyframe, self.reset_noise
        return tuple(self._functions), options, zlib.crc32(binary.data)


def from_mujoco(
    model: ModelSource,
    observe: Callable[[DataFields], Observation],
    reward: Callable[[DataFields, jax.Array, DataFields], Any],
    terminated: Callable[[DataFields], Any] = lambda _: False,
    *,
    fields: Sequence[str] = (),
    metrics: Callable[[DataFields], Mapping[str, Any]] = lambda _: {},
    reset: Callable[[jax.Array], Mapping[str, Any]] | None = None,
    randomize: Callable[[jax.Array, Any], Mapping[str, Any]] | None = None,
    keyframe: str | int | None = None,
    frame_skip: int = 1,
    reset_noise: float = 0.01,
    time_limit: int = DEFAULT_TIME_LIMIT,
    engine: str = "auto",
) -> Env:
    """Makes an environment of a MuJoCo model and a few `jax.numpy` functions.

    They read a dict of `MjData` fields, which all describe the same instant. It also has whatever
    `reset` and `randomize` set.

    Args:
        model: The path of an MJCF or URDF file, an `MjModel` or an `MjSpec`. An actuator needs a
            `ctrlrange`, unless it is a position actuator on a joint with a range.
        observe: Maps the fields to the observation. Only critics read a dict's "privileged_state".
        reward: Maps the fields before a step, the action and the fields after it to the reward.
        terminated: Maps the fields to whether the episode ends.
        fields: The fields that they read, beside "qpos" and "qvel".
        metrics: Maps the fields to a dict of numbers, such as "is_success". Their values at the
            end of each episode are logged.
        reset: Maps a PRNG key to an episode's first values of `MjData` fields, by name.
        randomize: Maps a PRNG key and the model to an episode's values of `MjModel` fields.
        keyframe: The name or index of the state that episodes start from. By default "home", if
            the model has it.
        frame_skip: Physics steps per action.
        reset_noise: The half-width of the uniform noise on the initial `qpos` and `qvel`, unless
            `reset` sets them.
        time_limit: Steps after which an episode is truncated.
        engine: "auto", "mujoco", "mjx" or "warp".

    Returns:
        The environment.
    """
    if isinstance(fields, str):
        raise InputError(f"fields must be a list of names, such as [{fields!r}].")
    if not isinstance(frame_skip, int | np.integer) or frame_skip < 1:
        raise InputError(f"frame_skip must be a whole number from 1, not {frame_skip!r}.")
    loaded = load_model(model)
    if "energy" in fields:
        loaded.opt.enableflags |= mujoco.mjtEnableBit.mjENBL_ENERGY
    keyframe = select_keyframe(loaded, keyframe)
    reset_fn, reset_fields = make_reset_fn(reset, loaded)
    randomize_fn, randomized_fields = make_randomize_fn(randomize, loaded)
    reset_fields = tuple(sorted({"qpos", "qvel", *reset_fields}))
    names = tuple(n for n in dict.fromkeys([*reset_fields, *fields]) if n not in randomized_fields)
    needs_refresh = not STATE_FIELDS.issuperset(names)
    task = CustomTask(
        Simulation(
            loaded, frame_skip, names, keyframe, needs_refresh, reset_fields, randomized_fields
        ),
        TaskFunctions(observe, reward, terminated, metrics, reset, randomize),
        (reset_fn, randomize_fn),
        reset_noise,
        engine,
    )
    return task.replace_time_limit(time_limit)
