"""The cross-entropy method over an actor's parameters."""

import jax.numpy as jnp

from dbcem_jax.algorithms.base import AlgorithmFunctions
from dbcem_jax.algorithms.context import BuildContext
from dbcem_jax.algorithms.evolution_strategy import build_evolution_strategy
from dbcem_jax.search import CEM


def build_cem(context: BuildContext) -> AlgorithmFunctions:
    return build_evolution_strategy(
        context,
        CEM(samples=context.config.population, divide_variance=context.config.divide_variance),
        scale_fn=lambda hyperparams: jnp.sqrt(hyperparams.initial_variance),
        options_fn=lambda hyperparams, _: {"final_variance": hyperparams.final_variance},
    )
