"""Starts a run, or resumes one."""

import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path

import pydantic

from dbcem_jax.algorithms.api import Algorithm, require_algorithm
from dbcem_jax.config.fields import get_settings
from dbcem_jax.config.run import DEFAULT_STEPS, ComputingModel, RunConfig, resolve_run_config
from dbcem_jax.envs.validation import require_signature
from dbcem_jax.jax_utils.host_callback import reraise_callback_errors
from dbcem_jax.storage.migrations import Arrays
from dbcem_jax.storage.run_directory import RunDirectory
from dbcem_jax.storage.stored_config import StoredConfig
from dbcem_jax.training import multihost, restore, warm_start
from dbcem_jax.training.batch_runner import BatchRunner
from dbcem_jax.training.devices import ExecutionConfig, plan_execution, select_devices_across_hosts
from dbcem_jax.training.jobs import (
    Job,
    RunResult,
    describe_new_run,
    plan_runs,
    run_jobs,
    set_devices,
)
from dbcem_jax.training.loop import Callback, LoopOptions
from dbcem_jax.types import PathLike


@multihost.translate_connection_errors()
def train(
    algo: Algorithm,
    steps: int = DEFAULT_STEPS,
    seeds: Sequence[int] = (0,),
    directory: PathLike | None = None,
    *,
    target_return: float | None = None,
    max_seconds: float | None = None,
    init_from: PathLike | None = None,
    eval_every: int | None = None,
    eval_episodes: int | None = None,
    checkpoint_every: int | None = None,
    min_checkpoint_seconds: float | None = None,
    tensorboard: bool = False,
    computing_model: ComputingModel | None = None,
    task_name: str | None = None,
    method_name: str | None = None,
    callback: Callback | None = None,
    quiet: bool = False,
    start_time: float | None = None,
) -> RunResult:
    """Trains each seed, and stores the run.

    After `jax.distributed.initialize`, call it on every host. Process 0's arguments count.

    Args:
        algo: From `make_algorithm`.
        steps: Environment steps for each seed.
        seeds: One independent run each.
        directory: A new or empty one. By default, a new one under `runs/`.
        target_return: A seed stops at its first evaluation with at least this mean return.
        max_seconds: The run evaluates, saves and stops after so long, and can be resumed.
        init_from: A run of the same algorithm and network sizes, whose newest checkpoint gives
            the first networks. The environment and the other settings may differ.
        eval_every: Steps between evaluations. By default, a twentieth of the run.
        eval_episodes: Episodes in an evaluation.
        checkpoint_every: Steps between checkpoints.
        min_checkpoint_seconds: Postpones a checkpoint that would follow the last one sooner.
        tensorboard: Whether to also log to `directory/tensorboard`.
        computing_model: For `ncnes` and `cem`: "serial", "island" or "hybrid", the default.
        task_name: Labels the environment in comparisons and plots.
        method_name: Labels the algorithm there.
        callback: Gets each `EvaluationEvent`, and stops the run by returning True.
        quiet: Whether to print no progress.
        start_time: The `time.monotonic()` from which `seconds` counts. By default, this call.

    Returns:
        The directory, and the scores of each seed's last and best policy.

    Raises:
        InputError: An argument is invalid, or the run would not fit in memory.
        RunError: The run cannot continue. The message says what is stored.
        KeyboardInterrupt: After saving, on Ctrl-C or SIGTERM.
    """
    values = {name: value for name, value in locals().items() if name in get_settings(RunConfig)}
    if multihost.is_worker_process():
        return _run_worker(algo)
    start_time = start_time or time.monotonic()
    if callback is not None:
        require_signature("callback", callback, "evaluation")
    run = resolve_run_config(require_algorithm(algo).preset, values, algo.env.time_limit)
    algo, config = describe_new_run(algo, run)
    execution = plan_runs(algo, config)
    initial_arrays = warm_start.load_arrays(algo, config) if run.init_from else None
    target = RunDirectory.create(directory, algo.env.name, algo.name)
    with target.acquire_lock():
        target.require_empty()  # Another process may have written it in between.
        job = Job(algo, set_devices(config, execution), target)
        return _run_leader(job, execution, start_time, callback, quiet, initial_arrays)


@multihost.translate_connection_errors()
def resume(
    directory: PathLike,
    steps: int | None = None,
    *,
    algo: Algorithm | str | None = None,
    env: str | None = None,
    accept_code_change: bool = False,
    target_return: float | None = None,
    max_seconds: float | None = None,
    callback: Callback | None = None,
    quiet: bool = False,
    start_time: float | None = None,
) -> RunResult:
    """Continues a run from its newest checkpoint, with its own settings.

    Args:
        directory: The run.
        steps: A larger budget for the whole run. Schedules stretch to it, unless the run set
            `anneal_steps`.
        algo: The algorithm again, if its environment, networks, optimizers or schedules were
            given in Python. Or "module:attribute", if it is not registered yet.
        env: The run's "module:function" again. Code that only a file names is never imported.
        accept_code_change: Whether to continue although your own code differs from the run's.
        target_return: Replaces the run's. A seed that reached the old one continues.
        max_seconds: Replaces the run's. Each call gets that long.
        callback: Gets each `EvaluationEvent`, and stops the run by returning True.
        quiet: Whether to print no progress.
        start_time: The `time.monotonic()` from which this call's seconds count.

    Returns:
        The directory, and the scores of each seed's last and best policy.

    Raises:
        InputError: The task, the algorithm, a setting or your code differs from the run's.
    """
    if multihost.is_worker_process():
        return _run_worker(algo, env)
    start_time = start_time or time.monotonic()
    if callback is not None:
        require_signature("callback", callback, "evaluation")
    target = RunDirectory(directory)
    target.read_config()  # So that no lock file is left in a directory that is not a run.
    with target.acquire_lock():
        config = restore.replace_limits(target.read_config(), steps, target_return, max_seconds)
        algo, config = restore.restore_algorithm(config, algo, env, accept_code_change)
        restore.require_stored_actor(algo, config, target)
        job = Job(algo, config, target)
        return _run_leader(job, plan_runs(algo, config), start_time, callback, quiet)


def _run_leader(
    job: Job,
    execution: ExecutionConfig,
    start_time: float,
    callback: Callback | None,
    quiet: bool,
    initial_arrays: Arrays | None = None,
) -> RunResult:
    command = restore.get_resume_command(job.config, job.directory)
    options = LoopOptions(start_time, job.config.run.get_deadline(start_time), command, callback)
    (result,) = run_jobs([job], execution, options, quiet, initial_arrays)
    multihost.broadcast_command(
        "end", dataclasses.asdict(result) | {"directory": str(result.directory)}
    )
    return result


@reraise_callback_errors()
def _run_worker(algo: Algorithm | str | None, env: str | None = None) -> RunResult:
    _, values, device_count = multihost.receive_command()
    config = StoredConfig.from_json(values, Path("process 0's config.json"))
    algo, config = restore.restore_algorithm(config, algo, env, accept_code_change=False)
    devices = select_devices_across_hosts(device_count)
    runner = BatchRunner(algo, config.run, plan_execution(algo, len(config.run.seeds), devices))
    (result,) = multihost.serve_commands(runner)
    return pydantic.TypeAdapter(RunResult).validate_python(result)
