"""The inputs and outputs of collection, for segments and for whole episodes alike."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike

from dbcem_jax.envs.metrics import METRIC_PREFIX, average_metric
from dbcem_jax.jax_utils.tree import get_batch_size
from dbcem_jax.networks.normalization import RunningStatistics
from dbcem_jax.types import Metrics, Params


class Actors(struct.PyTreeNode):
    """The actors that collect together. Each field has a row per actor.

    Environment i is controlled by actor i modulo the number of actors.
    """

    params: Params
    noise_std: jax.Array
    candidate_id: jax.Array
    """The algorithm's own label for each actor."""

    @classmethod
    def create(cls, params: Params, noise_std: ArrayLike) -> "Actors":
        """Labels actors by their index.

        Args:
            params: Stacked along a leading axis.
            noise_std: The exploration noise, as a scalar or one value per actor.

        Returns:
            The actors.
        """
        count = get_batch_size(params)
        return cls(
            params, jnp.full(count, noise_std, jnp.float32), jnp.arange(count, dtype=jnp.int32)
        )


class Behavior(struct.PyTreeNode):
    """All that the collector needs from the learner."""

    actors: Actors
    observation_statistics: RunningStatistics | None
    is_random: jax.Array
    """Whether actions are drawn uniformly, whatever the actors output."""
    exploration_progress: jax.Array | None
    """In units of `exploration_steps`. From 1 on, there is no correlated noise."""
    key: jax.Array


class Segment(struct.PyTreeNode):
    """Consecutive steps of each environment. Every field is `[steps, num_envs, ...]`."""

    observation: jax.Array
    """Flat and raw."""
    action: jax.Array
    """Normalized to [-1, 1]."""
    reward: jax.Array
    next_observation: jax.Array
    """The true successor, also at the end of an episode."""
    terminated: jax.Array
    truncated: jax.Array
    valid: jax.Array
    """False for padding and for non-finite steps, whose other fields are arbitrary."""

    @classmethod
    def empty(cls, shape: tuple[int, int], observation_size: int, action_size: int) -> "Segment":
        observation = jnp.zeros((*shape, observation_size), jnp.float32)
        action = jnp.zeros((*shape, action_size), jnp.float32)
        flags = [jnp.zeros(shape, bool)] * 3
        return cls(observation, action, jnp.zeros(shape, jnp.float32), observation, *flags)


class Rollout(struct.PyTreeNode):
    """All that the learner needs from the collector."""

    segment: Segment
    episode_steps: jax.Array
    """Each step's index within its episode, in the segment's shape."""
    returns: jax.Array
    """By actor: the return of its episode, or an estimate of it from the segment."""
    fitness: jax.Array
    """By actor: `returns`, lowered where a step was non-finite."""
    env_steps: jax.Array
    nonfinite_count: jax.Array
    metrics: Metrics


def average_episode_metrics(metrics: Mapping[str, jax.Array], is_end: jax.Array) -> Metrics:
    """As columns of `iterations.csv`. A mean is NaN if no episode ended."""
    return {
        METRIC_PREFIX + name: average_metric(name, values, is_end)
        for name, values in metrics.items()
    }
