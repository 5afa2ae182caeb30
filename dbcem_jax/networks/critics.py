"""The Q network that also predicts the dynamics."""

import flax.linen as nn
import jax
import jax.numpy as jnp


class DynamicsCritic(nn.Module):
    """A Q network that reads its own prediction of the next observation and the reward.

    The prediction is regressed on many exact values per step, and Q on one noisy value. So the
    prediction learns the effect of an action far sooner.
    """

    forecaster: nn.Module
    """Outputs the change of each observation element, then the reward. Flax derives its
    initial parameters from this name."""
    head: nn.Module

    def __call__(self, inputs: jax.Array) -> jax.Array:
        return self.head(jnp.hstack([inputs, self._predict(inputs)]))

    def compute_value_and_prediction(self, inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The value's gradient does not reach the dynamics network."""
        prediction = self._predict(inputs)
        return self.head(jnp.hstack([inputs, jax.lax.stop_gradient(prediction)])), prediction

    def _predict(self, inputs: jax.Array) -> jax.Array:
        change = self.forecaster(inputs)
        return change + jnp.pad(inputs[:, : change.shape[1] - 1], [(0, 0), (0, 1)])
