"""`minimize`: rounds of three searches, because each solves functions that the others do not.

    quasi-Newton descents from random starts    smooth functions, and those with a few basins
    MA-ES, until it converges or stalls         rugged and ill-conditioned functions
    NCNES, if MA-ES beat the descents           a funnel under many local minima

Each round has twice the budget of the last, and MA-ES has twice the population.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from tqdm.auto import tqdm

from dbcem_jax.config.fields import build_dataclass, setting
from dbcem_jax.errors import InputError, RunError
from dbcem_jax.jax_utils.backend import COMPILER_OPTIONS
from dbcem_jax.search.base import Search, SearchState
from dbcem_jax.search.bounds import fit_bounds, ravel_bounds, ravel_scale
from dbcem_jax.search.descent import COARSE, FINE, run_descent
from dbcem_jax.search.maes import MAES
from dbcem_jax.search.ncnes import NCNES
from dbcem_jax.search.objective import Objective
from dbcem_jax.types import Params

if TYPE_CHECKING:
    import scipy.optimize

EVALUATIONS_PER_DIMENSION = 1500
"""The default budget, and that of the first round."""
# Of a round's budget, and of what MA-ES leaves.
_DESCENT_FRACTION, _NCNES_FRACTION = 0.1, 0.95
_MAX_POPULATION_FACTOR, _MIN_NCNES_GENERATIONS = 4.5, 20
_MIN_GRADIENT_COUNT, _MAX_GRADIENT_COUNT = 6, 300
_FLAT_TOLERANCE, _MIN_RELATIVE_STD, _MAX_RELATIVE_STD = 1e-11, 1e-12, 1e100


@dataclasses.dataclass(frozen=True)
class _Options:
    budget: int | None = setting(None, "evaluations", ge=1)
    seed: int = setting(0, "of the random numbers", ge=0)


def minimize(
    objective: Callable[..., Any],
    x0: Params,
    *,
    args: Any = (),
    budget: int | None = None,
    bounds: Any = None,
    scale: Any = None,
    seed: int = 0,
    vectorized: bool = False,
    quiet: bool = False,
) -> "scipy.optimize.OptimizeResult":
    """Minimizes a function without its gradient, with restarts.

    Args:
        objective: Maps one candidate, like `x0` but of float64 NumPy values, to a number. It need
            not use JAX. NaN counts as the worst value.
        x0: The start: a number, an array, a list of numbers, or a pytree.
        args: A tuple of further arguments of `objective`, or a single one.
        budget: The most evaluations. By default, 1,500 for each number in `x0`.
        bounds: `(low, high)`, each a number or a pytree, or SciPy's `Bounds`. Every candidate is
            within them.
        scale: About how far the minimum may be from `x0`: a number or a pytree. By default, a
            fifth of the bounds' width. Where that is infinite, it is 1, or the magnitude of `x0`
            above 1, or ten times that magnitude below 0.1.
        seed: Of the random numbers.
        vectorized: Whether `objective` takes candidates stacked along a leading axis, and returns
            a value for each.
        quiet: Hides the progress bar, which is shown only in a terminal or a notebook.

    Returns:
        An `OptimizeResult` with the best candidate `x`, its value `fun`, and the number of
        evaluations `nfev`. `success` is always true: it does not say that the minimum is global.

    Raises:
        RunError: No candidate had a value below infinity.
    """
    import scipy.optimize

    options, x0 = build_dataclass(_Options, {"budget": budget, "seed": seed}), _convert_start(x0)
    if isinstance(bounds, scipy.optimize.Bounds):
        bounds = bounds.lb.squeeze(), bounds.ub.squeeze()
    with _use_float64_cpu():
        low, high = map(np.asarray, ravel_bounds((None, None) if bounds is None else bounds, x0))
        scale = _get_default_scale(x0, high - low) if scale is None else ravel_scale(scale, x0)
        scale = np.asarray(fit_bounds(low, high, scale)[1])
    budget = options.budget or EVALUATIONS_PER_DIMENSION * len(low)
    args = args if isinstance(args, tuple) else (args,)
    with tqdm(total=budget, unit=" evaluations", disable=quiet or None) as progress_bar:
        function = Objective(lambda x: objective(x, *args), x0, vectorized, progress_bar)
        start, random = function.best_vector.clip(low, high), np.random.default_rng(options.seed)
        _Minimizer(function, budget, start, scale, low, high, random).run_rounds()
    if function.best_value == np.inf:
        raise RunError(
            f"objective returned NaN or infinity for all {function.evaluation_count:,} candidates. "
            "Give an x0 or bounds where it is defined."
        )
    return scipy.optimize.OptimizeResult(
        x=function.unravel(function.best_vector),
        fun=function.best_value,
        nfev=function.evaluation_count,
        success=True,
    )


@dataclasses.dataclass(frozen=True)
class _Minimizer:
    objective: Objective
    budget: int
    start: np.ndarray
    scale: np.ndarray
    low: np.ndarray
    high: np.ndarray
    random: np.random.Generator

    @property
    def remaining_count(self) -> int:
        return self.budget - self.objective.evaluation_count

    def run_rounds(self) -> None:
        objective, size, start = self.objective, len(self.start), self.start
        can_descend = self.budget >= _MIN_GRADIENT_COUNT * (size + 1)
        self.refine_best(self.budget * 4 // 5 if can_descend else 1)
        # A small budget needs the generations more than the population.
        fraction = min(self.budget / (EVALUATIONS_PER_DIMENSION * size), 1)
        samples = round(max(_MAX_POPULATION_FACTOR * fraction, 1) * (4 + int(3 * math.log(size))))
        round_budget, round_start = fraction * EVALUATIONS_PER_DIMENSION * size, 0
        while self.remaining_count >= samples:
            self.run_descents_until(round_start + _DESCENT_FRACTION * round_budget)
            descent_value = objective.best_value
            self.run_maes(start, samples)
            is_last = self.remaining_count < 2 * round_budget
            count = _NCNES_FRACTION * (self.remaining_count if is_last else round_budget / 2)
            if math.isclose(objective.best_value, descent_value, rel_tol=1e-6):
                self.run_descents_until(objective.evaluation_count + count)
            elif count >= _MIN_NCNES_GENERATIONS * NCNES().size:
                for _ in self.run_generations(NCNES(), objective.best_vector, int(count)):
                    pass
            self.refine_best(self.remaining_count)
            start, round_start = self.sample_start(), objective.evaluation_count
            samples, round_budget = 2 * samples, 2 * round_budget
            if is_last:
                break

    def sample_start(self) -> np.ndarray:
        """Uniform within the bounds, and within four times `scale` of `x0`."""
        low = np.maximum(self.low, self.start - 4 * self.scale)
        return self.random.uniform(low, np.minimum(self.high, self.start + 4 * self.scale))

    def run_descents_until(self, evaluation_count: float) -> None:
        end, bounds = min(int(evaluation_count), self.budget), (self.low, self.high)
        while (limit := end - self.objective.evaluation_count) > len(self.start) + 1:
            start = self.sample_start()
            run_descent(self.objective, start, self.scale, bounds, limit, COARSE)

    def refine_best(self, limit: int) -> None:
        start, bounds = self.objective.best_vector.clip(self.low, self.high), (self.low, self.high)
        limit = min(limit, _MAX_GRADIENT_COUNT * len(start), self.remaining_count)
        run_descent(self.objective, start, self.scale, bounds, limit, FINE)

    def run_maes(self, start: np.ndarray, samples: int) -> None:
        window, medians = 20 + 100 * len(start) // samples, []
        generations = self.run_generations(MAES(samples=samples), start, self.remaining_count)
        for values, std in generations:
            medians.append(median := np.partition(values, samples // 2)[samples // 2])
            is_flat = np.isfinite(median) and (
                median - values.min() <= _FLAT_TOLERANCE * abs(values.min())
            )
            has_stalled = len(medians) > 2 * window and (
                np.median(medians[-window // 2 :]) >= np.median(medians[-2 * window : -window])
            )
            if is_flat or has_stalled or not _MIN_RELATIVE_STD < std < _MAX_RELATIVE_STD:
                return

    def run_generations(
        self, search: Search[Any], start: np.ndarray, limit: int
    ) -> Iterator[tuple[np.ndarray, float]]:
        """Yields each generation's values, and then the standard deviation relative to `scale`."""
        seed, count = self.random.integers(2**31), limit // search.size
        with _use_float64_cpu():
            state, candidates = _start_search(search, seed, start, self.scale, self.low, self.high)
        for _ in range(count):
            values = self.objective.evaluate(np.asarray(candidates))
            with _use_float64_cpu():
                state, candidates, std = _advance_search(search, state, -values, count)
            yield values, float(std) / self.scale.max()


