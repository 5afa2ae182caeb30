"""NCNES over an actor's parameters, with the article's learning-rate decay over the budget."""

from typing import Any

import jax

from dbcem_jax.algorithms.base import AlgorithmFunctions
from dbcem_jax.algorithms.context import BuildContext
from dbcem_jax.algorithms.evolution_strategy import build_evolution_strategy
from dbcem_jax.config.algorithms import NcnesConfig
from dbcem_jax.jax_utils.sharding import NO_AXES
from dbcem_jax.search.ncnes import NCNES, StepHyperparams, compute_learning_rate_decay


def build_ncnes(context: BuildContext) -> AlgorithmFunctions:
    config: NcnesConfig = context.config
    # An island updates its own distributions. Otherwise each device updates all of them, so that
    # no parameters pass between devices.
    islands = context.device_group if context.computing_model == "island" else NO_AXES

    def get_tell_options(hyperparams: Any, env_steps: jax.Array) -> dict[str, Any]:
        progress = env_steps / hyperparams.anneal_steps
        decay, scheduled = compute_learning_rate_decay(progress), context.custom.schedules
        for_means, for_variances = (
            (1 if name in scheduled else decay) * getattr(hyperparams, name)
            for name in ("mean_learning_rate", "variance_learning_rate")
        )
        step = StepHyperparams(for_means, for_variances, hyperparams.diversity_weight, progress)
        return {"hyperparams": step, "islands": islands}

    search = NCNES(
        distributions=config.distributions,
        samples=config.samples,
        mirrored=config.mirrored,
        initial_spread=config.initial_spread,
        uniform_spread=config.uniform_spread,
        fisher=config.fisher,
        repulsion=config.repulsion,
    )
    return build_evolution_strategy(
        context,
        search,
        scale_fn=lambda hyperparams: hyperparams.scale,
        options_fn=get_tell_options,
        final_policy=config.final_policy,
    )
