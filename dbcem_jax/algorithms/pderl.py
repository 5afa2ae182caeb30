"""PDERL (Bodnar et al. 2020): ERL with distillation crossover and proximal mutation.

record_segment:    each individual keeps its newest observations
create_offspring:  for each of the fittest pairs:
                       the child takes half of each parent's observations
                       regress it on the parent's action that the critic values higher
                       mutate it, dividing the noise by each parameter's sensitivity
"""

import jax
import jax.numpy as jnp
import optax
from flax import struct

from dbcem_jax.algorithms.base import AlgorithmFunctions, PhaseInputs
from dbcem_jax.algorithms.context import BuildContext
from dbcem_jax.algorithms.erl import ErlAgent, Variation, build_erl
from dbcem_jax.config.algorithms import PderlConfig
from dbcem_jax.data.segment import Segment
from dbcem_jax.jax_utils.tree import group_rows, tree_index
from dbcem_jax.learners.td3 import Td3Learner
from dbcem_jax.learners.train_state import TrainState
from dbcem_jax.search import genetic
from dbcem_jax.types import Params

DISTILLATION_BATCH_SIZE = 128
DISTILLATION_LEARNING_RATE = 1e-3
SENSITIVITY_BATCH_SIZE = 256


class ObservationBuffer(struct.PyTreeNode):
    """An individual's newest observations, newest first."""

    observations: jax.Array
    size: jax.Array

    def prepend_to(self, older: "ObservationBuffer") -> "ObservationBuffer":
        """These observations and then the older ones, up to the older buffer's capacity."""
        indices = jnp.arange(len(older.observations))
        is_newer = (indices < self.size)[:, None]
        rows = jnp.where(
            is_newer, self.observations[indices], older.observations[indices - self.size]
        )
        return ObservationBuffer(rows, jnp.minimum(self.size + older.size, len(indices)))

    def keep_newest_half(self) -> "ObservationBuffer":
        return self.replace(size=jnp.minimum(self.size, len(self.observations) // 2))

    def sample_indices(self, key: jax.Array, count: int) -> jax.Array:
        return jax.random.randint(key, (count,), 0, self.size)


def build_pderl(context: BuildContext) -> AlgorithmFunctions:
    config: PderlConfig = context.config
    learner = context.make_learner(Td3Learner)

    def init() -> ObservationBuffer:
        shape = (
            config.population,
            config.observation_buffer_size,
            context.env.spaces.observation_size,
        )
        return ObservationBuffer(jnp.zeros(shape, jnp.float32), jnp.zeros(shape[0], jnp.int32))

    def record_segment(buffers: ObservationBuffer, segment: Segment) -> ObservationBuffer:
        def group_by_individual(values: jax.Array) -> jax.Array:
            """From `[steps, num_envs, ...]` to `[population, rows, ...]`, newest first."""
            by_actor = group_rows(values[::-1].swapaxes(0, 1), config.num_actors)
            rows = by_actor[: config.num_population_actors]
            return rows.reshape(config.population, -1, *values.shape[2:])

        def prepend(
            rows: jax.Array, valid: jax.Array, older: ObservationBuffer
        ) -> ObservationBuffer:
            valid_first = rows[jnp.argsort(~valid, stable=True)]
            return ObservationBuffer(valid_first, valid.sum(dtype=jnp.int32)).prepend_to(older)

        rows, valid = map(group_by_individual, (segment.observation, segment.valid))
        return jax.vmap(prepend)(rows, valid, buffers)

    def create_offspring(
        agent: ErlAgent, fitness: jax.Array, inputs: PhaseInputs
    ) -> tuple[Params, ObservationBuffer]:
        critic_params = tree_index(agent.learners.critic.params, 0)
        statistics = inputs.sampler.observation_statistics

        def create_child(parents: jax.Array, key: jax.Array) -> tuple[Params, ObservationBuffer]:
            distillation_key, batch_key, mutation_key, choice_key = jax.random.split(key, 4)
            first, second = (tree_index(agent.population, parent) for parent in parents)
            halves = [tree_index(agent.variation_state, p).keep_newest_half() for p in parents]
            buffer = halves[0].prepend_to(halves[1])
            normalized = buffer.replace(observations=inputs.sampler.normalize(buffer.observations))
            child = distill(first, second, critic_params, normalized, distillation_key)
            batch = buffer.observations[buffer.sample_indices(batch_key, SENSITIVITY_BATCH_SIZE)]

            def sum_actions(params: Params) -> jax.Array:
                policy = learner.actor.build_policy(params, statistics)
                return policy.get_normalized_action(batch).sum(axis=0)

            mutated = genetic.mutate_proximally(mutation_key, child, sum_actions)
            is_mutated = jax.random.bernoulli(choice_key, genetic.MUTATION_PROBABILITY)
            return optax.tree.where(is_mutated, mutated, child), buffer

        parents = genetic.select_fittest_pairs(fitness, config.population - config.elites)
        return jax.vmap(create_child)(parents, jax.random.split(inputs.key, len(parents)))

    def distill(
        first: Params, second: Params, critic: Params, buffer: ObservationBuffer, key: jax.Array
    ) -> Params:
        def act(params: Params, observations: jax.Array) -> jax.Array:
            return jnp.tanh(learner.apply_actor(params, observations))

        observations, optimizer = buffer.observations, optax.adam(DISTILLATION_LEARNING_RATE)
        actions = act(first, observations), act(second, observations)
        values = [learner.compute_q_values(critic, observations, a).mean(axis=0) for a in actions]
        targets = jnp.where((values[0] >= values[1])[:, None], *actions)

        def fit_batch(index: jax.Array, child: TrainState) -> TrainState:
            rows = buffer.sample_indices(jax.random.fold_in(key, index), DISTILLATION_BATCH_SIZE)
            return child.apply_gradient_step(
                lambda p: jnp.mean((act(p, observations[rows]) - targets[rows]) ** 2), optimizer
            )

        batch_count = config.distillation_epochs * (buffer.size // DISTILLATION_BATCH_SIZE)
        child = TrainState.create(first, None, optimizer)
        return jax.lax.fori_loop(0, batch_count, fit_batch, child).params

    return build_erl(context, variation=Variation(create_offspring, init, record_segment))
