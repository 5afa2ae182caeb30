"""Copies of a Gymnasium environment, on one thread of this process or in worker processes."""

import atexit
import collections
import concurrent.futures
import contextlib
import functools
import heapq
import itertools
import math
import pickle
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import cloudpickle
import gymnasium
import numpy as np

from dbcem_jax.envs.adapters.gymnasium_inspection import (
    GymEnv,
    check_copies,
    reset_copy,
    set_time_limit,
    step_copy,
)
from dbcem_jax.envs.adapters.gymnasium_worker import Worker, run_request
from dbcem_jax.envs.step_timing import measure_step_seconds
from dbcem_jax.errors import InputError
from dbcem_jax.jax_utils.cores import get_core_count

type Factory = Callable[[], GymEnv]
type WorkerCount = int | Literal["auto"]

# A message to a worker and its reply occupy this process for about this long.
_MESSAGE_SECONDS = 60e-6
_TYPICAL_BATCH_SIZE = 16


class Request(NamedTuple):
    """Resets copy `index` with `seed`, unless that is None, and then applies `actions`."""

    index: int  # type: ignore[assignment]
    seed: int | None
    actions: Sequence[Any]


class EnvPool:
    """Allocates copies by index. With workers, copy i lives in worker i modulo `num_workers`.

    In this process, one thread builds, steps and closes every copy, because an OpenGL context
    belongs to a thread, and XLA calls from many. Thread-safe environments skip that thread.
    """

    def __init__(self, factory: Factory, time_limit: int | None, is_thread_safe: bool) -> None:
        self.num_workers = 0
        self._factory = functools.partial(_make_copy, factory, time_limit)
        self._copies: dict[int, GymEnv] = collections.defaultdict(self._factory)
        self._workers: dict[int, Worker] = {}
        self._worker_locks: dict[int, threading.Lock] = {}
        self._idle_indices: list[int] = []
        """A heap. The lowest indices are those of different workers."""
        self._new_indices = itertools.count()
        self._jobs = None if is_thread_safe else _start_job_thread(self)
        self._close_fn = functools.partial(_close_all, self._jobs, self._copies, self._workers)
        weakref.finalize(self, self._close_fn).atexit = False
        self._close_at_exit = functools.partial(_close_if_alive, weakref.ref(self))

    def inspect[T](self, inspect_fn: Callable[[GymEnv], T], num_workers: WorkerCount) -> T:
        """Validates the factory, selects the number of workers, and applies `inspect_fn`."""

        def inspect_copies(first: GymEnv, second: GymEnv) -> tuple[T, int]:
            check_copies(first, second)
            result = inspect_fn(first)
            return result, _select_worker_count(first) if num_workers == "auto" else num_workers

        is_optional = num_workers == "auto"
        try:
            result, count = self._call(lambda: inspect_copies(self._copies[0], self._copies[1]))
        except ValueError as error:
            if "main thread" not in str(error):
                raise
            # It installs a signal handler. A worker process has a main thread to spare.
            with self._factory() as first, self._factory() as second:
                result, count = inspect_copies(first, second)
            count, is_optional = max(count, 1), False
        try:
            self._pickled_factory = cloudpickle.dumps(self._factory) if count else b""
            self.num_workers = count
        except (TypeError, pickle.PicklingError) as error:
            if not is_optional:
                raise InputError(
                    f"worker processes need a factory that can be pickled: {error}. Pass "
                    "num_workers=0, and install no signal handler in the factory."
                ) from error
        if self.num_workers:
            self.close()
        return result

    def acquire(self) -> int:
        with contextlib.suppress(IndexError):  # Checking first would race with another thread.
            return heapq.heappop(self._idle_indices)
        return next(self._new_indices)

    def release(self, index: int) -> None:
        heapq.heappush(self._idle_indices, index)

    def close(self) -> None:
        self._close_fn().result()

    def run(
        self,
        requests: Sequence[Request],
        outcomes: Sequence[np.ndarray],
        metric_names: Sequence[str],
    ) -> None:
        """Applies `run_request` to each request and its outcome."""

        def run_in_process() -> None:
            for request, outcome in zip(requests, outcomes, strict=True):
                run_request(self._copies[request.index], *request[1:], outcome, metric_names)

        if not self.num_workers:
            return self._call(run_in_process)
        rows_by_worker = collections.defaultdict(list)
        for row, request in enumerate(requests):
            rows_by_worker[request.index % self.num_workers].append(row)
        with contextlib.ExitStack() as locks:  # Taken in one order, so threads cannot deadlock.
            for worker in sorted(rows_by_worker):
                locks.enter_context(self._worker_locks.setdefault(worker, threading.Lock()))
                if worker not in self._workers:
                    self._workers[worker] = Worker(self._pickled_factory)
                worker_requests = [tuple(requests[row]) for row in rows_by_worker[worker]]
                self._workers[worker].send((worker_requests, len(outcomes[0]), metric_names))
            # Every reply is read before any error is raised, so none is left for the next call.
            replies = [self._workers[worker].receive() for worker in rows_by_worker]
        for reply, rows in zip(replies, rows_by_worker.values(), strict=True):
            if isinstance(reply, Exception):
                raise reply
            for row, outcome in zip(rows, reply, strict=True):
                outcomes[row][:] = outcome

    def _call[T](self, job_fn: Callable[[], T]) -> T:
        copy_count = len(self._copies)
        try:
            return _submit(self._jobs, job_fn).result()
        finally:
            if len(self._copies) != copy_count:
                # Handlers run last first, so this one precedes any that waits for the copies.
                atexit.unregister(self._close_at_exit)
                atexit.register(self._close_at_exit)


