"""The commands that read runs. Each imports its libraries only when it runs."""

import dataclasses
import importlib
import json
import os
import sys
from argparse import Namespace

from dbcem_jax.analysis.output import save_figure
from dbcem_jax.cli.options import (
    DiagnoseOptions,
    EvalOptions,
    ExportOptions,
    PlotOptions,
    VideoOptions,
)
from dbcem_jax.cli.process import configure_jax
from dbcem_jax.cli.train import print_scores
from dbcem_jax.config.fields import build_dataclass
from dbcem_jax.errors import require_opengl


def run_eval(arguments: Namespace) -> None:
    """Score a run's policies on new episodes."""
    options = build_dataclass(EvalOptions, vars(arguments))
    configure_jax()
    from dbcem_jax.analysis.evaluation import score_run

    scores = score_run(
        arguments.directory, options.episodes, options.engine, options.env, options.which
    )
    if arguments.json:
        print(json.dumps([*map(vars, scores)], indent=2))
    else:
        print_scores(scores)


def run_export(arguments: Namespace) -> None:
    """Write a policy as an ONNX file."""
    options = build_dataclass(ExportOptions, vars(arguments))
    from dbcem_jax.analysis.onnx_export import export_onnx
    from dbcem_jax.storage.policy_file import read_newest_policy

    saved = read_newest_policy(arguments.directory, options.seed, options.which)
    export_onnx(saved.policy, arguments.output)
    print(f"Wrote {arguments.output}.")


def run_video(arguments: Namespace) -> None:
    """Render an episode of a policy."""
    options = build_dataclass(VideoOptions, vars(arguments))
    if sys.platform == "linux":  # EGL needs no display. MuJoCo reads this on import.
        os.environ.setdefault("MUJOCO_GL", "egl")
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # The same for Gymnasium's pygame.
    # Otherwise ffmpeg is started by a fork, which is unsafe beside JAX's threads.
    os.environ.setdefault("IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", "1")
    configure_jax()
    with require_opengl():
        importlib.import_module("mujoco")
    from dbcem_jax.analysis.evaluation import build_env_for_policy
    from dbcem_jax.analysis.video import save_video
    from dbcem_jax.storage.policy_file import read_newest_policy

    saved = read_newest_policy(arguments.directory, options.seed, options.which)
    env = build_env_for_policy(saved, options.env)
    save_video(env, saved.policy, arguments.output, options.seconds, options.camera)
    print(f"Wrote {arguments.output}.")


def run_plot(arguments: Namespace) -> None:
    """Draw the learning curves of runs."""
    options = build_dataclass(PlotOptions, vars(arguments))
    from dbcem_jax.analysis.plots import plot_runs

    save_figure(lambda: plot_runs(arguments.directories, options.x_axis), arguments.output)
    print(f"Wrote {arguments.output}.")


def run_diagnose(arguments: Namespace) -> None:
    """Draw how runs evolved, and how their actors differ."""
    options = build_dataclass(DiagnoseOptions, vars(arguments))
    configure_jax()
    from dbcem_jax.analysis.diagnostics import diagnose_runs

    save_figure(lambda: diagnose_runs(arguments.directories, **vars(options)), arguments.output)
    print(f"Wrote {arguments.output}.")


def run_compare(arguments: Namespace) -> None:
    """Compare the scores of runs."""
    from dbcem_jax.analysis.comparison import compare_runs, format_comparison

    comparison = compare_runs(arguments.directories)
    if arguments.json:
        print(json.dumps(dataclasses.asdict(comparison), indent=2))
    else:
        print(format_comparison(comparison, arguments.markdown))
