"""ERL (Khadka and Tumer 2018): a genetic algorithm beside gradient learners.

    repeat:
      get_actors:      every `sync_every` generations, the learners' actors replace the last
                       individuals; the population collects, and the selected learners with noise
      record_fitness:  sort the population; keep the elites, and replace the rest by offspring
      update:          train each learner on the replay buffer
    result:          the last generation's best individual

PDERL replaces the `Variation`, and CERL the `LearnerSelector`.
"""

import types
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct

from dbcem_jax.algorithms.base import AlgorithmFunctions, OffPolicyPhases, PhaseInputs
from dbcem_jax.algorithms.context import BuildContext
from dbcem_jax.algorithms.metrics import summarize_returns
from dbcem_jax.algorithms.off_policy import build_off_policy
from dbcem_jax.config.algorithms import ErlConfig
from dbcem_jax.data.segment import Actors, Rollout, Segment
from dbcem_jax.jax_utils.tree import tree_concatenate, tree_index
from dbcem_jax.learners.td3 import Td3Learner
from dbcem_jax.learners.train_state import ActorCriticState
from dbcem_jax.search import genetic
from dbcem_jax.types import Metrics, Params


class ErlAgent(struct.PyTreeNode):
    population: Params
    best_actor: Params
    learners: ActorCriticState
    """Stacked, one for each discount."""
    variation_state: Any
    """Has a row for each individual."""
    selector_state: Any


class Variation(NamedTuple):
    create_offspring: Callable[[ErlAgent, jax.Array, PhaseInputs], tuple[Params, Any]]
    """From a sorted agent and its fitness, the non-elite individuals and their states."""
    init: Callable[[], Any] = lambda: None
    record_segment: Callable[[Any, Segment], Any] = lambda state, _: state


class LearnerSelector(NamedTuple):
    """The defaults are one learner, which collects with one actor."""

    get_discounts: Callable[[Any], Any] = lambda hyperparams: [hyperparams.discount]
    init: Callable[[], Any] = lambda: None
    select: Callable[[Any, jax.Array], jax.Array] = lambda _state, _key: jnp.zeros(1, jnp.int32)
    """The learner index of each actor that collects after the population's."""
    record_returns: Callable[[Any, jax.Array, jax.Array], Any] = lambda state, *_: state


def make_genetic_variation(config: ErlConfig) -> Variation:
    """Tournament selection, crossover and mutation."""

    def create_offspring(agent: ErlAgent, _: jax.Array, inputs: PhaseInputs) -> tuple[Params, None]:
        def create_child(parents: jax.Array, key: jax.Array) -> Params:
            crossover_key, mutation_key, choice_key = jax.random.split(key, 3)
            first, second = (tree_index(agent.population, parent) for parent in parents)
            child = genetic.crossover(crossover_key, first, second)
            is_mutated = jax.random.bernoulli(choice_key, genetic.MUTATION_PROBABILITY)
            return optax.tree.where(is_mutated, genetic.mutate(mutation_key, child), child)

        parent_key, child_key = jax.random.split(inputs.key)
        child_count = config.population - config.elites
        parents = genetic.run_tournaments(parent_key, config.population, (child_count, 2))
        return jax.vmap(create_child)(parents, jax.random.split(child_key, child_count)), None

    return Variation(create_offspring)


def build_erl(
    context: BuildContext,
    learner_type: type[Td3Learner] = Td3Learner,
    variation: Variation | None = None,
    selector: LearnerSelector = LearnerSelector(),  # noqa: B008
) -> AlgorithmFunctions:
    config: ErlConfig = context.config
    learner = context.make_learner(learner_type)
    operator = variation or make_genetic_variation(config)
    # The actors that collect are each individual `fitness_episodes` times, then the learners'.
    boundary = config.num_population_actors

    def init(key: jax.Array, hyperparams: Any) -> ErlAgent:
        population_key, learner_key = jax.random.split(key)
        population = jax.vmap(learner.actor.init)(
            jax.random.split(population_key, config.population)
        )
        keys = jax.random.split(learner_key, config.num_learners)
        learners = jax.vmap(learner.init, (0, None))(keys, hyperparams)
        best_actor = tree_index(population, 0)
        return ErlAgent(population, best_actor, learners, operator.init(), selector.init())

    def get_actors(agent: ErlAgent, inputs: PhaseInputs) -> Actors:
        learner_params = agent.learners.actor.params
        kept = tree_index(agent.population, slice(-config.num_learners))
        is_due = (inputs.iteration > 0) & (inputs.iteration % config.sync_every == 0)
        population = optax.tree.where(
            is_due, tree_concatenate(kept, learner_params), agent.population
        )
        individuals = jnp.arange(boundary, dtype=jnp.int32) // config.fitness_episodes
        learners = selector.select(agent.selector_state, inputs.key)
        is_learner = jnp.arange(config.num_actors) >= boundary
        return Actors(
            tree_concatenate(
                tree_index(population, individuals), tree_index(learner_params, learners)
            ),
            jnp.float32(inputs.hyperparams.action_noise) * is_learner,
            jnp.concatenate([individuals, learners]),
        )

    def record_fitness(
        agent: ErlAgent, actors: Actors, rollout: Rollout, inputs: PhaseInputs
    ) -> tuple[ErlAgent, Metrics]:
        fitness, returns = (
            values[:boundary].reshape(config.population, -1).mean(axis=1)
            for values in (rollout.fitness, rollout.returns)
        )
        ranking = jnp.argsort(-fitness)
        population = tree_index(actors.params, slice(0, boundary, config.fitness_episodes))
        variation_state = operator.record_segment(agent.variation_state, rollout.segment)
        generation = tree_index((population, variation_state), ranking)
        agent = agent.replace(population=generation[0], variation_state=generation[1])
        offspring = operator.create_offspring(agent, fitness[ranking], inputs)
        elites = tree_index(generation, slice(config.elites))
        population, variation_state = tree_concatenate(elites, offspring)
        learner_returns = rollout.returns[boundary:]
        return agent.replace(
            population=population,
            best_actor=tree_index(generation[0], 0),
            variation_state=variation_state,
            selector_state=selector.record_returns(
                agent.selector_state, actors.candidate_id[boundary:], learner_returns
            ),
        ), {**summarize_returns(returns), "learner_return": learner_returns.mean()}

    def update(
        agent: ErlAgent, round_count: jax.Array, inputs: PhaseInputs
    ) -> tuple[ErlAgent, Metrics]:
        def train(pair: ActorCriticState, discount: jax.Array, key: jax.Array) -> ActorCriticState:
            hyperparams = types.SimpleNamespace(**vars(inputs.hyperparams) | {"discount": discount})
            sample_fn = inputs.sampler.make_sample_fn(discount)
            return learner.train(pair, sample_fn, hyperparams, key, round_count)

        discounts = jnp.array(selector.get_discounts(inputs.hyperparams), jnp.float32)
        keys = jax.random.split(inputs.key, config.num_learners)
        learners = jax.vmap(train)(agent.learners, discounts, keys)
        return agent.replace(learners=learners), learners.summarize_losses()

    phases = OffPolicyPhases(
        init,
        get_actors,
        record_fitness,
        update,
        get_actor_params=lambda agent: agent.best_actor,
        get_population=lambda agent: agent.population,
    )
    return build_off_policy(context, learner.actor, phases)
