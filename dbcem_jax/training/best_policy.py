"""Chooses the policy that a run delivers, with its evaluations as the validation episodes.

It is the newest policy that no other beats by more than that other's noise. The plain maximum
would favor a lucky early policy over the better-trained ones after it.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from dbcem_jax.jax_utils.tree import get_named_leaves
from dbcem_jax.networks.policy import Policy

STANDARD_ERROR_COUNT = 2


class PolicyBatch(NamedTuple):
    """A policy for each seed, stacked on the host, and the step that each is from."""

    policies: Policy
    env_steps: np.ndarray


class BestPolicies(NamedTuple):
    batch: PolicyBatch
    min_returns: np.ndarray
    """By seed, the highest lower confidence bound of any evaluation."""

    @classmethod
    def restore(cls, current: PolicyBatch, arrays: Mapping[str, np.ndarray]) -> "BestPolicies":
        """Inverts `to_arrays`. Without those arrays, the current policies are the best."""
        initial = cls(current, np.full(len(current.env_steps), -np.inf))
        leaves = [arrays.get(name, leaf) for name, leaf in initial.to_arrays().items()]
        return jax.tree.unflatten(jax.tree.structure(initial), leaves)

    def to_arrays(self) -> dict[str, Any]:
        return get_named_leaves({"best": self})

    def add(self, batch: PolicyBatch, returns: np.ndarray, is_due: np.ndarray) -> "BestPolicies":
        """`returns` is `[seeds, episodes]`. Only the rows of `is_due` count."""
        means = returns.mean(axis=1)
        errors = returns.std(axis=1) / math.sqrt(returns.shape[1])
        bounds = np.where(is_due, means - STANDARD_ERROR_COUNT * errors, -np.inf)
        selected = self._select(is_due & (means >= self.min_returns), batch)
        return BestPolicies(selected, np.maximum(self.min_returns, bounds))

    def fill_unevaluated(self, current: PolicyBatch) -> "BestPolicies":
        """Before its first evaluation, a seed delivers its newest policy."""
        return self._replace(batch=self._select(np.isneginf(self.min_returns), current))

    def _select(self, mask: np.ndarray, batch: PolicyBatch) -> PolicyBatch:
        def select(new: np.ndarray, old: np.ndarray) -> np.ndarray:
            return np.where(mask.reshape(-1, *[1] * (new.ndim - 1)), new, old)

        return jax.tree.map(select, batch, self.batch)
