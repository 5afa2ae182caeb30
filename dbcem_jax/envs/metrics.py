"""The numbers that an environment reports beside its reward. This imports no JAX."""

import math
from typing import Any

METRIC_PREFIX = "env/"
"""Of their columns, which sets them apart from every other."""
SUCCESS = "is_success"


def average_metric(name: str, values: Any, mask: Any) -> Any:
    """The mean of the masked NumPy or JAX `values` that are not NaN, or NaN if there are none.

    Some environments report success only when it occurs, so there NaN counts as 0.
    """
    arrays = values.__array_namespace__()
    is_reported = mask & ~arrays.isnan(values)
    count = (mask if name == SUCCESS else is_reported).sum(dtype=values.dtype)
    mean = arrays.where(is_reported, values, 0).sum() / arrays.maximum(count, 1)
    return arrays.where(is_reported.any(), mean, math.nan)
