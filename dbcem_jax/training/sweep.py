"""Trains a grid of settings. Each point is an ordinary run, in a directory of its own."""

import collections
import contextlib
import dataclasses
import math
import re
import statistics
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from dbcem_jax.algorithms.api import Algorithm, require_algorithm
from dbcem_jax.config.grid import Grid, expand_grid, format_point
from dbcem_jax.config.run import DEFAULT_STEPS, resolve_run_config
from dbcem_jax.envs.spaces import convert_lists_to_tuples
from dbcem_jax.errors import InputError
from dbcem_jax.storage import checkpoints
from dbcem_jax.storage.policy_index import describe_stale_policy
from dbcem_jax.storage.run_directory import RunDirectory
from dbcem_jax.storage.stored_config import StoredConfig
from dbcem_jax.storage.tables import Evaluation
from dbcem_jax.training import restore, warm_start
from dbcem_jax.training.devices import ExecutionConfig
from dbcem_jax.training.jobs import Job, describe_new_run, plan_runs, run_jobs, set_devices
from dbcem_jax.training.loop import LoopOptions
from dbcem_jax.training.memory_check import MemoryLimitError
from dbcem_jax.types import PathLike, Settings

# Each run holds files open, and on a CPU each of its seeds may have a thread.
MAX_RUNS_PER_PROGRAM = 64
_MAX_NAME_LENGTH = 100

type Program = tuple[list[Job], ExecutionConfig]


@dataclasses.dataclass(frozen=True)
class SweepPoint:
    """One combination of a sweep's settings."""

    settings: Mapping[str, Any]
    """The grid's values."""
    directory: Path
    """Its run, for `load_policy` and every command."""
    final: Mapping[int, Evaluation]
    """Each seed's last evaluation."""
    return_mean: float | None
    """Their mean, or None if it has none or has failed."""
    failure: str | None
    """Why it could not continue, as after diverging."""


@dataclasses.dataclass(frozen=True)
class SweepResult:
    """What `sweep` and `resume_sweep` return."""

    directory: Path
    points: Sequence[SweepPoint]
    """From the highest `return_mean` to the lowest. With `target_return`, those whose seeds all
    reached it come first, by their steps."""


def sweep(
    algo: Algorithm,
    grid: Grid,
    steps: int = DEFAULT_STEPS,
    seeds: Sequence[int] = (0,),
    directory: PathLike | None = None,
    *,
    quiet: bool = False,
    start_time: float | None = None,
    **options: Any,
) -> SweepResult:
    """Trains every combination of the grid's values on each seed.

    Points that differ only in traced settings run as one program. A point that diverges stops
    alone.

    Args:
        algo: From `make_algorithm`, with the settings that all points share.
        grid: A list of values for each setting, such as `{"discount": [0.99, 0.995]}`. It may
            have up to 1,000 combinations.
        steps: Environment steps for each seed of each point.
        seeds: The same for every point.
        directory: A new or empty one. By default, a new one under `runs/`.
        quiet: Whether to print no progress.
        start_time: The `time.monotonic()` from which seconds count. By default, this call.
        **options: The other keywords of `train`, except `callback`. `max_seconds` is for the
            whole sweep.

    Returns:
        The directory, and the points from best to worst.

    Raises:
        InputError: An argument or a point is invalid. Nothing has been written.
    """
    start_time = start_time or time.monotonic()
    algo, values = require_algorithm(algo), {"steps": steps, "seeds": seeds, **options}
    for name in options.keys() & algo.spec.settings.keys():
        raise InputError(f"{name} is a setting. Give it to make_algorithm, or put it in the grid.")
    run = resolve_run_config(algo.preset, values, algo.env.time_limit)
    points, jobs = expand_grid(grid, algo.overrides, algo.spec.validate), []
    for index, point in enumerate(points):
        with _name_point_in_errors(point):
            point_algo = dataclasses.replace(algo, overrides={**algo.overrides, **point})
            point_algo.reject_unused_settings({k for k, v in point.items() if v is not None})
            name = re.sub(r"[^\w.=+,-]", "x", format_point(point).replace(", ", ","))
            name = f"{index:0{len(str(len(points) - 1))}}-{name[:_MAX_NAME_LENGTH]}".rstrip(".")
            jobs.append(Job(*describe_new_run(point_algo, run), RunDirectory(name)))
    if directory is not None:
        RunDirectory(directory).require_empty()
    programs = _plan_programs(jobs, [False] * len(jobs))
    for (job, *_), _ in programs if run.init_from else ():
        warm_start.load_arrays(job.algo, job.config)
    root = RunDirectory.create(directory, algo.env.name, f"{algo.name}-sweep")
    with root.acquire_lock():
        root.require_empty()  # Another process may have written it in between.
        for group, execution in programs:
            for index, job in enumerate(group):
                target = RunDirectory(root.path / job.directory.path)
                group[index] = Job(job.algo, set_devices(job.config, execution), target)
                target.write_config(group[index].config)
        root.write_grid_names(list(grid))
        _run_programs(programs, root, start_time, quiet)
    return _read_result(root)


