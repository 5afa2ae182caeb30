"""Box constraints and initial standard deviations, for a pytree that is searched as one vector."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.flatten_util import ravel_pytree

from dbcem_jax.errors import InputError
from dbcem_jax.types import Params

# A wider Gaussian would fold over the box many times, and its ranks would carry no direction.
_MAX_SCALE_PER_WIDTH = 1 / 3
_MARGIN_PER_SCALE = 0.2
_PENALTY_WEIGHT = 3.0


class Bounds(struct.PyTreeNode):
    """Maps every vector into a box, so that the search itself needs no constraints.

    The map is the identity in the interior, quadratic within `margin` of a bound, and mirrored
    beyond. An optimum on a bound is thus a smooth one, where clipping would give a plateau.
    """

    low: jax.Array
    high: jax.Array
    margin: jax.Array

    def apply(self, vector: jax.Array) -> jax.Array:
        low, high, margin = self.low, self.high, self.margin
        start, end = low - margin, high + margin
        period = 2 * (end - start)
        excess = jnp.maximum(jnp.maximum(start - vector, vector - end), 0) % period
        excess = jnp.minimum(excess, period - excess)
        x = jnp.where(vector < start, start + excess, jnp.where(vector > end, end - excess, vector))
        near_low, near_high = ((x - edge) / (4 * margin) * (x - edge) for edge in (start, end))
        x = jnp.where(x < low + margin, low + near_low, x)
        return jnp.clip(jnp.where(x > high - margin, high - near_high, x), low, high)

    def compute_penalty(self, vector: jax.Array) -> jax.Array:
        """In fractions of the population's ranks. It vanishes as the Gaussian narrows.

        Without it, a wide Gaussian is drawn to a bound, between a basin and its mirror image.
        """
        excess = jnp.maximum(self.low - vector, vector - self.high) / self.margin - 1
        squares = (_MARGIN_PER_SCALE * jnp.maximum(excess, 0)) ** 2
        return _PENALTY_WEIGHT * jnp.sum(squares, where=self.high > self.low)

    def invert(self, vector: jax.Array) -> jax.Array:
        """A vector that `apply` maps to the point of the box nearest to `vector`."""
        low, high, margin = self.low, self.high, self.margin
        x = jnp.clip(vector, low, high)
        near_low = low - margin + 2 * jnp.sqrt(margin) * jnp.sqrt(x - low)
        near_high = high + margin - 2 * jnp.sqrt(margin) * jnp.sqrt(high - x)
        return jnp.where(x < low + margin, near_low, jnp.where(x > high - margin, near_high, x))


def ravel_scale(scale: Any, params: Params) -> jax.Array:
    """A scalar stays one. Any other `scale` becomes a vector like that of `params`."""
    check_scale(scale)
    if jax.tree.leaves(scale, lambda node: node is None)[0] is scale and np.ndim(scale) == 0:
        return scale
    return ravel_pytree(_broadcast("scale", scale, params))[0]


def check_scale(scale: Any) -> None:
    for leaf in jax.tree.leaves(scale, lambda node: node is None):
        if not isinstance(leaf, jax.core.Tracer):
            values = np.asarray(leaf)
            if values.dtype.kind not in "iufV" or not np.all((values > 0) & (values < np.inf)):
                raise InputError(f"scale must be above 0 and finite, not {leaf!r}.")


def ravel_bounds(bounds: Any, params: Params) -> tuple[jax.Array, jax.Array]:
    """The lower and the upper bounds, as vectors like that of `params`."""
    sizes = [np.size(leaf) for leaf in jax.tree.leaves(params)]
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise InputError(
            f"bounds must be (low, high), each a number, an array or a pytree like the parameters, "
            f"not {bounds!r}. To convert a pair for each variable: tuple(numpy.transpose(pairs))."
        )
    if sizes == [2] and all(isinstance(side, tuple | list) for side in bounds):
        raise InputError(
            f"for two variables, bounds {bounds!r} could be (low, high) or a pair for each "
            "variable. Give (numpy.array(low), numpy.array(high))."
        )

    def ravel_side(name: str, side: Any, sign: int) -> jax.Array:
        def replace_none(leaf: Any) -> Any:
            has_none = leaf is None or getattr(leaf, "dtype", None) == np.dtype(object)
            return (
                np.where(np.equal(leaf, np.array(None)), sign * np.inf, leaf) if has_none else leaf
            )

        side = jax.tree.map(replace_none, side, is_leaf=lambda node: node is None)
        return ravel_pytree(_broadcast(name, side, params, inward=-sign))[0]

    with jax.ensure_compile_time_eval():
        low, high = ravel_side("low", bounds[0], -1), ravel_side("high", bounds[1], 1)
        is_valid = (low <= high) & (low < np.inf) & (high > -np.inf)
        if not isinstance(is_valid, jax.core.Tracer) and not is_valid.all():
            index = int(is_valid.argmin())
            raise InputError(
                f"bounds of element {index} are ({low[index]:g}, {high[index]:g}), which contain "
                f"no finite {low.dtype} value. Give (low, high), with low at most high."
            )
    return low, high


def fit_bounds(low: Any, high: Any, scale: Any) -> tuple[Bounds, jax.Array]:
    """Returns the map into the box, and `scale`, lowered where the box is narrow."""
    scale = jnp.where(high > low, jnp.minimum(scale, _MAX_SCALE_PER_WIDTH * (high - low)), scale)
    return Bounds(low, high, _MARGIN_PER_SCALE * scale), scale


def _broadcast(name: str, value: Any, params: Params, inward: int = 0) -> list[jax.Array]:
    """One array for each leaf of `params`. With `inward`, casts round in that direction."""

    def convert(part: Any, leaf: jax.Array) -> jax.Array:
        xp: Any = jnp if isinstance(part, jax.core.Tracer) else np
        exact = xp.broadcast_to(part if xp is jnp else np.asarray(part, float), leaf.shape)
        cast = exact.astype(leaf.dtype)
        if inward:
            beyond = xp.nextafter(cast, xp.asarray(inward * np.inf, leaf.dtype))
            cast = xp.where(cast < exact if inward > 0 else cast > exact, beyond, cast)
        return jnp.asarray(cast)

    leaves, structure = jax.tree.flatten(params)
    try:
        if jax.tree_util.treedef_is_leaf(structure):
            return [convert(value, leaves[0])]
        return list(map(convert, jax.tree.leaves(jax.tree.broadcast(value, params)), leaves))
    except (ValueError, TypeError) as error:
        shapes = jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", params)
        raise InputError(
            f"{name} must be a number, or a pytree of numbers and arrays that broadcasts to the "
            f"parameters {shapes}, not {value!r}."
        ) from error
