"""Plans and runs jobs: stored runs that differ at most in their hyperparameters."""

import contextlib
import dataclasses
import importlib.metadata
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from dbcem_jax.algorithms.api import Algorithm
from dbcem_jax.config.run import RunConfig
from dbcem_jax.errors import InputError
from dbcem_jax.storage.migrations import Arrays
from dbcem_jax.storage.run_directory import RunDirectory
from dbcem_jax.storage.run_writer import RunWriter, load_snapshot
from dbcem_jax.storage.stored_config import DeviceDescription, StoredConfig
from dbcem_jax.storage.tables import Evaluation
from dbcem_jax.training import multihost, restore, warm_start
from dbcem_jax.training.batch_runner import BatchRunner
from dbcem_jax.training.devices import ExecutionConfig, plan_execution, select_devices
from dbcem_jax.training.fingerprints import get_fingerprints
from dbcem_jax.training.loggers import Progress, ProgressLogger, describe_execution
from dbcem_jax.training.loop import Loop, LoopOptions
from dbcem_jax.training.memory_check import check_memory_requirements
from dbcem_jax.training.overlapped_runner import OverlappedRunner
from dbcem_jax.training.run_log import RunLog
from dbcem_jax.training.runner import Runner

_LIBRARIES = ("dbcem-jax", "jax", "flax", "optax", "orbax-checkpoint", "mujoco", "gymnasium")


@dataclasses.dataclass(frozen=True)
class RunResult:
    """What `train` and `resume` return."""

    directory: Path
    budget: int
    """Environment steps for each seed."""
    final: Mapping[int, Evaluation]
    """Each seed's last evaluation."""
    best: Mapping[int, Evaluation]
    """The score of each seed's delivered policy on new episodes, and the step that it is from."""
    saving_seconds: float
    """The time that this call spent writing checkpoints and policies."""


class Job(NamedTuple):
    algo: Algorithm
    config: StoredConfig
    directory: RunDirectory


def describe_new_run(algo: Algorithm, run: RunConfig) -> tuple[Algorithm, StoredConfig]:
    """Fits the engine and the open settings to the run. `set_devices` completes the config."""
    if run.tensorboard:  # A missing extra is rejected before anything is written.
        importlib.import_module("dbcem_jax.training.tensorboard")
    fingerprints = get_fingerprints(algo)
    # This traces a step, so a faulty one raises before anything is written.
    _ = algo.env.metric_names
    explicit_settings = [name for name, value in algo.overrides.items() if value is not None]
    algo = resolve_for_run(algo, run)
    if run.init_from:
        run = dataclasses.replace(run, init_from=str(Path(run.init_from).expanduser().absolute()))
    return algo, StoredConfig(
        algo=algo.name,
        preset=algo.preset,
        env=algo.env.name,
        engine=algo.env.engine,
        time_limit=algo.env.time_limit,
        run=run,
        settings=vars(algo.settings),
        explicit_settings=explicit_settings,
        fingerprints=fingerprints,
        custom_networks=algo.custom.actor is not None or algo.custom.critic is not None,
        spaces=dataclasses.asdict(algo.env.spaces),
        device=DeviceDescription(jax.default_backend(), "", 0),
        versions={name: importlib.metadata.version(name) for name in _LIBRARIES},
    )


def resolve_for_run(algo: Algorithm, run: RunConfig) -> Algorithm:
    if run.computing_model and not algo.workload.is_device_count_invariant:
        raise InputError(f"computing_model has no effect on {algo.name}. Leave it out.")
    env, overrides = algo.env, algo.overrides
    if algo.uses_segments:
        env = env.with_fastest_engine(run.steps, overrides.get("num_envs"))
    if run.init_from:
        defaults = {k: v for k, v in warm_start.SETTINGS.items() if k in algo.spec.settings}
        overrides = {**defaults, **overrides}
    return dataclasses.replace(
        algo, env=env, overrides=overrides, budget=run.steps, computing_model=run.computing_model
    )


