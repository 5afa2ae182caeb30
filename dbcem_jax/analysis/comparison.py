"""Compares methods at equal budgets."""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tabulate import tabulate

from dbcem_jax.analysis.curves import Curve, read_curves
from dbcem_jax.analysis.statistics import (
    compute_improvement_probability,
    compute_interquartile_mean,
)
from dbcem_jax.types import PathLike

# Beyond so many methods, only the best is compared with each other one.
_MAX_PAIRED_METHODS = 5


@dataclasses.dataclass(frozen=True)
class TaskScore:
    task: str
    method: str
    env_steps: int
    seeds: int
    mean: float | None
    std: float | None


@dataclasses.dataclass(frozen=True)
class MetricScore:
    task: str
    method: str
    metric: str
    seeds: int
    mean: float
    std: float | None


@dataclasses.dataclass(frozen=True)
class Aggregate:
    method: str
    iqm: float
    low: float | None
    high: float | None


@dataclasses.dataclass(frozen=True)
class Improvement:
    method: str
    over: str
    probability: float


@dataclasses.dataclass(frozen=True)
class Comparison:
    tasks: list[TaskScore]
    metrics: list[MetricScore]
    aggregates: list[Aggregate]
    improvements: list[Improvement]
    notes: list[str]


def compare_runs(directories: Sequence[PathLike]) -> Comparison:
    curves, notes = read_curves(directories)
    task_scores, metric_scores = [], []
    scores: dict[str, dict[str, np.ndarray]] = {}
    for task, methods in curves.items():
        seeds = [curve for group in methods.values() for curve in group]
        ends = [min(c.budget, int(c.env_steps[-1])) for c in seeds if not c.is_on_target]
        steps = min(ends, default=max(curve.budget for curve in seeds))
        notes += _describe_coverage(task, seeds, steps)
        returns = {method: _read_scores(group, steps) for method, group in methods.items()}
        for method in sorted(
            methods, key=lambda m: -returns[m].mean() if returns[m].size else np.inf
        ):
            values, group = returns[method], methods[method]
            task_scores.append(TaskScore(task, method, steps, len(values), *_summarize(values)))
            for name in dict.fromkeys(name for curve in group for name in curve.metrics):
                if len(own := _read_scores(group, steps, name)):
                    metric_scores.append(
                        MetricScore(task, method, name, len(own), *_summarize(own))
                    )
            if len(values):
                scores.setdefault(method, {})[task] = values
    shared = [task for task in curves if all(task in by_task for by_task in scores.values())]
    if len(shared) < len(curves):
        names = ", ".join(shared) or "none"
        notes.append(f"The aggregates cover only the tasks that every method has: {names}.")
    if (
        len(shared) > 1
        and all(len(curves[task]) == 1 for task in shared)
        and all(t.seeds == 1 for t in task_scores)
    ):
        shared = []  # A single score per task has no scale.
    if len(shared) > 1:
        notes.append("For the IQM, each task's scores are scaled from 0 (worst seed) to 1 (best).")
        for task in shared:
            pooled = np.hstack([by_task[task] for by_task in scores.values()])
            for by_task in scores.values():
                by_task[task] = (by_task[task] - pooled.min()) / (np.ptp(pooled) or 1)
    scores = {
        method: {task: own[task] for task in shared} for method, own in scores.items() if shared
    }
    aggregates = [Aggregate(name, *compute_interquartile_mean(own)) for name, own in scores.items()]
    aggregates.sort(key=lambda aggregate: -aggregate.iqm)
    pairs = list(itertools.combinations([aggregate.method for aggregate in aggregates], 2))
    improvements = [
        Improvement(one, other, compute_improvement_probability(scores[one], scores[other]))
        for one, other in (
            pairs if len(scores) <= _MAX_PAIRED_METHODS else pairs[: len(scores) - 1]
        )
    ]
    return Comparison(task_scores, metric_scores, aggregates, improvements, notes)


def format_comparison(comparison: Comparison, is_markdown: bool) -> str:
    def format_cell(value: Any) -> str:
        if isinstance(value, str):
            return _escape_markdown(value) if is_markdown else value
        if isinstance(value, float):
            return f"{value:,.2f}" if abs(value) >= 1 or value == 0 else f"{value:.3g}"
        return "" if value is None else f"{value:,}"

    def format_table(rows: Sequence[Mapping[str, Any]]) -> str:
        cells = [{name: format_cell(value) for name, value in row.items()} for row in rows]
        alignment = ["left" if isinstance(value, str) else "right" for value in rows[0].values()]
        style = "github" if is_markdown else "simple"
        return tabulate(cells, "keys", style, disable_numparse=True, colalign=alignment)

    tables = dataclasses.asdict(comparison)
    notes = map(format_cell, tables.pop("notes"))
    return "\n\n".join([*(format_table(rows) for rows in tables.values() if rows), *notes])


def _escape_markdown(text: str) -> str:
    # An underscore between two letters has no meaning.
    pattern = r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|^[#+-]"
    return re.sub(pattern, r"\\\g<0>", " ".join(text.splitlines()))


def _describe_coverage(task: str, curves: Sequence[Curve], steps: int) -> list[str]:
    notes = []
    for curve in curves:
        prefix, last = f"{curve.source}: seed {curve.seed}", int(curve.env_steps[-1])
        if not curve.is_finished:
            notes.append(f"{prefix} is unfinished, at {last:,} of {curve.budget:,} steps.")
        if not _read_scores([curve], steps).size:
            notes.append(f"{prefix} has no evaluation by step {steps:,}, and is left out.")
    if any(curve.budget != steps and not curve.is_on_target for curve in curves):
        notes.append(f"{task}: every run is read at {steps:,} steps, where the shortest ends.")
    return notes


def _read_scores(curves: Sequence[Curve], steps: int, metric: str | None = None) -> np.ndarray:
    """The final policy's score where a run ends here, else interpolated between two evaluations."""
    scores = []
    for curve in curves:
        values = curve.returns if metric is None else curve.metrics.get(metric)
        if values is not None and curve.budget == steps:
            scores.append(values[-1])
        elif values is not None and steps >= curve.env_steps[0]:
            scores.append(np.interp(steps, curve.env_steps, values))
    return np.array([score for score in scores if not np.isnan(score)])


def _summarize(values: np.ndarray) -> tuple[Any, float | None]:
    mean = float(values.mean()) if len(values) else None
    return mean, float(values.std(ddof=1)) if len(values) > 1 else None
