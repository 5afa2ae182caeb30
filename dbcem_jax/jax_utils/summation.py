"""Long float32 sums."""

import jax


def add_compensated(
    total: jax.Array, error: jax.Array, value: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """One step of Kahan summation. Returns the new total and its rounding error.

    A plain float32 sum of a million rewards of 0.1 is 1% too high.
    """
    corrected = value - error
    new_total = total + corrected
    return new_total, (new_total - total) - corrected
