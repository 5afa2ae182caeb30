"""A user's function of a pytree, as a function of float64 vectors that counts its evaluations."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from dbcem_jax.errors import InputError
from dbcem_jax.types import Params


class Objective:
    """It keeps the best point, so no stage of a search has to."""

    def __init__(
        self, function: Callable[[Any], Any], x0: Params, vectorized: bool, progress_bar: tqdm
    ) -> None:
        self._function, self._vectorized, self._progress_bar = function, vectorized, progress_bar
        leaves, self._structure = jax.tree.flatten(x0)
        ends = np.cumsum([leaf.size for leaf in leaves])
        self._parts = [(slice(e - x.size, e), x.shape) for e, x in zip(ends, leaves, strict=True)]
        self.best_vector, self.best_value = np.concatenate(leaves, axis=None), np.inf
        self.evaluation_count = 0
        self.is_float32 = True
        """Whether every value so far was one, as a JAX function's are by default."""

    def unravel(self, vectors: np.ndarray) -> Params:
        batch = vectors.shape[:-1]
        leaves = [vectors[..., part].reshape(batch + shape)[()] for part, shape in self._parts]
        return jax.tree.unflatten(self._structure, leaves)

    def evaluate(self, vectors: np.ndarray) -> np.ndarray:
        """The value of each row. NaN becomes infinity."""
        copies = np.array(vectors)  # The function may write to its argument.
        if self._vectorized:
            count = len(copies)
            expected = f"a real number for each row of the leading axis, which has length {count}"
            values = _convert_values(self._function(self.unravel(copies)), count, expected)
        else:
            results = map(self._function, map(self.unravel, copies))
            values = np.array(
                [_convert_values(result, 1, "one real number")[0] for result in results]
            )
        values[np.isnan(values)] = np.inf
        with np.errstate(over="ignore"):
            self.is_float32 = self.is_float32 and np.array_equal(np.float32(values), values)
        if values.min() < self.best_value:
            self.best_vector, self.best_value = vectors[values.argmin()].copy(), float(values.min())
            self._progress_bar.set_postfix_str(f"fun {self.best_value:.6g}", refresh=False)
        self.evaluation_count += len(values)
        self._progress_bar.update(len(values))
        return values


def _convert_values(result: Any, count: int, expected: str) -> np.ndarray:
    values = np.empty(0) if isinstance(result, tuple) else np.asarray(result)
    if values.size != count or not np.can_cast(values.dtype, float, "same_kind"):
        actual = (
            f"{values.dtype} values of shape {values.shape}" if values.size > 1 else repr(result)
        )
        raise InputError(f"objective returned {actual}, expected {expected}.")
    return values.astype(float).ravel()
