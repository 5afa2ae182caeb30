"""Builds the actor's and the critic's Optax chains from the settings."""

from collections.abc import Callable
from typing import Any

import optax

from dbcem_jax.config.algorithms import OffPolicyConfig
from dbcem_jax.learners.whitening import whiten

type OptimizerFn = Callable[[Any], optax.GradientTransformation]
"""Maps the current hyperparameters to an optimizer. Its state does not depend on them."""


def make_optimizer_fn(
    config: OffPolicyConfig, role: str, custom: optax.GradientTransformation | None
) -> OptimizerFn:
    """`role` is "actor" or "critic". A `custom` optimizer replaces the whole chain."""

    def build_optimizer(hyperparams: Any) -> optax.GradientTransformation:
        if custom is not None:
            return custom
        adam = optax.adamw(
            getattr(hyperparams, f"{role}_learning_rate"),
            b2=config.optimizer.adam_b2,
            weight_decay=getattr(hyperparams, f"{role}_weight_decay"),
        )
        if not config.optimizer.whiten:
            return adam
        return optax.chain(whiten(config.update.precision), adam)

    return build_optimizer
