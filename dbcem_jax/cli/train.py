"""The commands `train`, `sweep` and `resume`."""

import shlex
import statistics
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from typing import Any, NamedTuple

from dbcem_jax.cli.options import HostOptions, ResumeOptions, TrainOptions
from dbcem_jax.cli.process import configure_jax, join_hosts
from dbcem_jax.config.fields import build_dataclass, get_settings
from dbcem_jax.config.grid import expand_grid, format_point, parse_grid
from dbcem_jax.config.run import EnvConfig, RunConfig, resolve_run_config
from dbcem_jax.errors import InputError, make_unknown_name_error
from dbcem_jax.registry import AlgorithmSpec, get_env_spec, is_import_path
from dbcem_jax.storage.run_directory import RunDirectory
from dbcem_jax.storage.tables import build_row

OPTION_TYPES = (TrainOptions, EnvConfig, RunConfig)
# Each CPU device has threads of its own. Further seeds take turns.
_MAX_SWEEP_DEVICES = 32
_START_TIME = time.monotonic()


class _Request(NamedTuple):
    spec: AlgorithmSpec
    options: TrainOptions
    env_name: str
    env_config: EnvConfig
    settings: dict[str, Any]
    run_values: dict[str, Any]
    seed_count: int

    def make_algorithm(self) -> Any:
        import dbcem_jax as dj

        env = dj.make_env(self.env_name, self.env_config.engine, self.env_config.time_limit)
        return dj.make_algorithm(self.spec, env, self.options.preset, **self.settings)

    def get_keywords(self) -> dict[str, Any]:
        return {"directory": self.options.out or None, "start_time": _START_TIME, **self.run_values}


def run_train(arguments: Namespace) -> None:
    """Train a policy."""
    request = _read_request(arguments, HostOptions)
    hosts = build_dataclass(HostOptions, arguments.file_values | vars(arguments))
    request.spec.resolve(request.options.preset, request.env_name, request.settings)
    _start_jax(request.seed_count)
    import dbcem_jax as dj

    with join_hosts(hosts):
        result = dj.train(request.make_algorithm(), **request.get_keywords())
        _print_result(result, request.options.env, request.options.algo)


def run_sweep(arguments: Namespace) -> None:
    """Train every combination of some settings' values."""
    request = _read_request(arguments)
    grid = parse_grid(arguments.grid, request.spec.settings)
    for name in grid.keys() & get_settings(*OPTION_TYPES):
        raise InputError(f"grid takes the algorithm's settings, not {name}. Run a sweep for each.")
    points = expand_grid(grid, request.settings, request.spec.validate)
    for point in points:
        request.spec.resolve(request.options.preset, request.env_name, request.settings | point)
    _start_jax(min(request.seed_count * len(points), _MAX_SWEEP_DEVICES))
    import dbcem_jax as dj

    _print_sweep(dj.sweep(request.make_algorithm(), grid, **request.get_keywords()))


def run_resume(arguments: Namespace) -> None:
    """Continue or extend a run or a sweep."""
    options = build_dataclass(ResumeOptions, vars(arguments))
    hosts = build_dataclass(HostOptions, vars(arguments))
    run = RunDirectory(arguments.directory)
    if run.is_sweep and not hosts.coordinator:
        seed_count = sum(len(point.read_config().run.seeds) for point in run.list_points())
        _start_jax(min(seed_count, _MAX_SWEEP_DEVICES))
        import dbcem_jax as dj

        _print_sweep(dj.resume_sweep(run.path, start_time=_START_TIME, **vars(options)))
        return
    # Of several hosts, only the first has the directory.
    _start_jax(1 if hosts.coordinator else len(run.read_config().run.seeds))
    import dbcem_jax as dj

    with join_hosts(hosts):
        result = dj.resume(arguments.directory, start_time=_START_TIME, **vars(options))
        _print_result(result, options.env, options.algo)


def print_scores(rows: Sequence[Any]) -> None:
    from dbcem_jax.training.loggers import format_return, format_score

    for row in rows:
        print(f"seed {row.seed}: {format_score(build_row(vars(row)))}")
    if len(means := [row.return_mean for row in rows]) > 1:
        mean, std = statistics.mean(means), statistics.stdev(means)
        print(f"over seeds: {format_return(mean)} ± {format_return(std)}")


def _read_request(arguments: Namespace, *other_option_types: type) -> _Request:
    """Validates all that needs no JAX."""
    spec: AlgorithmSpec = arguments.spec
    known = get_settings(*OPTION_TYPES, *other_option_types) | spec.settings
    for name in arguments.file_values.keys() - known.keys():
        hint = spec.explain_unknown_setting(name)
        raise InputError(hint) if hint else make_unknown_name_error("config key", name, known)
    values = arguments.file_values | {k: v for k, v in vars(arguments).items() if k in known}
    options, env_config = build_dataclass(TrainOptions, values), build_dataclass(EnvConfig, values)
    run_values = {name: values[name] for name in get_settings(RunConfig) if name in values}
    run = resolve_run_config(options.preset, run_values)
    if not options.env:
        raise InputError("no environment given. Add one, such as --env ant.")
    env_name = options.env if ":" in options.env else get_env_spec(options.env).name
    settings = spec.validate({name: values[name] for name in spec.settings if name in values})
    if options.out:
        RunDirectory(options.out).require_empty()
    return _Request(spec, options, env_name, env_config, settings, run_values, len(run.seeds))


def _start_jax(seed_count: int) -> None:
    configure_jax(seed_count)
    print("Loading JAX and the environment...", file=sys.stderr, flush=True)


def _print_result(result: Any, env_name: str | None, algo_name: str | None) -> None:
    from dbcem_jax.training.loggers import format_score

    rows, path = list(result.final.values()), RunDirectory(result.directory).quoted_path
    steps, seconds = max(row.env_steps for row in rows), max(row.seconds for row in rows)
    print(
        f"Trained for {steps:,} steps in {seconds:,.0f} s ({result.saving_seconds:.1f} s saving)."
    )
    print_scores(rows)
    for row in result.best.values():
        print(
            f"Best policy of seed {row.seed}, from step {row.env_steps:,}, on new episodes: "
            f"{format_score(build_row(vars(row)))}"
        )
    env_flag, algo_flag = (
        f" --{flag} {shlex.quote(name)}" if name and is_import_path(name) else ""
        for flag, name in (("env", env_name), ("algo", algo_name))
    )
    print(f"Stored in {result.directory}. Next:")
    print(f"  dbcem eval {path}{env_flag}\n  dbcem plot {path} --output curve.png")
    if min(row.env_steps for row in rows) >= result.budget:
        print(f"  dbcem resume {path}{env_flag}{algo_flag} --steps {2 * result.budget}")


def _print_sweep(result: Any) -> None:
    from tabulate import tabulate

    from dbcem_jax.training.loggers import format_return

    rows = [
        {
            "settings": format_point(point.settings),
            "steps": f"{max((row.env_steps for row in point.final.values()), default=0):,}",
            "return": "failed" * bool(point.failure)
            if point.return_mean is None
            else format_return(point.return_mean),
            "run": str(point.directory),
        }
        for point in result.points
    ]
    path = RunDirectory(result.directory).quoted_path
    print(tabulate(rows, "keys", disable_numparse=True))
    print(f"Next:\n  dbcem compare {path}\n  dbcem plot {path} --output curves.png")
