"""Gymnasium environments, stepped on the host from inside the compiled loop.

Such an environment keeps its own state. The JAX state holds the episode's seed and its actions so
far, which identify a copy of the environment. If no copy is at that point, as after a resume, the
actions are replayed from the seeded reset. That keeps `step` pure.
"""

import contextlib
import threading
import zlib
from collections.abc import Callable, Iterator
from typing import Any, Literal, Self

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from dbcem_jax.envs.adapters.gymnasium_inspection import (
    GymEnv,
    find_metric_names,
    get_time_limit,
    infer_time_limit,
    set_time_limit,
)
from dbcem_jax.envs.adapters.gymnasium_pool import EnvPool, Factory, Request, WorkerCount
from dbcem_jax.envs.adapters.gymnasium_registry import get_factory
from dbcem_jax.envs.adapters.gymnasium_spaces import convert_spaces
from dbcem_jax.envs.base import ActionFn, Env, Rendering, Timestep
from dbcem_jax.envs.observations import Observation
from dbcem_jax.envs.spaces import Box, Discrete
from dbcem_jax.errors import InputError
from dbcem_jax.jax_utils.code_digest import compute_digest
from dbcem_jax.jax_utils.host_callback import call_host

# Past this many unfinished episodes, the least recently used one releases its copy.
MAX_ACTIVE_EPISODES = 4096

Handle = tuple[int, ...]
"""The seed, the step count, a checksum of the actions, and 1 if the episode has ended."""


class GymnasiumState(struct.PyTreeNode):
    episode_handle: jax.Array
    actions: jax.Array
    """Since the reset, concatenated."""


