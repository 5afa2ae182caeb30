"""Times an environment's step on one core. Worker processes import this, so it imports no JAX."""

import statistics
import time
from collections.abc import Callable

_MAX_STEP_COUNT, _MAX_SECONDS = 100, 0.1


def measure_step_seconds(step_fn: Callable[[], object]) -> float:
    """The median duration of `step_fn`."""
    durations: list[float] = []
    while len(durations) < _MAX_STEP_COUNT and sum(durations) < _MAX_SECONDS:
        start = time.perf_counter()
        step_fn()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations)
