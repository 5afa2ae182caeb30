"""Decides when to step, evaluate, save and stop.

Several runs may share a loop, as in a sweep. The runner has a row for each seed of each run.
"""

import concurrent.futures
import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dbcem_jax.config.run import RunConfig
from dbcem_jax.errors import RunError
from dbcem_jax.jax_utils.tree import tree_index
from dbcem_jax.networks.policy import Policy
from dbcem_jax.storage.migrations import Arrays
from dbcem_jax.storage.tables import Evaluation
from dbcem_jax.training.best_policy import BestPolicies, PolicyBatch
from dbcem_jax.training.restore import flatten_states
from dbcem_jax.training.run_log import RunLog
from dbcem_jax.training.runner import EpisodeScores, Runner
from dbcem_jax.training.signals import Interrupted, SignalHandler

# Target environment steps per compiled call. Progress and SIGINT/SIGTERM are handled between calls.
STEPS_PER_CALL = 1000


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluationEvent(Evaluation):
    """What a callback gets: an `Evaluation`, and the run at that step."""

    policy: Policy = dataclasses.field(repr=False, compare=False)
    """The policy that was evaluated."""
    training_metrics: Mapping[str, float] = dataclasses.field(compare=False)
    """The newest row of `iterations.csv` for this seed."""


type Callback = Callable[[EvaluationEvent], object]


@dataclasses.dataclass(frozen=True)
class LoopOptions:
    start_time: float
    """The `time.monotonic()` at which this call's seconds start."""
    deadline: float
    resume_command: str
    callback: Callback | None = None
    is_sweep: bool = False
    """Whether a run that diverges stops alone, in place of raising `RunError`."""


class _PendingEvaluation(NamedTuple):
    is_due: np.ndarray
    batch: PolicyBatch
    scores: concurrent.futures.Future[EpisodeScores]


