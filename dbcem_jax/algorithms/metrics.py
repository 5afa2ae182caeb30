"""Metrics that several algorithms log."""

import jax
import jax.numpy as jnp

from dbcem_jax.algorithms.base import PhaseInputs
from dbcem_jax.jax_utils.tree import tree_index
from dbcem_jax.learners.td3 import Td3Learner
from dbcem_jax.types import Metrics, Params


def summarize_returns(returns: jax.Array) -> Metrics:
    return {"fitness_mean": returns.mean(), "fitness_max": returns.max()}


def compute_diversity(learner: Td3Learner, actors: Params, inputs: PhaseInputs) -> jax.Array:
    """The mean squared difference between the first and the last actor's normalized actions."""
    sampler = inputs.sampler
    observations = sampler.replay.sample(inputs.key, learner.config.update.batch_size).observation
    first, last = (
        learner.actor.build_policy(tree_index(actors, index), sampler.observation_statistics)
        for index in (0, -1)
    )
    actions = first.get_normalized_action(observations), last.get_normalized_action(observations)
    return jnp.mean((actions[0] - actions[1]) ** 2)
