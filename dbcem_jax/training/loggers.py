"""The logger protocol, and progress: a bar on a terminal, and a line per evaluation elsewhere."""

import contextlib
import statistics
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from tqdm import tqdm

from dbcem_jax.algorithms.api import Algorithm
from dbcem_jax.envs.metrics import METRIC_PREFIX
from dbcem_jax.storage.tables import Row
from dbcem_jax.training.devices import ExecutionConfig

_MAX_SHOWN_METRICS = 3


class Logger(Protocol):
    def log(self, table: str, rows: Sequence[Row]) -> None:
        """`table` is "iterations" or "evaluations"."""


def describe_execution(algo: Algorithm, execution: ExecutionConfig) -> str:
    """Names the engine and where each part runs."""
    env, device = algo.env, execution.learner_devices[0, 0]
    device_name = "the CPU" if device.platform == "cpu" else device.device_kind
    location = "the CPU" if env.runs_on_host else device_name
    if env.engine == "mujoco":
        location = f"{execution.num_threads} CPU thread{'s' * (execution.num_threads > 1)}"
    elif env.num_workers:
        location = f"{env.num_workers} worker processes"
    collection = "Whole episodes"
    if algo.uses_segments:
        collection = f"{algo.config.collection.num_envs:,} environments"
    engine = f" with engine {env.engine}" if env.engine else ""
    limit = f"Episodes last at most {env.time_limit:,} steps."
    return f"{collection}{engine} on {location}, learning on {device_name}. {limit}"


def format_return(value: float) -> str:
    """One decimal, or more where that leaves fewer than three significant digits."""
    return f"{value:,.1f}" if abs(value) >= 10 or value == 0 else f"{value:.3g}"


class _Bar(tqdm):
    pass


# tqdm's own lock is a named semaphore from Python 3.14 on, which warns after an interrupt's exit.
_Bar.set_lock(threading.RLock())


class Progress:
    """Of all the runs in a program. A key is a run's name, which may be empty, and a seed."""

    def __init__(
        self, budget: int, steps_by_key: Mapping[tuple[str, int], int], quiet: bool
    ) -> None:
        self._budget, self._quiet = budget, quiet
        self._steps = dict(steps_by_key)
        self._returns: dict[tuple[str, int], float] = {}
        self._nonfinite_counts: dict[tuple[str, int], int] = {}
        self._bar = _Bar(
            total=budget * len(self._steps),
            initial=self._count_steps(),
            unit=" steps",
            unit_scale=True,
            dynamic_ncols=True,
            postfix="compiling",
            disable=quiet or None,
        )

    def update(self, name: str, table: str, rows: Sequence[Row]) -> None:
        for row in rows:
            key = name, row["seed"]
            if table == "iterations":
                self._steps[key] = int(row["env_steps"])
                self._nonfinite_counts[key] = int(row.get("nonfinite_episode_count", 0))
            else:
                self._returns[key] = row["return_mean"]
                if self._bar.disable or row["nonfinite_episode_count"]:
                    self.print(f"{name}  {self._format_evaluation(row)}".lstrip())
        returns = self._returns.values()
        score = f"return {format_return(statistics.fmean(returns))}" if returns else ""
        self._bar.set_postfix_str(score + self._format_nonfinite_count(), refresh=False)
        self._bar.update(self._count_steps() - self._bar.n)

    def print(self, message: str) -> None:
        if not self._quiet:
            with contextlib.suppress(OSError):  # A closed pipe must not end the run.
                _Bar.write(message, file=sys.stderr)

    def close(self) -> None:
        self._bar.close()

    def _count_steps(self) -> int:
        return sum(min(steps, self._budget) for steps in self._steps.values())

    def _format_nonfinite_count(self) -> str:
        count = sum(self._nonfinite_counts.values())
        return f"  {count:,} non-finite training episodes" if count else ""

    def _format_evaluation(self, row: Row) -> str:
        steps, seconds = row["env_steps"], row["seconds"]
        remaining = tqdm.format_interval(seconds * max(self._budget / steps - 1, 0))
        return (
            f"seed {row['seed']}  step {steps:,}/{self._budget:,}  {format_score(row)}  "
            f"{steps / seconds:,.0f} steps/s  {remaining} left{self._format_nonfinite_count()}"
        )


class ProgressLogger(NamedTuple):
    progress: Progress
    name: str

    def log(self, table: str, rows: Sequence[Row]) -> None:
        self.progress.update(self.name, table, rows)


def format_score(row: Row) -> str:
    text = f"return {format_return(row['return_mean'])} ± {format_return(row['return_std'])}"
    names = [name for name in row if name.startswith(METRIC_PREFIX)]
    for name in names:
        if len(names) <= _MAX_SHOWN_METRICS or "success" in name:
            text += f", {name.removeprefix(METRIC_PREFIX)} {format_return(row[name])}"
    count = row["nonfinite_episode_count"]
    return text + (f" ({count} non-finite episodes)" if count else "")
