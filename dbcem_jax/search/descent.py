"""A quasi-Newton descent within bounds, with forward differences for the gradient."""

import contextlib
import math
from typing import NamedTuple

import numpy as np

from dbcem_jax.search.objective import Objective

# SLSQP's dense algebra grows with the cube of the size, and a batch of probes with the square.
_MAX_DENSE_SIZE = 256
_MAX_DISTANCE, _MAX_SCALE = 20.0, 1e100
"""A descent stays within this many times `scale`, so that its trial points stay plausible."""


class Precision(NamedTuple):
    """Lengths are in units of `scale`."""

    first_step_length: float
    tolerance: float
    """On the decrease of a step, relative to the first gradient over `first_step_length`."""


COARSE = Precision(2.0, 1e-5)
"""Enough to rank the basin of a random start."""
FINE = Precision(3e3, 1e-20)
"""BFGS corrects a curvature that it underestimates far sooner than one that it overestimates."""


class _DescentEnded(Exception):
    pass


def run_descent(
    objective: Objective,
    start: np.ndarray,
    scale: np.ndarray,
    bounds: tuple[np.ndarray, np.ndarray],
    evaluation_limit: int,
    precision: Precision,
) -> None:
    """The result is the best point that `objective` keeps."""
    end = objective.evaluation_count + evaluation_limit
    while True:
        point = _descend_nearby(objective, start, scale, bounds, end, precision)
        is_far = _is_far((point - start) / scale)
        if not is_far.any() or scale.max() > _MAX_SCALE:
            return
        start, scale = point, np.where(is_far, _MAX_DISTANCE * scale, scale)


def _is_far(offset: np.ndarray) -> np.ndarray:
    return np.abs(offset) > 0.99 * _MAX_DISTANCE


def _descend_nearby(
    objective: Objective,
    start: np.ndarray,
    scale: np.ndarray,
    bounds: tuple[np.ndarray, np.ndarray],
    end: int,
    precision: Precision,
) -> np.ndarray:
    """Returns the last accepted point. It stops at `end` evaluations, or at `_MAX_DISTANCE`."""
    import scipy.optimize

    size, point, accepted, value = len(start), start, start, math.nan

    def compute_value(offset: np.ndarray) -> float:
        nonlocal point, value
        if objective.evaluation_count >= end or not np.isfinite(offset).all():
            raise _DescentEnded
        point = np.clip(start + scale * offset, *bounds)
        value = objective.evaluate(point[None])[0]
        return value

    def compute_gradient() -> np.ndarray:
        """At the last point, which is where SciPy asks for it."""
        nonlocal accepted
        if objective.evaluation_count + size > end or not np.isfinite(value):
            raise _DescentEnded
        if _is_far(((accepted := point) - start) / scale).any():
            raise _DescentEnded
        epsilon = float(np.finfo(np.float32 if objective.is_float32 else float).eps)
        steps = np.minimum(math.sqrt(epsilon) * np.maximum(scale, np.abs(point)), scale)
        steps = np.where(point + steps > bounds[1], -steps, steps)
        batches = (
            point + steps * np.eye(min(size - first, _MAX_DENSE_SIZE), size, first)
            for first in range(0, size, _MAX_DENSE_SIZE)
        )
        values = np.concatenate([objective.evaluate(batch.clip(*bounds)) for batch in batches])
        if not np.isfinite(values).all():
            raise _DescentEnded
        return (values - value) / steps * scale

    with contextlib.suppress(_DescentEnded):
        first_value, first_gradient = compute_value(np.zeros(size)), compute_gradient()
        unit = math.hypot(*first_gradient) / precision.first_step_length or 1.0
        scipy.optimize.minimize(
            lambda offset: (compute_value(offset) - first_value) / unit if offset.any() else 0.0,
            np.zeros(size),
            method="SLSQP" if size <= _MAX_DENSE_SIZE else "L-BFGS-B",
            jac=lambda offset: (compute_gradient() if offset.any() else first_gradient) / unit,
            bounds=np.clip((np.array(bounds) - start) / scale, -_MAX_DISTANCE, _MAX_DISTANCE).T,
            tol=precision.tolerance,
            options={"maxiter": end},
        )
    return accepted
