"""Any ask/tell `Search` over an actor's parameters. It takes no gradients of the policy.

repeat:
    run whole episodes with each candidate of the generation
    tell the search their mean returns
result: a distribution's mean or a candidate, by `final_policy`
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct

from dbcem_jax.algorithms.base import AlgorithmFunctions, Workload
from dbcem_jax.algorithms.context import BuildContext
from dbcem_jax.algorithms.metrics import summarize_returns
from dbcem_jax.algorithms.policy_selection import FlatActor, PolicySelection
from dbcem_jax.config.algorithms import EvolutionConfig, FinalPolicy
from dbcem_jax.data.episodes import run_episodes
from dbcem_jax.data.population import PopulationEvaluator
from dbcem_jax.envs.base import Env
from dbcem_jax.errors import InputError
from dbcem_jax.jax_utils.control_flow import cond_per_row
from dbcem_jax.jax_utils.tree import ravel_tree, tree_index
from dbcem_jax.networks.cnn import MIN_FRAME_SIZE, NatureCNN
from dbcem_jax.networks.normalization import RunningStatistics
from dbcem_jax.networks.policy import ActorModel, Policy
from dbcem_jax.search.base import Search, SearchState
from dbcem_jax.types import Metrics, Params

REFERENCE_BATCH_SIZE, REFERENCE_STEPS = 128, 1000
# A batch on a CPU amortizes the cost of each call, while its parameters stay in the cache.
MAX_CPU_BATCH_SIZE, MAX_CPU_BATCH_PARAMS, MAX_ACCELERATOR_BATCH_PARAMS = 8, 2**19, 2**27
_DIAGNOSED_ACTOR_COUNT = 3


class EvolutionState(struct.PyTreeNode):
    key: jax.Array
    hyperparams: Any
    iteration: jax.Array
    env_steps: jax.Array
    nonfinite_episode_count: jax.Array
    observation_statistics: RunningStatistics
    reference_batch: jax.Array | None
    """Observations under random actions, for the virtual batch normalization of `NatureCNN`."""
    search: SearchState
    selection: PolicySelection | None


def build_evolution_strategy(
    context: BuildContext,
    search: Search[Any],
    scale_fn: Callable[[Any], jax.Array],
    options_fn: Callable[[Any, jax.Array], dict[str, Any]],
    final_policy: FinalPolicy = "best-mean",
) -> AlgorithmFunctions:
    """Builds an algorithm that maximizes the return with `search`.

    Args:
        context: Its config extends `EvolutionConfig`.
        search: The optimizer.
        scale_fn: Maps the hyperparameters to the initial standard deviation.
        options_fn: Maps them and the environment steps to the options of `search.tell`.
        final_policy: Which actor the run delivers.

    Returns:
        The algorithm.
    """
    config: EvolutionConfig = context.config
    env = context.env.with_time_limit(config.train_time_limit or context.env.time_limit)
    short_limit = config.initial_time_limit or env.time_limit
    actor, devices = _make_actor(context), context.device_group
    min_episodes = 1 if config.random_episodes else config.fitness_episodes
    distribution_count = search.population_shape[0]
    max_actor_count = search.size + (distribution_count + 2 if final_policy == "validated" else 0)

    def init(key: jax.Array, hyperparams: Any) -> EvolutionState:
        key, init_key = jax.random.split(key)
        actor_key, search_key, reference_key = jax.random.split(init_key, 3)
        reference_batch, env_steps = None, jnp.int32(0)
        if isinstance(actor.network, NatureCNN):
            reference_batch, env_steps = _collect_reference_batch(env, reference_key)
        statistics = RunningStatistics.empty(env.spaces.observation_size)
        first = FlatActor(ravel_tree(actor.init(actor_key)), statistics)
        selection = PolicySelection.create(first, distribution_count)
        return EvolutionState(
            key,
            hyperparams,
            iteration=jnp.int32(0),
            env_steps=env_steps,
            nonfinite_episode_count=jnp.int32(0),
            observation_statistics=statistics,
            reference_batch=reference_batch,
            search=search.init(search_key, first.vector, scale_fn(hyperparams)),
            selection=selection if final_policy == "validated" else None,
        )

    def step(state: EvolutionState) -> tuple[EvolutionState, Metrics]:
        if not config.initial_steps or short_limit >= env.time_limit:
            return run_generation(state, env)
        return cond_per_row(
            state.env_steps < config.initial_steps,
            run_short_generation,
            functools.partial(run_generation, env=env),
            state,
        )

    def run_short_generation(state: EvolutionState) -> tuple[EvolutionState, Metrics]:
        """It validates nothing, because its returns are not comparable with the later ones."""
        short_env = env.with_time_limit(short_limit)
        new, metrics = run_generation(state.replace(selection=None), short_env)
        if state.selection is not None:
            metrics |= dict.fromkeys(state.selection.summarize(), jnp.float32(jnp.nan))
        return new.replace(selection=state.selection), metrics

    def run_generation(state: EvolutionState, env: Env) -> tuple[EvolutionState, Metrics]:
        key, episode_key = jax.random.split(state.key)
        actor_count = search.size if state.selection is None else max_actor_count
        evaluator = PopulationEvaluator(
            env,
            actor,
            (min_episodes, config.fitness_episodes),
            get_rollout_batch_size(config, search, actor, actor_count, devices.size),
            devices,
            is_assignment_fixed=context.computing_model == "island",
            shares_episodes=config.shared_episodes,
        )
        episodes, statistics = evaluator.evaluate(
            lambda index: build_policy(state, get_actor(state, index)),
            actor_count,
            state.observation_statistics,
            episode_key,
        )
        returns = episodes.returns.ravel()[:actor_count]
        fitness = jnp.where(episodes.nonfinite_counts.ravel()[:actor_count] > 0, -jnp.inf, returns)
        selection, metrics = state.selection, {}
        if selection is not None:
            # A non-finite episode counts as the generation's worst, so averages stay finite.
            validations = jnp.maximum(fitness, returns.min())[search.size :]
            best_index = jnp.int32(fitness[: search.size + distribution_count].argmax())
            selection = selection.record_returns(validations, get_actor(state, best_index))
            metrics = selection.summarize()
        options = options_fn(state.hyperparams, state.env_steps)
        nonfinite_count = state.nonfinite_episode_count + episodes.nonfinite_counts.sum(
            dtype=jnp.int32
        )
        state = state.replace(
            key=key,
            iteration=state.iteration + 1,
            env_steps=state.env_steps + episodes.env_steps.sum(dtype=jnp.int32),
            nonfinite_episode_count=nonfinite_count,
            observation_statistics=statistics,
            search=search.tell(state.search, fitness[: search.size], **options),
            selection=selection,
        )
        return state, {
            "nonfinite_episode_count": nonfinite_count,
            **summarize_returns(returns[: search.size]),
            **metrics,
            **search.summarize(state.search.distribution),
        }

    def get_means(state: EvolutionState) -> FlatActor:
        means = search.get_means(state.search.distribution)
        return jax.vmap(FlatActor, (0, None))(means, state.observation_statistics)

    def get_actor(state: EvolutionState, index: jax.Array) -> FlatActor:
        """The search's candidates come first, and then the actors to validate."""
        vector = search.get_candidate(state.search, jnp.minimum(index, search.size - 1))
        candidate = FlatActor(vector, state.observation_statistics)
        if state.selection is None:
            return candidate
        others = state.selection.stack_actors(get_means(state))
        other = tree_index(others, jnp.maximum(index - search.size, 0))
        return optax.tree.where(index < search.size, candidate, other)

    def build_params(state: EvolutionState, vector: jax.Array) -> Params:
        params = actor.unravel(vector)
        if state.reference_batch is None:
            return params
        return actor.network.apply(params, state.reference_batch, method=NatureCNN.fold_batch_norm)

    def build_policy(state: EvolutionState, flat: FlatActor) -> Policy:
        return actor.build_policy(build_params(state, flat.vector), flat.statistics)

    def get_policy(state: EvolutionState) -> Policy:
        if state.selection is not None:
            index = state.search.best_distribution_index
            return build_policy(state, state.selection.get_best_actor(get_means(state), index))
        is_sample = final_policy == "best-sample"
        vector = state.search.best_vector if is_sample else search.get_mean(state.search)
        return build_policy(state, FlatActor(vector, state.observation_statistics))

    def get_population(state: EvolutionState) -> Policy:
        indices = jnp.arange(0, search.size, -(-search.size // _DIAGNOSED_ACTOR_COUNT))
        params = jax.lax.map(
            lambda i: build_params(state, search.get_candidate(state.search, i)), indices
        )
        return actor.build_policy(params, state.observation_statistics)

    workload = _describe_workload(context, search, actor, max_actor_count)
    return AlgorithmFunctions(init, step, get_policy, workload, get_population)


def get_rollout_batch_size(
    config: EvolutionConfig,
    search: Search[Any],
    actor: ActorModel,
    actor_count: int,
    device_count: int,
) -> int:
    """How many actors run as one batch. On a CPU, `device_count` does not change it."""
    if jax.default_backend() != "cpu":
        limit = max(MAX_ACCELERATOR_BATCH_PARAMS // actor.param_count, 1)
        batch_count = device_count * math.ceil(actor_count / (device_count * limit))
        return math.ceil(actor_count / batch_count)
    # On a CPU, convolutions with a kernel for each row are slower than a loop over the rows.
    limit = 1 if config.convolutions else MAX_CPU_BATCH_PARAMS // actor.param_count
    sizes = range(1, min(max(limit, 1), MAX_CPU_BATCH_SIZE) + 1)
    return max(size for size in sizes if search.samples % size == 0)


def _describe_workload(
    context: BuildContext, search: Search[Any], actor: ActorModel, actor_count: int
) -> Workload:
    batch_size = get_rollout_batch_size(context.config, search, actor, actor_count, 1)
    # An accelerator's batch shrinks to fit the number of devices.
    max_devices = math.ceil(actor_count / (batch_size if jax.default_backend() == "cpu" else 1))
    if context.computing_model == "island":
        max_devices = min(max_devices, search.population_shape[0])
    if context.computing_model == "serial" or not context.env.is_thread_safe:
        max_devices = 1
    return Workload(
        # With the actors that fill the last batch.
        (actor_count + -actor_count % batch_size)
        * context.config.fitness_episodes
        * context.env.time_limit,
        recorded_steps=batch_size,
        temporary_params=(3 * batch_size + search.resident_candidate_count) * actor.param_count,
        device_counts=range(1, max_devices + 1),
        is_device_count_invariant=True,
    )


def _make_actor(context: BuildContext) -> ActorModel:
    actor, config = context.make_actor(), context.config
    if context.custom.actor or not config.convolutions:
        return actor
    frames, *others = shapes = actor.spaces.observation_shapes
    if others or len(frames) != 3 or min(frames[1:]) < MIN_FRAME_SIZE:
        raise InputError(
            f"convolutions need one observation of shape (frames, height, width), at least "
            f"{MIN_FRAME_SIZE} high and wide, not {shapes}. Set convolutions to false."
        )
    network = NatureCNN(
        frames,
        config.actor.layers,
        actor.spaces.actions.size,
        config.actor.activation,
        config.convolution_channels,
    )
    return dataclasses.replace(actor, network=network)


def _collect_reference_batch(env: Env, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns observations from one episode of random actions, and its number of steps."""
    action_key, reset_key, choice_key = jax.random.split(key, 3)
    env = env.with_time_limit(REFERENCE_STEPS)
    shape = (env.time_limit, 1, env.spaces.actions.size)
    actions = jax.random.uniform(action_key, shape, jnp.float32, -1, 1)
    episode = run_episodes(env, lambda _, time: actions[time], reset_key[None], record=True)
    assert episode.steps is not None
    times = jax.random.randint(choice_key, (REFERENCE_BATCH_SIZE,), 0, episode.lengths[0] + 1)
    return episode.steps.observations[0, times], episode.env_steps
