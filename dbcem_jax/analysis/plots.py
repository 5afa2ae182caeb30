"""Learning curves: a panel for each task, and the mean over seeds with its standard error."""

import logging
import math
import textwrap
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from dbcem_jax.analysis.curves import Curve, Curves, read_curves
from dbcem_jax.config.run import XAxis
from dbcem_jax.errors import make_unknown_name_error
from dbcem_jax.types import PathLike

_MAX_COLUMNS = 3
_PANEL_INCHES, _LEGEND_LINE_INCHES, _LEGEND_LINE_LENGTH = (4.6, 3.4), 0.19, 60
_COLOR_COUNT = 10
_LINE_STYLES = ("-", "--", ":", "-.")
_MARKERS = ".sx^v+D*"


def plot_runs(directories: Sequence[PathLike], x_axis: XAxis = "steps") -> Figure:
    """Draws learning curves.

    Args:
        directories: Runs. The seeds of identical experiments are averaged.
        x_axis: "steps" or "seconds".

    Returns:
        A Matplotlib figure with a panel for each task.
    """
    if x_axis not in get_args(XAxis):
        raise make_unknown_name_error("x_axis", x_axis, get_args(XAxis))
    curves, notes = read_curves(directories)
    for note in notes:
        logging.getLogger(__name__).warning(note)
    return plot_curves(curves, x_axis)


def plot_curves(curves: Curves, x_axis: XAxis) -> Figure:
    ranked = (
        sorted(group.items(), key=lambda item: -np.mean([curve.returns[-1] for curve in item[1]]))
        for group in curves.values()
    )
    methods = list(dict.fromkeys(method for items in ranked for method, _ in items))
    column_count, row_count = min(len(curves), _MAX_COLUMNS), math.ceil(len(curves) / _MAX_COLUMNS)
    labels = [textwrap.fill(method, _LEGEND_LINE_LENGTH) for method in methods]
    legend_lines = math.ceil(sum(label.count("\n") + 1 for label in labels) / column_count) + 1
    height = _PANEL_INCHES[1] * row_count + _LEGEND_LINE_INCHES * legend_lines
    figure = Figure((_PANEL_INCHES[0] * column_count, height), layout="constrained")
    handles = {}
    for index, (task, group) in enumerate(curves.items()):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        for method, seeds in group.items():
            handles[method] = _draw_method(axes, seeds, x_axis, methods.index(method))
        low, high = min(map(len, group.values())), max(map(len, group.values()))
        seed_count = f"{low} to {high} seeds" if low < high else f"{low} seed{'s' * (low > 1)}"
        axes.set_title(textwrap.fill(f"{task}, {seed_count}", 45), parse_math=False)
        axes.set(xlabel="environment steps" if x_axis == "steps" else x_axis, ylabel="return")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
    options = {"loc": "outside lower center", "ncols": column_count, "fontsize": "small"}
    legend = figure.legend([handles[method] for method in methods], labels, **options)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _draw_method(axes: Any, seeds: Sequence[Curve], x_axis: XAxis, style_index: int) -> Any:
    xs = [curve.env_steps if x_axis == "steps" else curve.seconds for curve in seeds]
    # Only where every seed has a value, so that the mean is of the same seeds throughout.
    ends = [x[-1] for x, curve in zip(xs, seeds, strict=True) if not curve.is_on_target]
    start, end = max(x[0] for x in xs), min(ends, default=max(x[-1] for x in xs))
    if start > end:
        return [_draw_method(axes, [curve], x_axis, style_index) for curve in seeds][0]  # noqa: RUF015
    grid = np.unique(np.concatenate(xs).clip(start, end))
    returns = [np.interp(grid, x, curve.returns) for x, curve in zip(xs, seeds, strict=True)]
    mean, (cycle, color_index) = np.mean(returns, axis=0), divmod(style_index, _COLOR_COUNT)
    color = f"C{color_index}"
    if len(seeds) > 1:
        error = np.std(returns, axis=0, ddof=1) / math.sqrt(len(seeds))
        axes.fill_between(grid, mean - error, mean + error, color=color, alpha=0.2, lw=0)
    style = {
        "ls": _LINE_STYLES[cycle % len(_LINE_STYLES)],
        "marker": _MARKERS[cycle % len(_MARKERS)],
    }
    return axes.plot(grid, mean, color=color, markevery=[-1], **style)[0]
