"""DBCEM-TD3 (Zhu et al. 2024): CEM over an actor buffer, TD3 over a critic buffer.

init:            fill the actor buffer with K samples of the Gaussian; create N critics
repeat:
  get_actors:      the N candidates collect
  record_fitness:  decay the buffered fitness
                   if a candidate beats the worst elite:
                       insert the candidates, and refit the Gaussian to the buffer's elites
  update:          sample N actors, and train each with its own critic: the next candidates
result:          the Gaussian's mean
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct

from dbcem_jax.algorithms.base import AlgorithmFunctions, OffPolicyPhases, PhaseInputs, Warmup
from dbcem_jax.algorithms.context import BuildContext
from dbcem_jax.algorithms.metrics import compute_diversity, summarize_returns
from dbcem_jax.algorithms.off_policy import build_off_policy
from dbcem_jax.algorithms.schedules import Schedule, make_linear_decay
from dbcem_jax.config.algorithms import DbcemConfig
from dbcem_jax.data.segment import Actors, Rollout
from dbcem_jax.jax_utils.sharding import NO_AXES
from dbcem_jax.jax_utils.tree import ravel_tree
from dbcem_jax.learners.td3 import Td3Learner
from dbcem_jax.learners.train_state import ActorCriticState, TrainState
from dbcem_jax.search.cem import Gaussian
from dbcem_jax.search.elite_buffer import EliteBuffer
from dbcem_jax.types import Metrics

PAIR_AXIS = "pairs"
SCHEDULES: dict[str, Schedule] = {
    # A low learning rate corrects little parameter noise.
    "final_variance": make_linear_decay(0.95),
    # Slowly decaying fitness keeps a bad late actor out of the result.
    "fitness_decay": lambda alpha, progress: alpha ** (1 - 0.95 * progress),
}


class DbcemAgent(struct.PyTreeNode):
    gaussian: Gaussian
    actor_buffer: EliteBuffer
    critic_buffer: TrainState
    actor_opt_state: optax.OptState | None
    """One for each critic's actor, with `keep_optimizer_state`."""
    candidates: jax.Array
    """The parameter vectors of the newest trained actors, which collect next."""


def build_dbcem_td3(
    context: BuildContext, learner_type: type[Td3Learner] = Td3Learner
) -> AlgorithmFunctions:
    """Builds DBCEM-TD3.

    Args:
        context: With `DbcemConfig` and `DbcemHyperparams`, or subclasses.
        learner_type: A subclass changes the losses.

    Returns:
        The algorithm.
    """
    config: DbcemConfig = context.config
    pairs = context.device_group.add_axis(PAIR_AXIS)
    pool = pairs if config.pooled_targets else NO_AXES
    learner = context.make_learner(learner_type, pool=pool, shared_critic=config.shared_critic)
    actor = learner.actor

    def init(key: jax.Array, hyperparams: Any) -> DbcemAgent:
        mean_key, sample_key, pair_key = jax.random.split(key, 3)
        gaussian = Gaussian.create(ravel_tree(actor.init(mean_key)), hyperparams.initial_variance)
        vectors = gaussian.sample(sample_key, config.actor_buffer_size + config.actors)
        fitness = jnp.full(config.actor_buffer_size, -jnp.inf, jnp.float32)
        keys = jax.random.split(pair_key, config.actors)
        actors, critics = jax.vmap(learner.init, (0, None))(keys, hyperparams)
        opt_state = actors.opt_state if config.keep_optimizer_state else None
        buffer = EliteBuffer(vectors[config.actors :], fitness)
        return DbcemAgent(gaussian, buffer, critics, opt_state, vectors[: config.actors])

    def build_actors(vectors: jax.Array, hyperparams: Any) -> Actors:
        return Actors.create(jax.vmap(actor.unravel)(vectors), hyperparams.action_noise)

    def record_fitness(
        agent: DbcemAgent, actors: Actors, rollout: Rollout, inputs: PhaseInputs
    ) -> tuple[DbcemAgent, Metrics]:
        hyperparams = inputs.hyperparams
        # A segment's fitness depends on the states where it starts, so a positive one may be luck.
        best = jnp.nan_to_num(rollout.fitness.max(), neginf=0)
        floor = jnp.minimum(best, 0) if config.collection.rollout_length else 0.0
        buffer = agent.actor_buffer.decay_fitness(hyperparams.fitness_decay, floor)
        vectors = jax.vmap(ravel_tree)(actors.params)
        buffer, evolved = buffer.insert_candidates(vectors, rollout.fitness)
        refitted = agent.gaussian.refit(
            buffer.candidates, buffer.fitness, hyperparams.final_variance, config.divide_variance
        )
        gaussian = optax.tree.where(evolved, refitted, agent.gaussian)
        return agent.replace(gaussian=gaussian, actor_buffer=buffer), {
            "evolved": evolved,
            "diversity": compute_diversity(learner, actors.params, inputs),
            **summarize_returns(rollout.returns),
            **gaussian.summarize(),
        }

    def update(
        agent: DbcemAgent, round_count: jax.Array, inputs: PhaseInputs
    ) -> tuple[DbcemAgent, Metrics]:
        hyperparams, (sample_key, train_key) = inputs.hyperparams, jax.random.split(inputs.key)
        sample_fn = inputs.sampler.make_sample_fn(hyperparams.discount)

        def train_pair(vector: jax.Array, opt_state: Any, critic: TrainState) -> ActorCriticState:
            key = train_key if config.pooled_targets else jax.random.fold_in(train_key, pairs.index)
            sampled = learner.init_actor(actor.unravel(vector), hyperparams)
            pair = ActorCriticState(sampled.with_opt_state(opt_state), critic)
            return learner.train(pair, sample_fn, hyperparams, key, round_count)

        # Independent samples have no order, so they are already paired at random with the critics.
        trained = context.device_group.shard_rows(
            jax.vmap(train_pair, axis_name=PAIR_AXIS),
            agent.gaussian.sample(sample_key, config.actors),
            agent.actor_opt_state,
            agent.critic_buffer,
        )
        return agent.replace(
            critic_buffer=trained.critic,
            actor_opt_state=trained.actor.opt_state if config.keep_optimizer_state else None,
            candidates=jax.vmap(ravel_tree)(trained.actor.params),
        ), trained.summarize_losses()

    # The pairs divide evenly between devices. So do whole episodes, if the environment allows.
    can_shard = config.collection.rollout_length or context.env.is_thread_safe
    divisors = [count for count in range(1, config.actors + 1) if config.actors % count == 0]
    phases = OffPolicyPhases(
        init,
        lambda agent, inputs: build_actors(agent.candidates, inputs.hyperparams),
        record_fitness,
        update,
        get_actor_params=lambda agent: actor.unravel(agent.gaussian.mean),
        get_population=lambda agent: jax.vmap(actor.unravel)(agent.candidates),
        schedules=SCHEDULES,
        can_average_params=True,
        warmup=Warmup[DbcemAgent](
            lambda agent, hyperparams: build_actors(agent.actor_buffer.candidates, hyperparams),
            lambda agent, f: agent.replace(actor_buffer=agent.actor_buffer.replace(fitness=f)),
            config.actor_buffer_size,
        ),
        device_counts=divisors if can_shard else (1,),
    )
    return build_off_policy(context, actor, phases)
