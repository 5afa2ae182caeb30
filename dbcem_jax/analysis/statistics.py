"""The aggregate statistics of Agarwal et al. 2021."""

from collections.abc import Mapping

import numpy as np
import scipy.stats

RESAMPLE_COUNT = 2000

type Scores = Mapping[str, np.ndarray]
"""By task, a score for each seed."""


def compute_interquartile_mean(scores: Scores) -> tuple[float, float | None, float | None]:
    """Over all seeds and tasks, with a 95% interval if every task has two seeds to resample."""
    mean = float(scipy.stats.trim_mean(np.hstack(list(scores.values())), 0.25))
    if min(map(len, scores.values())) < 2:
        return mean, None, None
    random = np.random.default_rng(0)
    resampled = np.hstack([random.choice(s, (RESAMPLE_COUNT, len(s))) for s in scores.values()])
    low, high = np.percentile(scipy.stats.trim_mean(resampled, 0.25, axis=1), [2.5, 97.5])
    return mean, float(low), float(high)


def compute_improvement_probability(scores: Scores, other: Scores) -> float:
    """That a seed of one beats a seed of the other on a random task. A tie counts as half."""
    margins = [np.subtract.outer(scores[task], other[task]) for task in scores]
    return float(np.mean([np.heaviside(margin, 0.5).mean() for margin in margins]))