def _make_copy(factory: Factory, time_limit: int | None) -> GymEnv:
    env = factory()
    if not isinstance(env, gymnasium.Env):
        raise InputError(
            f"the factory made a {type(env).__name__}. Return a single gymnasium.Env: "
            "copies of it are made as needed."
        )
    if time_limit:
        set_time_limit(env, time_limit)
    return env


def _start_job_thread(owner: object) -> queue.SimpleQueue[Any]:
    """An executor's threads would stop before the exit handlers that close the copies."""
    jobs = queue.SimpleQueue[Any]()

    def serve() -> None:
        while job := jobs.get():
            _run_job(*job)
            del job  # It may refer to the owner.

    threading.Thread(target=serve, daemon=True, name="gymnasium").start()
    # Finalizers run last first, so the copies are closed before the thread ends.
    weakref.finalize(owner, jobs.put, None).atexit = False
    return jobs


def _submit(jobs: Any, job_fn: Callable[[], Any]) -> concurrent.futures.Future[Any]:
    future = concurrent.futures.Future[Any]()
    if jobs is None:
        _run_job(job_fn, future)
    else:
        jobs.put((job_fn, future))
    return future


def _run_job(job_fn: Callable[[], Any], future: concurrent.futures.Future[Any]) -> None:
    try:
        future.set_result(job_fn())
    except BaseException as error:
        future.set_exception(error)


def _close_all(jobs: Any, *groups: dict[int, Any]) -> concurrent.futures.Future[None]:
    def close_members() -> None:
        for group in groups:
            while group:
                group.popitem()[1].close()

    return _submit(jobs, close_members)


def _close_if_alive(reference: weakref.ref[EnvPool]) -> None:
    if pool := reference():
        pool.close()


def _select_worker_count(env: GymEnv) -> int:
    """Minimizes batch seconds / workers + message seconds * workers, or 0 if that gains little."""
    reset_copy(env, 0)
    env.action_space.seed(0)
    actions = itertools.cycle([env.action_space.sample() for _ in range(20)])

    def step() -> None:
        if any(step_copy(env, next(actions))[2:4]):
            reset_copy(env, None)

    batch_seconds = _TYPICAL_BATCH_SIZE * measure_step_seconds(step)
    count = min(get_core_count(), math.ceil(math.sqrt(batch_seconds / _MESSAGE_SECONDS)))
    return count if batch_seconds / count + _MESSAGE_SECONDS * count < 0.7 * batch_seconds else 0