def plan_runs(algo: Algorithm, config: StoredConfig, run_count: int = 1) -> ExecutionConfig:
    """Selects the devices for `run_count` runs like this one, and checks that they fit."""
    run, is_invariant = config.run, algo.workload.is_device_count_invariant
    if jax.process_count() > 1 and not is_invariant:
        raise InputError(f"{algo.name} runs on one host. For several, use ncnes or cem.")
    if jax.process_count() > 1 and run.computing_model == "serial":
        raise InputError("the serial model uses one device. For several, use island or hybrid.")
    algo.check_schedules()
    # Where devices divide an update, more of them than before would round differently.
    is_free = is_invariant or not config.device.count
    max_devices = math.inf if is_free else config.device.count // len(run.seeds)
    row_count = run_count * len(run.seeds)
    devices = select_devices(algo, row_count, max_devices)
    check_memory_requirements(algo, run.steps, row_count, devices.shape[1] // jax.process_count())
    return plan_execution(algo, row_count, devices)


def set_devices(config: StoredConfig, execution: ExecutionConfig) -> StoredConfig:
    return dataclasses.replace(config, device=execution.describe(len(config.run.seeds)))


def run_jobs(
    jobs: Sequence[Job],
    execution: ExecutionConfig,
    options: LoopOptions,
    quiet: bool,
    initial_arrays: Arrays | None = None,
) -> list[RunResult]:
    """Runs them as one program. The caller holds their locks. All or none have a checkpoint.

    `initial_arrays` is the warm start, if the caller has loaded it.
    """
    algo, config = jobs[0].algo, jobs[0].config
    run, host_count = config.run, jax.process_count()
    runs, restored = _open_runs(jobs, options.is_sweep)
    if run.init_from and not restored and initial_arrays is None:
        initial_arrays = warm_start.load_arrays(algo, config)
    multihost.broadcast_command(
        "begin", config.to_json(), execution.learner_devices.size // host_count
    )
    runner_type: type[Runner] = multihost.LeaderRunner if host_count > 1 else BatchRunner
    runner_type = OverlappedRunner if algo.uses_segments else runner_type
    runner = runner_type(algo, run, execution, [job.algo.hyperparams for job in jobs])

    def start_runner() -> Arrays:
        if restored:
            states, arrays = jax.tree.map(_concatenate_rows, *restored)
            restored.clear()  # Frees the host's copy after this call.
            runner.restore(states)
            return arrays
        runner.init()
        if initial_arrays:
            runner.restore(warm_start.replace_arrays(runner.read(lambda s: s), initial_arrays))
        return {}

    with contextlib.ExitStack() as stack:
        stack.callback(algo.env.close)
        steps = {(log.name, s): n for log in runs for s, n in log.restored_steps.items()}
        progress = stack.enter_context(contextlib.closing(Progress(run.steps, steps, quiet)))
        for job, log in zip(jobs, runs, strict=True):
            log.loggers.append(ProgressLogger(progress, log.name))
            if run.tensorboard:
                from dbcem_jax.training.tensorboard import TensorBoardLogger

                path = job.directory.path / "tensorboard"
                board = TensorBoardLogger(path, log.restored_steps, job.config)
                log.loggers.append(stack.enter_context(contextlib.closing(board)))
        progress.print(f"{describe_execution(algo, execution)} Compiling...")
        loop = Loop(runner, run, runs, options, progress.print)
        tests = loop.run(start_runner)
    return [
        RunResult(
            job.directory.path,
            run.steps,
            {seed: log.latest[seed] for seed in run.seeds if seed in log.latest},
            {
                s: tests[row]
                for row, s in enumerate(run.seeds, index * len(run.seeds))
                if row in tests
            },
            loop.saving_seconds,
        )
        for index, (job, log) in enumerate(zip(jobs, runs, strict=True))
    ]


def _open_runs(
    jobs: Sequence[Job], is_sweep: bool
) -> tuple[list[RunLog], list[tuple[Any, Arrays]]]:
    """Also returns each checkpoint's states, and its arrays of the best policies."""
    runs, restored = [], list[tuple[Any, Arrays]]()
    for algo, config, directory in jobs:
        writer, snapshot = RunWriter(directory, config), load_snapshot(directory, config)
        if snapshot:
            best = {k: v for k, v in snapshot.state_arrays.items() if k.startswith("best.")}
            restored.append((restore.restore_states(snapshot, algo, config, directory), best))
        writer.start(snapshot)  # Only now, because a rejected checkpoint must change nothing.
        runs.append(RunLog(directory.path.name * is_sweep, config.run, writer, snapshot))
    return runs, restored


def _concatenate_rows(*arrays: np.ndarray) -> np.ndarray:
    return np.concatenate(arrays) if arrays[1:] else arrays[0]