@jax.jit(static_argnums=0, compiler_options=COMPILER_OPTIONS)
def _start_search(
    search: Search[Any], seed: jax.Array, start: jax.Array, scale: jax.Array, *bounds: jax.Array
) -> tuple[SearchState, jax.Array]:
    return search.ask(search.init(jax.random.PRNGKey(seed), start, scale, bounds))


@jax.jit(static_argnums=0, compiler_options=COMPILER_OPTIONS)
def _advance_search(
    search: Search[Any], state: SearchState, fitness: jax.Array, generation_count: jax.Array
) -> tuple[SearchState, jax.Array, jax.Array]:
    options = {}
    if isinstance(search, NCNES):
        # A traced count lets every budget share one program.
        progress = state.generation / generation_count
        options["hyperparams"] = search.schedule_hyperparams(state, generation_count, progress)
    state, candidates = search.ask(search.tell(state, fitness, **options))
    return state, candidates, search.summarize(state.distribution)["search_std"]


@contextlib.contextmanager
def _use_float64_cpu() -> Iterator[None]:
    """For the search alone. The objective runs with the caller's own settings."""
    with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]):
        yield


def _get_default_scale(x0: Params, width: np.ndarray) -> np.ndarray:
    magnitude = np.abs(np.concatenate(jax.tree.leaves(x0), axis=None))
    # A random start has some small values by chance, so they count for less than large ones.
    scale = np.where(magnitude > 0, np.maximum(magnitude, np.minimum(10 * magnitude, 1)), 1)
    return np.where(np.isfinite(width) & (width > 0), width / 5, scale)


def _convert_start(x0: Any) -> Params:
    """As in SciPy, a list of numbers is one array."""
    if isinstance(x0, list | tuple) and all(map(np.isscalar, x0)) and not hasattr(x0, "_fields"):
        x0 = np.array(x0)
    leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(x0)]
    is_real = all(np.can_cast(leaf.dtype, float, "same_kind") for leaf in leaves)
    if not (is_real and any(map(np.size, leaves)) and all(np.isfinite(x).all() for x in leaves)):
        raise InputError(f"x0 must hold finite real numbers, and at least one, not {x0!r}.")
    return jax.tree.map(lambda leaf: np.asarray(leaf, float), x0)
