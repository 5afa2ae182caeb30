"""Reads and probes one Gymnasium environment. Worker processes import this: it imports no JAX."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers

from dbcem_jax.config.run import DEFAULT_TIME_LIMIT
from dbcem_jax.envs.metrics import SUCCESS
from dbcem_jax.envs.observations import get_named_parts
from dbcem_jax.errors import InputError

type GymEnv = gymnasium.Env[Any, Any]

_RESET_RESULTS = ("observation", "info")
_STEP_RESULTS = ("observation", "reward", "terminated", "truncated", "info")
_STATELESS_WRAPPERS = (wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker)
_MAX_PROBED_STEPS, _MAX_PROBE_SECONDS = 10_000, 1.0
_COMPARED_STEP_COUNT = 5


def reset_copy(env: GymEnv, seed: int | None) -> tuple[Any, ...]:
    return _check_results(env.reset(seed=seed), _RESET_RESULTS)


def step_copy(env: GymEnv, action: Any) -> tuple[Any, ...]:
    return _check_results(env.step(action), _STEP_RESULTS)


def get_time_limit(env: GymEnv) -> int | None:
    """A `TimeLimit` that was added by hand leaves no spec, and has no public accessor."""
    limits = [
        w._max_episode_steps for w in _iterate_wrappers(env) if isinstance(w, wrappers.TimeLimit)
    ]
    return int(min(limits)) if limits else None


def set_time_limit(env: GymEnv, time_limit: int) -> None:
    for wrapper in _iterate_wrappers(env):
        if isinstance(wrapper, wrappers.TimeLimit):
            wrapper._max_episode_steps = time_limit


def infer_time_limit(env: GymEnv) -> int:
    """For an environment with no `TimeLimit`: the default, or more if its episodes end later."""
    space = env.action_space
    space.seed(0)
    is_box = isinstance(space, gymnasium.spaces.Box)
    extremes = (space.high, space.low) if is_box else (space.start + space.n - 1, space.start)
    for constant in (None, *extremes):
        reset_copy(env, 0)
        deadline = time.monotonic() + _MAX_PROBE_SECONDS
        for length in range(1, _MAX_PROBED_STEPS + 1):
            action = space.sample() if constant is None else constant.copy()
            _, _, terminated, truncated, _ = step_copy(env, action)
            if truncated:
                return max(length, DEFAULT_TIME_LIMIT)
            if terminated:  # Another policy may need longer.
                return DEFAULT_TIME_LIMIT * max(-(-2 * length // DEFAULT_TIME_LIMIT), 1)
            if time.monotonic() > deadline:
                break
    return DEFAULT_TIME_LIMIT


def find_metric_names(env: GymEnv) -> tuple[str, ...]:
    """The keys of `info` that have a number in one random episode. Success may not occur in it."""
    env.action_space.seed(0)
    reset_copy(env, 0)
    names, deadline = {SUCCESS}, time.monotonic() + _MAX_PROBE_SECONDS
    for _ in range(DEFAULT_TIME_LIMIT):
        _, _, *ends, info = step_copy(env, env.action_space.sample())
        names.update(k for k in info or () if isinstance(k, str) and is_number(info[k]))
        if any(ends) or time.monotonic() > deadline:
            break
    return tuple(sorted(names))


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.bool_ | np.integer | np.floating) or (
        isinstance(value, np.ndarray) and value.shape == () and value.dtype.kind in "biuf"
    )


def check_copies(first: GymEnv, second: GymEnv) -> None:
    """Rejects two new copies that share state, or whose wrappers keep state between episodes."""
    if first.unwrapped is second.unwrapped:
        raise InputError(
            "the factory returns the same environment each time, so parallel episodes would share "
            "it. Create it inside the factory: lambda: gymnasium.make(...)."
        )
    names = [
        type(w).__name__ for w in _iterate_wrappers(first) if type(w) not in _STATELESS_WRAPPERS
    ]
    if not names:
        return
    trace, repeated = _trace_episode(first), _trace_episode(first)
    if trace == repeated or trace != _trace_episode(second):
        return
    with contextlib.suppress(Exception):  # The wrappers may be what makes it usable.
        if _trace_episode(second.unwrapped) != _trace_episode(second.unwrapped):
            return
    raise InputError(
        f"one of the wrappers {', '.join(names)} keeps state between episodes, which would differ "
        "between copies and be missing from the saved policy. Remove it. Observations and rewards "
        "are already normalized, and those statistics are saved."
    )


def _trace_episode(env: GymEnv) -> bytes:
    env.action_space.seed(0)
    values = [*get_named_parts(reset_copy(env, 0)[0]).values()]
    for _ in range(_COMPARED_STEP_COUNT):
        observation, reward, *ends, _info = step_copy(env, env.action_space.sample())
        values += [*get_named_parts(observation).values(), reward]
        if any(ends):
            break
    return b"".join(np.asarray(value).tobytes() for value in values)


def _iterate_wrappers(env: GymEnv) -> Iterator[Any]:
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env


def _check_results(results: Any, names: tuple[str, ...]) -> tuple[Any, ...]:
    if not isinstance(results, tuple) or len(results) != len(names):
        raise InputError(f"the environment must return ({', '.join(names)}), as Gymnasium asks.")
    return results