class Loop:
    def __init__(
        self,
        runner: Runner,
        config: RunConfig,
        runs: Sequence[RunLog],
        options: LoopOptions,
        print_fn: Callable[[str], None],
    ) -> None:
        self._runner, self._config, self._runs = runner, config, runs
        self._options, self._print_fn = options, print_fn
        self._start_time = options.start_time - max(run.restored_seconds for run in runs)
        self._rows = [(run, seed) for run in runs for seed in config.seeds]
        latest = [run.latest.get(seed) for run, seed in self._rows]
        self._evaluated_steps = np.array([row.env_steps if row else 0 for row in latest], np.int64)
        self._env_steps = np.zeros_like(self._evaluated_steps)
        self._pending: _PendingEvaluation | None = None
        self._has_progress = self._has_announced_save = False
        self._signals = SignalHandler()
        self.saving_seconds = 0.0

    def run(self, start_fn: Callable[[], Arrays]) -> dict[int, Evaluation]:
        """Trains until every row stops. Returns the test of each row's best policy.

        `start_fn` gives the runner its states, and returns the checkpoint's arrays, if any.
        """

        def start() -> None:
            arrays = start_fn()
            self._env_steps[:] = self._runner.read(lambda state: state.env_steps)
            self._best = BestPolicies.restore(self._get_current_policies(), arrays)

        with self._signals:
            self._compute(start)
            self._run_until_stopped()
            for run, seed in self._rows:
                if run.has_reached_target(seed):
                    message = f"seed {seed} has reached target_return. A higher one resumes it."
                    self._print_fn(f"{run.name}  {message}".lstrip())
            # Training's evaluations have positive counters, so these episodes are new.
            test = self._launch_evaluation(self._best.batch, -self._env_steps, self._env_steps > 0)
            return self._wait_for_rows(test)

    def _run_until_stopped(self) -> None:
        config, steps = self._config, self._env_steps
        saved_steps, saved_time = steps.copy(), time.monotonic()
        # If an evaluation may stop a seed at the evaluated step, training must wait for it.
        must_wait = self._options.callback is not None or config.target_return is not None
        while True:
            is_due = steps // config.eval_every > self._evaluated_steps // config.eval_every
            self._start_evaluation(is_due | (steps >= config.steps))
            should_stop = self._finish_evaluation(must_wait)
            is_active = self._get_active_rows()
            if self._has_progress and is_active.any() and time.monotonic() > self._options.deadline:
                self._print_fn(f"Out of max_seconds. To resume: {self._options.resume_command}")
                should_stop = True
            if should_stop or not is_active.any():
                self._start_evaluation(np.ones_like(is_active))
                self._save()
                return
            if self._signals.received:
                self._save()
                raise self._make_interrupt("Saved")
            periods = [s[is_active].min() // config.checkpoint_every for s in (saved_steps, steps)]
            if (
                periods[0] < periods[1]
                and time.monotonic() - saved_time >= config.min_checkpoint_seconds
            ):
                self._save()
                saved_steps, saved_time = steps.copy(), time.monotonic()
            self._advance(is_active)

    def _get_active_rows(self) -> np.ndarray:
        is_stopped = [run.has_failed or run.has_reached_target(seed) for run, seed in self._rows]
        return ~np.array(is_stopped) & (self._env_steps < self._config.steps)

    def _get_current_policies(self) -> PolicyBatch:
        return PolicyBatch(self._runner.get_policies(), self._env_steps.copy())

    def _advance(self, is_active: np.ndarray) -> None:
        config, steps = self._config, self._env_steps
        next_evaluation = (steps // config.eval_every + 1) * config.eval_every
        targets = np.minimum(steps + STEPS_PER_CALL, next_evaluation).clip(max=config.steps)
        logs = self._compute(lambda: self._runner.advance(np.where(is_active, targets, steps)))
        self._has_progress = True
        for index, ((run, seed), log) in enumerate(zip(self._rows, logs, strict=True)):
            if not len(log["env_steps"]) or run.has_failed:
                continue
            if problem := run.find_problem(seed, log, int(steps[index])):
                if not self._options.is_sweep:
                    raise RunError(problem)
                run.record_failure(problem)
                self._print_fn(f"{run.name}: {problem}")
            else:
                steps[index] = log["env_steps"][-1]
                run.add_iterations(seed, log)

    def _start_evaluation(self, is_due: np.ndarray) -> None:
        is_due = is_due & (self._env_steps > self._evaluated_steps)
        is_due &= [not run.has_failed for run, _ in self._rows]
        if is_due.any():
            self._finish_evaluation(wait=True)
            self._evaluated_steps = np.where(is_due, self._env_steps, self._evaluated_steps)
            batch = self._compute(self._get_current_policies)
            self._pending = self._launch_evaluation(batch, batch.env_steps, is_due)

    def _launch_evaluation(
        self, batch: PolicyBatch, counters: np.ndarray, is_due: np.ndarray
    ) -> _PendingEvaluation:
        arguments = batch.policies, counters, is_due
        future = self._compute(lambda: self._runner.start_evaluation(*arguments))
        return _PendingEvaluation(is_due, batch, future)

    def _finish_evaluation(self, wait: bool) -> bool:
        """Logs the pending evaluation, if it is done or `wait` is set. Returns whether to stop."""
        pending, callback = self._pending, self._options.callback
        if pending is None or not (wait or pending.scores.done()):
            return False
        self._pending = None
        evaluations = self._wait_for_rows(pending)
        returns = pending.scores.result().returns.astype(float)
        self._best = self._best.add(pending.batch, returns, pending.is_due)
        for index, evaluation in evaluations.items():
            self._rows[index][0].add_evaluation(evaluation)
        events = (
            EvaluationEvent(
                **vars(evaluation),
                policy=tree_index(pending.batch.policies, index),
                training_metrics=self._rows[index][0].get_training_metrics(evaluation.seed),
            )
            for index, evaluation in evaluations.items()
        )
        return any([*map(callback, events)]) if callback else False

    def _wait_for_rows(self, pending: _PendingEvaluation) -> dict[int, Evaluation]:
        scores = self._compute(pending.scores.result)
        seconds = round(time.monotonic() - self._start_time, 3)
        return {
            index: Evaluation(
                self._rows[index][1],
                int(pending.batch.env_steps[index]),
                seconds,
                **tree_index(scores, index).summarize(),
            )
            for index in np.flatnonzero(pending.is_due).tolist()
        }

    def _save(self) -> None:
        self._finish_evaluation(wait=True)
        start_time, seed_count = time.monotonic(), len(self._config.seeds)
        last = self._get_current_policies()
        self._best = self._best.fill_unevaluated(last)
        saved: Any = self._runner.read(lambda state: state), self._best, last
        for index, run in enumerate(self._runs):
            if not run.has_failed:
                rows = slice(index * seed_count, (index + 1) * seed_count)
                states, best, last = tree_index(saved, rows)
                run.writer.save(
                    flatten_states(states) | best.to_arrays(),
                    run.evaluations,
                    start_time - self._start_time,
                    # A current `last` shows that the save is complete.
                    {"best": best.batch, "last": last},
                    self._runner.env,
                )
        self.saving_seconds += time.monotonic() - start_time

    def _compute[T](self, work_fn: Callable[[], T]) -> T:
        def handle_signal() -> None:
            if not self._has_progress:
                raise self._make_interrupt("Stopped before the first iteration")
            if not self._has_announced_save:
                self._print_fn("Saving when this iteration ends. Interrupt again to quit now.")
            self._has_announced_save = True

        return self._signals.run_interruptibly(work_fn, handle_signal)

    def _make_interrupt(self, outcome: str) -> Interrupted:
        assert self._signals.received
        message = f"{outcome}. To resume: {self._options.resume_command}"
        return Interrupted(message, self._signals.received)
