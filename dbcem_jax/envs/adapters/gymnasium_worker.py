"""A process that steps copies of a Gymnasium environment. It imports no JAX, to start quickly."""

import collections
import contextlib
import os
import pickle
import subprocess
import sys
import traceback
import weakref
from collections.abc import Sequence
from typing import IO, Any

import cloudpickle
import numpy as np

from dbcem_jax.envs.adapters.gymnasium_inspection import GymEnv, is_number, reset_copy, step_copy
from dbcem_jax.envs.observations import get_named_parts
from dbcem_jax.errors import InputError, RunError


class Worker:
    """Unlike `multiprocessing`, it neither forks JAX nor runs the user's main script again."""

    def __init__(self, pickled_factory: bytes) -> None:
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # An environment that imports JAX must not take the accelerator's memory.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": "cpu"},
            # Ctrl-C must not reach it before the run has saved. It exits when its input closes.
            start_new_session=True,
        )
        self.close = weakref.finalize(self, self._process.communicate)
        self.send(pickled_factory)

    def send(self, message: object) -> None:
        with contextlib.suppress(BrokenPipeError):  # `receive` reports it.
            _write_message(self._process.stdin, pickle.dumps(message))

    def receive(self) -> Any:
        try:
            return pickle.load(self._process.stdout)
        except EOFError:
            return RunError(
                f"an environment's worker process exited with status {self._process.wait()}. "
                "To debug it in one process, use from_gymnasium(factory, num_workers=0)."
            )


def run_request(
    env: GymEnv,
    seed: int | None,
    actions: Sequence[Any],
    outcome: np.ndarray,
    metric_names: Sequence[str],
) -> None:
    """Writes the reward, terminated, truncated, the observation and the metrics into `outcome`."""
    reward, terminated, truncated, info = 0.0, False, False, {}
    if seed is not None:
        observation, _ = reset_copy(env, seed)
    for action in actions:
        if terminated or truncated:
            # The replay diverged, because the environment ignores its seed. Drop the step.
            outcome[:] = np.nan
            return
        observation, reward, terminated, truncated, info = step_copy(env, action)
    outcome[0:1], outcome[1:2], outcome[2:3] = reward, terminated, truncated
    end = len(outcome) - len(metric_names)
    outcome[end:] = [v if is_number(v) else np.nan for v in map((info or {}).get, metric_names)]
    try:
        np.concatenate([*get_named_parts(observation).values()], axis=None, out=outcome[3:end])
    except (ValueError, TypeError) as error:
        raise InputError(
            f"an observation does not fit observation_space, which has {end - 3} numbers: "
            f"{observation!r}. Change one of them."
        ) from error


def _write_message(stream: IO[bytes], content: bytes) -> None:
    stream.write(content)
    stream.flush()


def _serve_requests() -> None:
    # Whatever the environment prints goes to stderr, and so stays out of the replies.
    replies = os.fdopen(os.dup(1), "wb", closefd=False)
    os.dup2(2, 1)
    pickled_factory = pickle.load(sys.stdin.buffer)
    copies: dict[int, Any] = collections.defaultdict(lambda: pickle.loads(pickled_factory)())
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            requests, outcome_size, metric_names = pickle.load(sys.stdin.buffer)
            outcomes = np.empty((len(requests), outcome_size), np.float32)
            try:
                for (index, seed, actions), outcome in zip(requests, outcomes, strict=True):
                    run_request(copies[index], seed, actions, outcome, metric_names)
                reply = pickle.dumps(outcomes)
            except Exception as error:
                error.add_note(f"In a worker process:\n{traceback.format_exc()}")
                reply = cloudpickle.dumps(error)
            _write_message(replies, reply)
    for env in copies.values():
        env.close()


if __name__ == "__main__":
    _serve_requests()
