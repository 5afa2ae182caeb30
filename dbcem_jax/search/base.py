"""What the ask/tell optimizers share: flat vectors for pytrees, and the best candidate so far."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from dbcem_jax.config.fields import setting, validate_settings
from dbcem_jax.errors import InputError
from dbcem_jax.search.bounds import Bounds, check_scale, fit_bounds, ravel_bounds, ravel_scale
from dbcem_jax.search.fitness_shaping import replace_nan_fitness
from dbcem_jax.types import Metrics, Params

MAX_PARAMS_PER_BATCH = 2**20


class SearchState(struct.PyTreeNode):
    key: jax.Array
    """All of a generation's noise comes from it, so `tell` regenerates it and none is stored."""
    distribution: Any
    generation: jax.Array
    best_vector: jax.Array
    best_fitness: jax.Array
    best_distribution_index: jax.Array
    """By the mean rank of its candidates in the last generation."""
    bounds: Bounds | None
    """The vectors and distributions above are unconstrained. This maps them into the box."""
    unravel_fn: Callable[[jax.Array], Params] = struct.field(pytree_node=False)

    @property
    def vectors_per_batch(self) -> int:
        # It bounds the memory of a map over many vectors.
        return max(MAX_PARAMS_PER_BATCH // self.best_vector.size, 1)

    def to_params(self, vector: jax.Array) -> Params:
        return self.unravel_fn(vector if self.bounds is None else self.bounds.apply(vector))


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Search[DistributionT](abc.ABC):
    """Maximizes any objective over a pytree. Each method is pure, and compiled on first use."""

    samples: int
    scale: Any = setting(1.0, "initial standard deviation: a number, or a pytree")
    bounds: Any = setting(None, "(low, high): numbers, or pytrees")

    def __post_init__(self) -> None:
        check_scale(self.scale)
        vars(self).update(validate_settings(vars(self), type(self)))

    # Equal optimizers share their compiled methods. Arrays have no hash, so bytes stand for them.
    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Search) and self._identity == other._identity

    @functools.cached_property
    def _identity(self) -> tuple[Any, ...]:
        values = [getattr(self, field.name) for field in dataclasses.fields(self)]
        leaves, structure = jax.tree.flatten(values)
        arrays = map(np.asarray, leaves)
        return type(self), structure, *((a.dtype, a.shape, a.tobytes()) for a in arrays)

    @property
    def population_shape(self) -> tuple[int, int]:
        """The number of distributions, and of the candidates that each gives."""
        return 1, self.samples

    @property
    def size(self) -> int:
        """The number of candidates in a generation."""
        return self.population_shape[0] * self.samples

    @property
    def resident_candidate_count(self) -> int:
        # How many candidate vectors `tell` holds at once.
        return 0

    @abc.abstractmethod
    def init_distribution(
        self, vector: jax.Array, scale: ArrayLike, key: jax.Array
    ) -> DistributionT: ...

    @abc.abstractmethod
    def get_candidate(self, state: SearchState, index: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def get_means(self, distribution: DistributionT) -> jax.Array: ...

    @abc.abstractmethod
    def summarize(self, distribution: DistributionT) -> Metrics: ...

    @abc.abstractmethod
    def update_distribution(self, state: SearchState, fitness: jax.Array) -> DistributionT: ...

    def init(
        self, key: jax.Array, params: Params, scale: Any = None, bounds: Any = None
    ) -> SearchState:
        """Starts a search.

        Args:
            key: PRNG key.
            params: The pytree to start around. Candidates have its structure.
            scale: Replaces the optimizer's `scale`. It may be traced.
            bounds: Replaces the optimizer's `bounds`. They may be traced, and are then not checked.

        Returns:
            The first state.
        """
        floats = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf, float)), params)
        vector, unravel_fn = ravel_pytree(floats)
        scale, box = ravel_scale(self.scale if scale is None else scale, floats), None
        if (bounds := self.bounds if bounds is None else bounds) is not None:
            box, scale = fit_bounds(*ravel_bounds(bounds, floats), scale)
            vector = box.invert(vector)
        key, init_key = jax.random.split(key)
        worst = jnp.array(-jnp.inf, jnp.promote_types(vector.dtype, jnp.float32))
        distribution = self.init_distribution(vector, scale, init_key)
        return SearchState(
            key, distribution, jnp.int32(0), vector, worst, jnp.int32(0), box, unravel_fn
        )

    @jax.jit(static_argnums=0)
    def ask(self, state: SearchState) -> tuple[SearchState, Params]:
        """Samples a generation. Asking again before `tell` gives the same one.

        Args:
            state: The current state.

        Returns:
            The state, and the candidates stacked along a leading axis of length `size`.
        """
        return state, jax.vmap(state.to_params)(self.get_candidates(state))

    def tell(self, state: SearchState, fitness: ArrayLike, **options: Any) -> SearchState:
        """Updates the distribution from a generation's fitness.

        Args:
            state: The state that `ask` returned.
            fitness: One value per candidate, in their order. Higher is better, and NaN is worst.
            **options: Traced values that replace the optimizer's own, for `update_distribution`.

        Returns:
            The next state.
        """
        is_traced = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(fitness))
        values: Any = jnp.asarray(fitness) if is_traced else np.asarray(fitness, float)
        if values.shape != (self.size,):
            raise InputError(f"tell needs {self.size} fitness values, not shape {values.shape}.")
        # Ranks are taken before any cast, which could round different values to one.
        xp = jnp if is_traced else np
        ordered = (
            xp.where(xp.isnan(values), -np.inf, values) if values.dtype.kind != "i" else values
        )
        ranks = xp.searchsorted(xp.sort(ordered), ordered).astype(np.float32)
        values = jnp.asarray(values, state.best_fitness.dtype)
        tell_fn = self._tell if options else self._tell_compiled
        return tell_fn(state, values, ranks, **options)

    def best(self, state: SearchState) -> tuple[Params, jax.Array]:
        """Gets the fittest candidate so far.

        Args:
            state: The current state.

        Returns:
            The candidate and its fitness.
        """
        return state.to_params(state.best_vector), state.best_fitness

    def get_mean(self, state: SearchState) -> Params:
        """Gets the estimate of the optimum to use if the fitness is noisy, when `best` is lucky.

        Args:
            state: The current state.

        Returns:
            The mean of the distribution whose candidates ranked best in the last generation.
        """
        return state.to_params(self.get_means(state.distribution)[state.best_distribution_index])

    def get_candidates(self, state: SearchState) -> jax.Array:
        return jax.vmap(self.get_candidate, (None, 0))(
            state, jnp.arange(self.size, dtype=jnp.int32)
        )

    def _tell(
        self, state: SearchState, fitness: jax.Array, ranks: jax.Array, **options: Any
    ) -> SearchState:
        best_index = jnp.argmax(ranks)
        best_fitness = replace_nan_fitness(fitness)[best_index]
        # A later candidate wins a tie, which may be a rounded improvement.
        is_best = (best_fitness >= state.best_fitness) & (best_fitness > -jnp.inf)
        scores = ranks
        if (bounds := state.bounds) is not None:
            penalties = jax.lax.map(
                lambda index: bounds.compute_penalty(self.get_candidate(state, index)),
                jnp.arange(self.size, dtype=jnp.int32),
                batch_size=state.vectors_per_batch,
            )
            scores = ranks - self.size * penalties
        return state.replace(
            key=jax.random.split(state.key)[0],
            distribution=self.update_distribution(state, scores, **options),
            generation=state.generation + 1,
            best_vector=jnp.where(
                is_best, self.get_candidate(state, best_index), state.best_vector
            ),
            best_fitness=jnp.maximum(best_fitness, state.best_fitness),
            best_distribution_index=jnp.int32(ranks.reshape(self.population_shape).sum(1).argmax()),
        )

    _tell_compiled = jax.jit(_tell, static_argnums=0)
