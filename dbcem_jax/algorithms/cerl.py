"""CERL (Khadka et al. 2019): ERL with a learner for each of several discounts.

select:          sample `learner_episodes` learners in proportion to their bandit scores
record_returns:  move each sampled learner's value toward its return
"""

import jax
import jax.numpy as jnp

from dbcem_jax.algorithms.base import AlgorithmFunctions
from dbcem_jax.algorithms.context import BuildContext
from dbcem_jax.algorithms.erl import LearnerSelector, build_erl
from dbcem_jax.config.algorithms import CerlConfig
from dbcem_jax.search.bandit import Bandit


def build_cerl(context: BuildContext) -> AlgorithmFunctions:
    config: CerlConfig = context.config

    def init() -> Bandit:
        return Bandit(*jnp.zeros((2, config.num_learners), jnp.float32))

    def select(bandit: Bandit, key: jax.Array) -> jax.Array:
        logits, shape = jnp.log(bandit.compute_scores()), (config.learner_episodes,)
        return jax.random.categorical(key, logits, shape=shape).astype(jnp.int32)

    def record_returns(bandit: Bandit, learners: jax.Array, returns: jax.Array) -> Bandit:
        rows = learners, returns
        return jax.lax.scan(lambda bandit, row: (bandit.record_reward(*row), None), bandit, rows)[0]

    selector = LearnerSelector(lambda _: config.discounts, init, select, record_returns)
    return build_erl(context, selector=selector)