class GymnasiumEnv(Env):
    def __init__(
        self,
        factory: Factory,
        num_workers: WorkerCount = 0,
        time_limit: int | None = None,
        is_thread_safe: bool = False,
        is_replayable: bool = True,
    ) -> None:
        """Without `is_replayable`, no actions are kept, so only the newest state can step."""

        def read_copy(env: GymEnv) -> None:
            self._action_dtype, self._own_time_limit = env.action_space.dtype, get_time_limit(env)
            self.spaces, self._example = convert_spaces(env.observation_space, env.action_space)
            dt = getattr(env.unwrapped, "dt", None)
            self.dt = float(dt) if isinstance(dt, float) else None
            self.is_time_limit_inferred = not (time_limit or self._own_time_limit)
            self.time_limit = time_limit or self._own_time_limit or infer_time_limit(env)
            self.metric_names = find_metric_names(env) if is_replayable else ()

        # Taken first, because stepping may change the counters and logs that the factory reaches.
        self._factory, self._digest = factory, compute_digest(factory)
        self.is_thread_safe, self._is_replayable = is_thread_safe, is_replayable
        self.pool = EnvPool(factory, time_limit, is_thread_safe)
        self.pool.inspect(read_copy, num_workers)
        self.num_workers = self.pool.num_workers
        self._active_episodes: dict[Handle, list[int]] = {}
        """The indices in `pool` of the copies that are at each point."""
        # Seeds may run on several threads, and users' environments need not be thread-safe.
        self._table_lock = threading.Lock()
        self._step_lock = contextlib.nullcontext() if is_thread_safe else threading.Lock()

    @property
    def runs_on_host(self) -> bool:
        return True

    def replace_time_limit(self, time_limit: int) -> Self:
        env = super().replace_time_limit(time_limit)
        if env.time_limit <= (self._own_time_limit or env.time_limit):
            return env
        # The copies' own `TimeLimit` wrappers must be raised too.
        return type(self)(self._factory, self.num_workers, env.time_limit).replace(
            name=self.name, _digest=self._digest
        )

    def close(self) -> None:
        with self._step_lock, self._table_lock:
            while self._active_episodes:
                for index in self._active_episodes.popitem()[1]:
                    self.pool.release(index)
            self.pool.close()

    def get_user_code(self) -> Any:
        return self._digest

    def render_episode(self, action_fn: ActionFn, camera: str | None) -> Rendering:
        env = self._factory()
        set_time_limit(env, self.time_limit)
        if "rgb_array" not in env.metadata.get("render_modes", ()):
            return super().render_episode(action_fn, camera)
        if camera is not None:
            raise InputError("a Gymnasium environment picks its own camera. Leave camera out.")
        env.unwrapped.render_mode = "rgb_array"

        def render() -> Any:
            try:
                return env.render()
            except gymnasium.error.DependencyNotInstalled as error:
                raise InputError(str(error)) from error

        def run_episode() -> Iterator[Callable[[], np.ndarray]]:
            with env:
                observation, _ = env.reset(seed=0)
                for _step in range(self.time_limit):
                    yield render
                    observation, _, *ends, _ = env.step(np.asarray(action_fn(observation))[()])
                    if any(ends):
                        return

        return Rendering(1 / env.metadata.get("render_fps", 30), run_episode())

    def reset_env(self, key: jax.Array) -> tuple[GymnasiumState, Observation]:
        action_size = self.spaces.actions.size if isinstance(self.spaces.actions, Box) else 1
        row_count = self.time_limit if self._is_replayable else 1
        ended = GymnasiumState(
            jnp.ones(4, jnp.uint32), jnp.zeros(row_count * action_size, jnp.float32)
        )
        return self.reset_env_where(jnp.array(True), ended, key)

    def reset_env_where(
        self, mask: jax.Array, state: GymnasiumState, key: jax.Array
    ) -> tuple[GymnasiumState, Observation]:
        seed = jax.random.bits(key, (1,), jnp.uint32)
        state, timestep = self._call(self._reset_rows, state, mask, seed)
        return state, timestep.observation

    def step_env(
        self, state: GymnasiumState, action: jax.Array, active: jax.Array
    ) -> tuple[GymnasiumState, Timestep]:
        action = action.ravel().astype(jnp.float32)
        offset = state.episode_handle[1].astype(jnp.int32) * len(action)
        actions = jax.lax.dynamic_update_slice(state.actions, action, (offset,))
        return self._call(self._step_rows, state.replace(actions=actions), active, action, actions)

    def _call(
        self,
        callback_fn: Callable[..., None],
        state: GymnasiumState,
        mask: jax.Array,
        *inputs: jax.Array,
    ) -> tuple[GymnasiumState, Timestep]:
        def run_rows(
            new_handles: np.ndarray,
            outcomes: np.ndarray,
            handles: np.ndarray,
            mask: np.ndarray,
            *inputs: np.ndarray,
        ) -> None:
            new_handles[:], outcomes[:] = handles, 0
            with self._step_lock:
                callback_fn(np.flatnonzero(mask).tolist(), new_handles, outcomes, *inputs)

        end = 3 + sum(map(np.size, jax.tree.leaves(self._example)))
        results = [
            jax.ShapeDtypeStruct((4,), jnp.uint32),
            jax.ShapeDtypeStruct((end + len(self.metric_names),), jnp.float32),
        ]
        handle, outcome = call_host(run_rows, results, state.episode_handle, mask[None], *inputs)
        metrics = dict(zip(self.metric_names, outcome[end:], strict=True))
        observation, (terminated, truncated) = self._unflatten(outcome[3:end]), outcome[1:3] > 0
        timestep = Timestep(observation, outcome[0], terminated, truncated, metrics)
        return state.replace(episode_handle=handle), timestep

    def _reset_rows(
        self, rows: list[int], handles: np.ndarray, outcomes: np.ndarray, seeds: np.ndarray
    ) -> None:
        requests = []
        for row in rows:
            # An episode that the caller truncated still holds its copy.
            index = self._pop_copy(tuple(handles[row].tolist()))
            seed = int(seeds[row, 0])
            requests.append(Request(self._acquire_copy() if index is None else index, seed, ()))
            handles[row] = seed, 0, 0, 0
        self.pool.run(requests, [outcomes[row] for row in rows], self.metric_names)
        for row, request in zip(rows, requests, strict=True):
            self._push_copy(tuple(handles[row].tolist()), request.index)

    def _step_rows(
        self,
        rows: list[int],
        handles: np.ndarray,
        outcomes: np.ndarray,
        actions: np.ndarray,
        action_histories: np.ndarray,
    ) -> None:
        requests, old_handles = [], handles.tolist()
        env_actions = self._convert_actions(actions)
        for row in rows:
            seed, step_count, _, has_ended = old_handles[row]
            index = self._pop_copy(tuple(old_handles[row]))
            if index is not None:
                requests.append(Request(index, None, (env_actions[row],)))
            elif has_ended or (step_count and not self._is_replayable):
                raise InputError(
                    "this episode has ended, or this is not its newest state. Call env.reset."
                )
            else:
                history = action_histories[row].reshape(-1, actions.shape[1])[: step_count + 1]
                requests.append(Request(self._acquire_copy(), seed, self._convert_actions(history)))
        self.pool.run(requests, [outcomes[row] for row in rows], self.metric_names)
        is_finite = np.isfinite(outcomes[:, : outcomes.shape[1] - len(self.metric_names)])
        done = (outcomes[:, 1:3].any(axis=1) | ~is_finite.all(axis=1)).tolist()
        for row, request in zip(rows, requests, strict=True):
            seed, step_count, checksum, _ = old_handles[row]
            has_ended = done[row] or step_count + 1 >= self.time_limit
            handle = seed, step_count + 1, zlib.crc32(actions[row].data, checksum), int(has_ended)
            handles[row] = handle
            if has_ended:
                self.pool.release(request.index)
            else:
                self._push_copy(handle, request.index)

    def _convert_actions(self, rows: np.ndarray) -> list[Any]:
        if isinstance(self.spaces.actions, Discrete):
            return rows[:, 0].astype(int).tolist()
        actions = rows.astype(self._action_dtype).reshape(-1, *self.spaces.actions.shape)
        return [actions[row, ...] for row in range(len(rows))]

    def _push_copy(self, handle: Handle, index: int) -> None:
        with self._table_lock:
            self._active_episodes.setdefault(handle, []).append(index)

    def _pop_copy(self, handle: Handle) -> int | None:
        with self._table_lock:
            indices = self._active_episodes.pop(handle, None)
            if indices and indices[1:]:  # A sweep has several episodes at the same point.
                self._active_episodes[handle] = indices[1:]
        return indices[0] if indices else None

    def _acquire_copy(self) -> int:
        with self._table_lock:
            if len(self._active_episodes) > MAX_ACTIVE_EPISODES:
                for index in self._active_episodes.pop(next(iter(self._active_episodes))):
                    self.pool.release(index)
        return self.pool.acquire()

    def _unflatten(self, flat: jax.Array) -> Observation:
        examples, structure = jax.tree.flatten(self._example)
        parts = jnp.split(flat, np.cumsum([example.size for example in examples])[:-1])
        return jax.tree.unflatten(structure, map(jnp.reshape, parts, map(np.shape, examples)))


def from_gymnasium(factory: Factory, num_workers: int | Literal["auto"] = 0) -> Env:
    """Adapts a Gymnasium environment.

    Args:
        factory: Makes a new environment. It is called once for each parallel episode.
        num_workers: Processes that step the copies. With 0 they stay in this process. "auto"
            times a few steps, and uses processes if that is faster and `factory` can be pickled.

    Returns:
        The environment. Its results do not depend on `num_workers`.
    """
    if not callable(factory):
        raise InputError(
            "from_gymnasium needs a function that makes the environment, "
            "such as lambda: gymnasium.make('Pendulum-v1')."
        )
    if num_workers != "auto" and (type(num_workers) is not int or num_workers < 0):
        raise InputError(f'num_workers must be "auto" or an integer from 0, not {num_workers!r}.')
    return GymnasiumEnv(factory, num_workers)


def make_gymnasium(name: str, time_limit: int | None) -> Env:
    name, factory = get_factory(name, time_limit)
    try:
        return GymnasiumEnv(factory, "auto", time_limit).replace(name=f"gym:{name}")
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"Gymnasium cannot make {name}: {error}") from error