def resume_sweep(
    directory: PathLike,
    steps: int | None = None,
    *,
    algo: Algorithm | str | None = None,
    env: str | None = None,
    accept_code_change: bool = False,
    target_return: float | None = None,
    max_seconds: float | None = None,
    quiet: bool = False,
    start_time: float | None = None,
) -> SweepResult:
    """Continues each point of a sweep that has neither finished nor failed.

    Args:
        directory: The sweep.
        steps: A larger budget for each run.
        algo: As for `resume`, without the grid's settings.
        env: As for `resume`.
        accept_code_change: As for `resume`.
        target_return: Replaces the sweep's.
        max_seconds: Replaces the sweep's.
        quiet: Whether to print no progress.
        start_time: The `time.monotonic()` from which this call's seconds count.

    Returns:
        The directory, and the points from best to worst.
    """
    start_time, root, jobs = start_time or time.monotonic(), RunDirectory(directory), []
    root.read_grid_names()  # So that no lock file is left in a directory that is not a sweep.
    with root.acquire_lock():
        for target in root.list_points():
            config = restore.replace_limits(target.read_config(), steps, target_return, max_seconds)
            if not target.read_failure() and not _is_finished(target, config):
                restored = restore.restore_algorithm(config, algo, env, accept_code_change)
                jobs.append(Job(*restored, target))
        is_saved = [bool(checkpoints.list_checkpoints(job.directory.checkpoints)) for job in jobs]
        programs = _plan_programs(jobs, is_saved)
        for job in jobs:  # After a kill, the new limits must hold for the later points too.
            job.directory.write_config(job.config)
        _run_programs(programs, root, start_time, quiet)
    return _read_result(root)


def _plan_programs(jobs: Sequence[Job], is_saved: Sequence[bool]) -> list[Program]:
    """Groups the jobs that compile alike, in groups that fit in memory."""
    if jax.process_count() > 1:
        raise InputError("a sweep runs on one host. Give each host a part of the grid.")
    groups = collections.defaultdict(list)
    for job, has_checkpoint in zip(jobs, is_saved, strict=True):
        structure = jax.tree.structure(job.algo.hyperparams)
        static = job.algo.config, job.algo.env.engine, job.config.run, job.config.device.count
        groups[structure, static, has_checkpoint].append(job)
    return [program for group in groups.values() for program in _split_to_fit(group)]


def _split_to_fit(jobs: list[Job]) -> list[Program]:
    try:
        if len(jobs) <= MAX_RUNS_PER_PROGRAM:
            return [(jobs, plan_runs(jobs[0].algo, jobs[0].config, len(jobs)))]
    except MemoryLimitError:
        if len(jobs) == 1:
            raise
    middle = math.ceil(len(jobs) / 2)
    return _split_to_fit(jobs[:middle]) + _split_to_fit(jobs[middle:])


def _run_programs(
    programs: Sequence[Program], root: RunDirectory, start_time: float, quiet: bool
) -> None:
    program_start = start_time
    for number, (jobs, execution) in enumerate(programs, 1):
        config = jobs[0].config
        command = restore.get_resume_command(config, root)
        options = LoopOptions(
            program_start, config.run.get_deadline(start_time), command, None, True
        )
        is_late = number > 1 and time.monotonic() > options.deadline
        if not quiet:
            progress = f"Program {number} of {len(programs)}: {len(jobs)} of the grid's points."
            print(
                f"Out of max_seconds. To resume: {command}" if is_late else progress,
                file=sys.stderr,
            )
        if is_late:
            return
        with contextlib.ExitStack() as stack:
            for job in jobs:
                stack.enter_context(job.directory.acquire_lock())
            run_jobs(jobs, execution, options, quiet)
        program_start = time.monotonic()


def _is_finished(directory: RunDirectory, config: StoredConfig) -> bool:
    run, latest = config.run, {row.seed: row for row in directory.read_evaluations()}
    return latest.keys() == set(run.seeds) and all(
        (row.env_steps >= run.steps or run.is_on_target(row.return_mean))
        and not describe_stale_policy(directory, row.seed, row.env_steps)
        for row in latest.values()
    )


def _read_result(root: RunDirectory) -> SweepResult:
    ranked, names = [], root.read_grid_names()
    for run in root.list_points():
        config, failure = run.read_config(), run.read_failure()
        final = {row.seed: row for row in run.read_evaluations()}
        returns = [] if failure else [row.return_mean for row in final.values()]
        values = {name: convert_lists_to_tuples(config.settings[name]) for name in names}
        mean = statistics.fmean(returns) if returns else None
        is_on_target = returns and all(map(config.run.is_on_target, returns))
        steps = sum(row.env_steps for row in final.values()) if is_on_target else math.inf
        rank = steps, math.inf if mean is None else -mean
        ranked.append((rank, SweepPoint(values, run.path, final, mean, failure)))
    return SweepResult(root.path, [point for _, point in sorted(ranked, key=lambda pair: pair[0])])


@contextlib.contextmanager
def _name_point_in_errors(point: Settings) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"with {format_point(point)}: {error}") from error
