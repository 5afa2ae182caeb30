"""Running means and variances, for normalizing observations and scaling rewards."""

import jax
import jax.numpy as jnp
from flax import struct

MAX_NORMALIZED_MAGNITUDE = 10.0
# Relative in float32, and absolute for a float64 simulation of values near 1.
_ROUNDING_ERROR, _MIN_STD = 1e-7, 1e-15


class RunningStatistics(struct.PyTreeNode):
    count: jax.Array
    mean: jax.Array
    variance: jax.Array

    @classmethod
    def empty(cls, size: int) -> "RunningStatistics":
        return cls(jnp.float32(0), jnp.zeros(size, jnp.float32), jnp.ones(size, jnp.float32))

    def add(self, rows: jax.Array, valid: jax.Array) -> "RunningStatistics":
        """Adds the valid rows."""
        rows, valid = rows.reshape(-1, self.mean.size), valid.ravel()
        row_count = valid.sum(dtype=jnp.float32)

        def compute_mean(values: jax.Array) -> jax.Array:
            # XLA would turn a division into this multiplication in only some programs.
            return jnp.where(valid[:, None], values, 0).sum(axis=0) * (
                1 / jnp.maximum(row_count, 1)
            )

        # Summing offsets from one of the rows keeps the mean of a large constant exact.
        origin = jnp.where(row_count > 0, rows[jnp.argmax(valid)], 0)
        mean = origin + compute_mean(rows - origin)
        return self.merge(RunningStatistics(row_count, mean, compute_mean((rows - mean) ** 2)))

    def merge_rows(self) -> "RunningStatistics":
        """Pools statistics that are stacked along a leading axis."""
        count = self.count.sum()
        fractions = self.count[:, None] / jnp.maximum(count, 1)
        origin = self.mean[self.count.argmax()]
        mean = origin + jnp.sum(fractions * (self.mean - origin), axis=0)
        variance = jnp.sum(fractions * (self.variance + (self.mean - mean) ** 2), axis=0)
        return RunningStatistics(count, mean, variance)

    def merge(self, other: "RunningStatistics") -> "RunningStatistics":
        """The pairwise update of Chan, Golub and LeVeque."""
        count, shift = self.count + other.count, other.mean - self.mean
        fraction = other.count / jnp.maximum(count, 1)
        # No sum has two multiplications, or two programs could fuse different ones and round apart.
        old = jnp.where(fraction < 1, self.variance, other.variance)
        variance = old + fraction * (other.variance - old + (1 - fraction) * shift**2)
        return RunningStatistics(count, self.mean + fraction * shift, variance)

    @property
    def std(self) -> jax.Array:
        """What `normalize` divides by. It is huge for a constant, which is thereby ignored.

        A network has learned nothing about such an input, so any change in it would act as noise.
        """
        std, magnitude = jnp.sqrt(self.variance), jnp.abs(self.mean)
        is_constant = std <= _ROUNDING_ERROR * magnitude + _MIN_STD
        epsilon = jnp.minimum(1e-8, 0.01 * std)  # It must not swamp an input that varies little.
        return jnp.where(is_constant, 1e30, std + 1e-6 * magnitude + epsilon)

    def normalize(self, values: jax.Array) -> jax.Array:
        return jnp.clip(
            (values - self.mean) / self.std, -MAX_NORMALIZED_MAGNITUDE, MAX_NORMALIZED_MAGNITUDE
        )
