"""What a Q network's outputs mean: one value, or a distribution over fixed atoms."""

import dataclasses
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dbcem_jax.data.reward_scaling import TYPICAL_VALUE

# The atoms are densest within half of TYPICAL_VALUE, and reach 22 times that value.
_SUPPORT_SCALE, _SUPPORT_EXTENT = TYPICAL_VALUE / 2, 4.5


class ValueHead(Protocol):
    """Owns the critic's output, its TD target and its loss."""

    @property
    def output_size(self) -> int:
        """Outputs of one Q network."""

    def get_value(self, outputs: jax.Array) -> jax.Array:
        """Reads the expected value.

        Args:
            outputs: `[..., output_size]`.

        Returns:
            The values, `[...]`.
        """

    def compute_target(
        self, next_outputs: jax.Array, reward: jax.Array, discount: jax.Array, hyperparams: Any
    ) -> jax.Array:
        """Computes the TD target, with the pessimism.

        Args:
            next_outputs: Of the target Q networks, `[networks, batch, output_size]`.
            reward: The discounted sum until the next observation, `[batch]`.
            discount: The weight of the next value, `[batch]`. It is 0 after a termination.
            hyperparams: The current hyperparameters.

        Returns:
            The targets, `[batch, output_size]`.
        """

    def compute_loss(self, outputs: jax.Array, targets: jax.Array, hyperparams: Any) -> jax.Array:
        """Computes one Q network's loss.

        Args:
            outputs: `[batch, output_size]`.
            targets: From `compute_target`.
            hyperparams: The current hyperparameters.

        Returns:
            A scalar to minimize.
        """


class ScalarHead:
    output_size = 1

    def get_value(self, outputs: jax.Array) -> jax.Array:
        return outputs[..., 0]

    def compute_target(
        self, next_outputs: jax.Array, reward: jax.Array, discount: jax.Array, hyperparams: Any
    ) -> jax.Array:
        next_value = aggregate_q_values(self.get_value(next_outputs), hyperparams.pessimism)
        return (reward + discount * next_value)[:, None]

    def compute_loss(self, outputs: jax.Array, targets: jax.Array, hyperparams: Any) -> jax.Array:
        return compute_huber_loss(outputs - targets, hyperparams.huber_width).mean()


@dataclasses.dataclass(frozen=True)
class CategoricalHead:
    """C51 (Bellemare et al. 2017), on atoms whose spacing grows with their magnitude."""

    output_size: int

    @property
    def atoms(self) -> np.ndarray:
        positions = np.linspace(-_SUPPORT_EXTENT, _SUPPORT_EXTENT, self.output_size)
        return (_SUPPORT_SCALE * np.sinh(positions)).astype(np.float32)

    def get_value(self, outputs: jax.Array) -> jax.Array:
        return jnp.sum(jax.nn.softmax(outputs) * self.atoms, axis=-1)

    def compute_target(
        self, next_outputs: jax.Array, reward: jax.Array, discount: jax.Array, hyperparams: Any
    ) -> jax.Array:
        # Unless a weight is clipped, the mixture's mean equals `aggregate_q_values`.
        values = self.get_value(next_outputs)
        scores = (values - values.mean(axis=0)) / (values.std(axis=0) + 1e-15)
        weights = jnp.maximum(1 - hyperparams.pessimism * scores, 1e-6)
        mixture = jnp.sum((weights / weights.sum(0))[..., None] * jax.nn.softmax(next_outputs), 0)
        return self.project(reward[:, None] + discount[:, None] * self.atoms, mixture)

    def compute_loss(self, outputs: jax.Array, targets: jax.Array, hyperparams: Any) -> jax.Array:
        return optax.softmax_cross_entropy(outputs, targets).mean()

    def project(self, values: jax.Array, probabilities: jax.Array) -> jax.Array:
        """Divides each value's probability between its two nearest atoms, which keeps the mean."""
        atoms = self.atoms
        # A scatter would be less arithmetic, but is not deterministic on a GPU.
        fractions = jnp.clip((values[..., None] - atoms[:-1]) / np.diff(atoms), 0, 1)
        above = jnp.sum(probabilities[..., None] * fractions, axis=-2)
        return -jnp.diff(above, prepend=1, append=0)


def aggregate_q_values(q_values: jax.Array, pessimism: jax.Array | float) -> jax.Array:
    # The constant keeps the gradient finite where the Q networks agree.
    return q_values.mean(axis=0) - pessimism * jnp.sqrt(q_values.var(axis=0) + 1e-30)


def compute_huber_loss(errors: jax.Array, width: float | None) -> jax.Array:
    """The squared error, continued linearly beyond `width`. That is twice Optax's Huber loss."""
    clipped = jax.lax.stop_gradient(errors if width is None else jnp.clip(errors, -width, width))
    return clipped * (2 * errors - clipped)
