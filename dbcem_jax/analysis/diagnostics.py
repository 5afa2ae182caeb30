"""The DBCEM-TD3 paper's views of a run: its Figures 2, 3, 4b and 7, with a row for each run."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from dbcem_jax.config.run import VIEWS
from dbcem_jax.errors import InputError, make_unknown_name_error
from dbcem_jax.storage.run_directory import open_runs
from dbcem_jax.types import PathLike

Log = Mapping[str, Sequence[float]]


def _draw_evolution(axes: Any, log: Log) -> None:
    evolved = np.array(log["evolved"])
    axes.plot(log["iteration"], evolved, "|", alpha=0.5)
    axes.plot(log["iteration"], evolved.cumsum() / np.arange(1, len(evolved) + 1), label="so far")
    axes.set(xlabel="iteration", ylabel="evolved", ylim=(-0.1, 1.1))
    axes.legend(fontsize="small", loc="center right")


def _draw_weights(axes: Any, log: Log) -> None:
    axes.plot(log["weight_0"], log["weight_1"], color="gray", linewidth=0.5)
    dots = axes.scatter(log["weight_0"], log["weight_1"], s=6, c=log["env_steps"], zorder=2)
    axes.figure.colorbar(dots, ax=axes, format=EngFormatter(sep=""), label="environment steps")
    axes.set(xlabel="first parameter of the mean", ylabel="second parameter")
    axes.locator_params(nbins=4)


def _draw_diversity(axes: Any, log: Log) -> None:
    axes.plot(log["env_steps"], log["diversity"], linewidth=0.7)
    axes.set(xlabel="environment steps", ylabel="diversity", yscale="log")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


_LOGGED_VIEWS: dict[str, tuple[str, Callable[[Any, Log], None]]] = {
    "evolution": ("evolved", _draw_evolution),
    "weights": ("weight_0", _draw_weights),
    "diversity": ("diversity", _draw_diversity),
}


def _draw_states(axes: Any, points_by_actor: Mapping[str, np.ndarray]) -> None:
    for name, points in points_by_actor.items():
        axes.plot(*points.T, ".", markersize=1, alpha=0.3, label=name, rasterized=True)
    axes.set(xlabel="observations: first principal component", ylabel="second")
    for handle in axes.legend(fontsize="small", markerscale=10).legend_handles:
        handle.set_alpha(1)


def diagnose_runs(
    directories: Sequence[PathLike],
    seed: int | None = None,
    views: Sequence[str] = VIEWS,
    *,
    env: str | None = None,
    algo: str | None = None,
) -> Figure:
    """Draws the DBCEM-TD3 paper's views of runs.

    Args:
        directories: Runs, a row each.
        seed: By default, each run's lowest.
        views: A column each, of "evolution", "weights", "diversity" and "states".
        env: For "states", the runs' "module:function" again.
        algo: For "states", their "module:attribute", if the algorithm is not registered yet.

    Returns:
        A Matplotlib figure.
    """
    runs = open_runs(directories)
    for view in set(views) - set(VIEWS):
        raise make_unknown_name_error("view", view, VIEWS)
    figure = Figure((4.6 * len(views), 3.4 * len(runs)), layout="constrained")
    grid = figure.subplots(len(runs), len(views), squeeze=False)
    for run, row in zip(runs, grid, strict=True):
        config = run.read_config()
        run_seed = min(config.run.seeds) if seed is None else seed
        if run_seed not in config.run.seeds:
            raise InputError(
                f"{run.path} has no seed {seed}. Its seeds are {list(config.run.seeds)}."
            )
        log = run.read_iterations(run_seed)
        for view, axes in zip(views, row, strict=True):
            axes.set_title(
                f"{config.algo}, {config.env or 'custom'}, seed {run_seed}", parse_math=False
            )
            if view == "states":
                # The other views need no JAX.
                from dbcem_jax.analysis.state_visitation import project_visited_states

                _draw_states(axes, project_visited_states(run, run_seed, algo, env))
            elif _LOGGED_VIEWS[view][0] in log:
                _LOGGED_VIEWS[view][1](axes, log)
            else:
                axes.text(0.5, 0.5, f"{view}: not logged", ha="center")
                axes.set(xticks=[], yticks=[])
    # The same scale makes the runs' diversities comparable.
    diversity_axes = [row[views.index("diversity")] for row in grid if "diversity" in views]
    diversity_axes = [axes for axes in diversity_axes if axes.lines]
    for axes in diversity_axes[1:]:
        axes.sharey(diversity_axes[0])
        axes.autoscale()
    return figure
