"""Composes an off-policy algorithm's phases into `init` and `step`.

An iteration gets the behavior, collects with it, records the result and updates the networks.
With `overlap`, the update uses only earlier iterations' data, so it can run during collection.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct

from dbcem_jax.algorithms.base import AlgorithmFunctions, OffPolicyPhases, PhaseInputs, Workload
from dbcem_jax.algorithms.context import BuildContext
from dbcem_jax.algorithms.schedules import (
    Schedule,
    apply_annealing,
    apply_optax_schedules,
    make_linear_decay,
)
from dbcem_jax.config.algorithms import OffPolicyConfig
from dbcem_jax.data.collector import CollectorState, collect_segment, init_collector
from dbcem_jax.data.episodes import Episodes, run_episodes
from dbcem_jax.data.exploration import plan_exploration
from dbcem_jax.data.horizon import HorizonState
from dbcem_jax.data.replay import ReplayBufferState
from dbcem_jax.data.reward_scaling import RewardStatistics
from dbcem_jax.data.sampler import ReplaySampler
from dbcem_jax.data.segment import Actors, Behavior, Rollout
from dbcem_jax.envs.spaces import Discrete
from dbcem_jax.envs.vector import VectorEnv
from dbcem_jax.errors import InputError
from dbcem_jax.jax_utils.tree import get_batch_size
from dbcem_jax.networks.normalization import RunningStatistics
from dbcem_jax.networks.policy import ActorModel, Policy
from dbcem_jax.types import Metrics, Params

# Folded into `state.key`. 0 and 1 would repeat the halves of its split.
_BEHAVIOR_STREAM, _RECORD_STREAM, _UPDATE_STREAM, _RESET_STREAM, _CORRELATED_STREAM = range(2, 7)
# `action_noise` has no schedule, so that terminations keep reaching the replay buffer.
_LEARNER_SCHEDULES: dict[str, Schedule] = {
    "critic_learning_rate": make_linear_decay(0.9),
    "actor_learning_rate": make_linear_decay(0.9),
    # A small width underweights the large TD errors of rare terminations.
    "huber_width": lambda width, progress: width / (1 - 0.9 * progress) ** 2,
}


class OffPolicyState(struct.PyTreeNode):
    key: jax.Array
    hyperparams: Any
    iteration: jax.Array
    env_steps: jax.Array
    nonfinite_episode_count: jax.Array
    observation_statistics: RunningStatistics
    collector: CollectorState | None
    """None for whole episodes, and in the learner's part of a state that is split over devices."""
    replay: ReplayBufferState
    reward_statistics: RewardStatistics
    update_budget: jax.Array
    """Critic updates that are due for the collected steps, and have not run yet."""
    agent: Any
    """The algorithm's own networks and search state."""
    horizon: HorizonState | None
    """With `adapt_discount`."""
    exploration_step_count: jax.Array | None
    """With `exploration_steps`: the steps since the rewards or terminations first varied."""
    averaged_params: Params | None
    """With `policy_averaging`."""


def build_off_policy(
    context: BuildContext, actor: ActorModel, phases: OffPolicyPhases[Any]
) -> AlgorithmFunctions:
    """Adds collection, the replay buffer and the update count to an algorithm's phases.

    Args:
        context: Its config extends `OffPolicyConfig`.
        actor: The architecture of the actors that collect.
        phases: The algorithm's own parts.

    Returns:
        The algorithm.
    """
    if isinstance(context.env.spaces.actions, Discrete):
        raise InputError(
            "this algorithm needs continuous actions, and this environment's are discrete. "
            "Use the algorithm ncnes or cem."
        )
    loop = OffPolicyLoop(context, context.config, actor, phases)
    return AlgorithmFunctions(
        loop.init,
        loop.step,
        loop.get_policy,
        Workload(loop.max_steps, loop.max_steps, device_counts=phases.device_counts),
        loop.get_population if phases.get_population else None,
        loop,
    )


@dataclasses.dataclass(frozen=True, eq=False)
class OffPolicyLoop:
    """`step` calls the other methods in sequence. A runner may place them on separate devices."""

    context: BuildContext
    config: OffPolicyConfig
    actor: ActorModel
    phases: OffPolicyPhases[Any]

    def init(self, key: jax.Array, hyperparams: Any) -> OffPolicyState:
        spaces, warmup = self.actor.spaces, self.phases.warmup
        key, agent_key = jax.random.split(key)
        agent_key, warmup_key = jax.random.split(agent_key) if warmup else (agent_key, agent_key)
        capacity = self.config.replay.size
        if self.context.budget:  # A power of two lets similar budgets share a compiled program.
            capacity = min(capacity, 1 << (self.context.budget + self.max_steps).bit_length())
        agent, config = self.phases.init(agent_key, hyperparams), self.config
        is_adaptive = config.adapt_discount and hasattr(hyperparams, "discount")
        is_averaged = config.policy_averaging and self.phases.can_average_params
        state = OffPolicyState(
            key,
            hyperparams,
            iteration=jnp.int32(0),
            env_steps=jnp.int32(0),
            nonfinite_episode_count=jnp.int32(0),
            observation_statistics=RunningStatistics.empty(spaces.observation_size),
            collector=self.init_collector(key),
            replay=ReplayBufferState.empty(
                capacity, spaces, self.config.replay.n_step, self.config.collection.num_envs
            ),
            reward_statistics=RewardStatistics.empty(),
            update_budget=jnp.float32(0),
            agent=agent,
            horizon=HorizonState.empty() if is_adaptive else None,
            exploration_step_count=jnp.int32(0) if config.collection.exploration_steps else None,
            averaged_params=self.phases.get_actor_params(agent) if is_averaged else None,
        )
        if warmup is None or state.collector is not None:
            return state
        actors = warmup.get_actors(state.agent, hyperparams)
        behavior = self._build_behavior(state, actors, warmup_key)
        state, rollout = self._insert_rollout(state, behavior, self.collect(None, behavior)[1])
        return state.replace(agent=warmup.record_fitness(state.agent, rollout.fitness))

    def step(self, state: OffPolicyState) -> tuple[OffPolicyState, Metrics]:
        behavior = self.get_behavior(state)
        collector, rollout = self.collect(state.collector, behavior)
        state, metrics = self.learn_during_collection(state.replace(collector=collector))
        state, later_metrics = self.learn_after_collection(state, behavior, rollout)
        return state, metrics | later_metrics

    def get_policy(self, state: OffPolicyState) -> Policy:
        params = state.averaged_params or self.phases.get_actor_params(state.agent)
        return self.actor.build_policy(params, state.observation_statistics)

    def get_population(self, state: OffPolicyState) -> Policy:
        assert self.phases.get_population
        params = self.phases.get_population(state.agent)
        return self.actor.build_policy(params, state.observation_statistics)

    def init_collector(self, key: jax.Array) -> CollectorState | None:
        """`key` is the state's own."""
        if not self.config.collection.rollout_length:
            return None
        return init_collector(self._vector_env, jax.random.fold_in(key, _RESET_STREAM))

    def get_behavior(self, state: OffPolicyState) -> Behavior:
        actor_key, collect_key = jax.random.split(jax.random.fold_in(state.key, _BEHAVIOR_STREAM))
        actors = self.phases.get_actors(state.agent, self.get_phase_inputs(state, actor_key))
        return self._build_behavior(state, actors, collect_key)

    def collect(
        self, collector: CollectorState | None, behavior: Behavior
    ) -> tuple[CollectorState | None, Rollout]:
        """Runs the behavior for one segment or, without a collector, one episode per actor."""
        config, env, actors = self.config.collection, self.context.env, behavior.actors
        noise_key, reset_key = jax.random.split(behavior.key)
        num_actors = get_batch_size(actors)
        shape = (config.num_envs or num_actors, config.rollout_length or env.time_limit)
        # Sampled at once, which is far cheaper than sampling in each step.
        normal = jax.random.normal(noise_key, (*shape, env.spaces.actions.size), jnp.float32)
        gaussian = jnp.resize(actors.noise_std, shape[:1])[:, None, None] * normal
        # With random actions, the offsets replace the actors' own.
        offsets = behavior.is_random * jax.lax.erf(normal * math.sqrt(0.5))
        if (progress := behavior.exploration_progress) is not None:
            correlated_key = jax.random.fold_in(noise_key, _CORRELATED_STREAM)
            collector, correlated = plan_exploration(
                collector, correlated_key, normal.shape, progress
            )
            offsets += correlated
        noise = gaussian, offsets
        explore_fn = self.phases.explore_fn or _add_exploration_noise

        def make_action_fn(params: Params, noise: Any) -> Callable[..., jax.Array]:
            policy = self.actor.build_policy(params, behavior.observation_statistics)

            def get_actions(observations: jax.Array, time: jax.Array) -> jax.Array:
                white, offsets = (values[:, time] for values in noise)
                actions = explore_fn(policy.apply_per_actor(observations), white)
                return jnp.clip(jnp.where(behavior.is_random, 0, actions) + offsets, -1, 1)

            return get_actions

        def run_shard(params: Params, noise: Any, keys: jax.Array) -> Episodes:
            return run_episodes(env, make_action_fn(params, noise), keys, record=True)

        if collector is None:
            keys = jax.random.split(reset_key, num_actors)
            episodes = self.context.device_group.shard_rows(run_shard, actors.params, noise, keys)
            return None, episodes.to_rollout()
        action_fn = make_action_fn(actors.params, noise)
        return collect_segment(
            self._vector_env, collector, action_fn, reset_key, shape[1], num_actors
        )

    def learn_during_collection(self, state: OffPolicyState) -> tuple[OffPolicyState, Metrics]:
        """The part of an iteration that does not depend on what it collects."""
        return self._update(state) if self.config.collection.overlap else (state, {})

    def learn_after_collection(
        self, state: OffPolicyState, behavior: Behavior, rollout: Rollout
    ) -> tuple[OffPolicyState, Metrics]:
        state, rollout = self._insert_rollout(state, behavior, rollout)
        inputs = self.get_phase_inputs(state, jax.random.fold_in(state.key, _RECORD_STREAM))
        agent, metrics = self.phases.record_fitness(state.agent, behavior.actors, rollout, inputs)
        due = rollout.segment.valid.sum(dtype=jnp.float32) * inputs.hyperparams.updates_per_step
        budget = state.update_budget + jnp.where(self._is_replay_ready(state), due, 0)
        state = state.replace(agent=agent, update_budget=budget)
        if not self.config.collection.overlap:
            state, update_metrics = self._update(state)
            metrics = metrics | update_metrics
        if state.horizon is not None:
            metrics = metrics | {"discount": inputs.hyperparams.discount}
        if getattr(state.hyperparams, "nonterminating_noise", None) is not None:
            metrics = metrics | {"action_noise": inputs.hyperparams.action_noise}
        state = self._average_policy(state, rollout.env_steps)
        state = state.replace(key=jax.random.split(state.key)[0], iteration=state.iteration + 1)
        names = ("iteration", "env_steps", "nonfinite_episode_count")
        return state, {name: getattr(state, name) for name in names} | rollout.metrics | metrics

    def get_phase_inputs(self, state: OffPolicyState, key: jax.Array) -> PhaseInputs:
        hyperparams = state.hyperparams
        if state.horizon is not None:
            discount = state.horizon.get_discount(hyperparams.discount)
            hyperparams = dataclasses.replace(hyperparams, discount=discount)
        if (noise := getattr(hyperparams, "nonterminating_noise", None)) is not None:
            has_terminations = state.reward_statistics.has_terminations
            noise = jnp.where(has_terminations, hyperparams.action_noise, noise)
            hyperparams = dataclasses.replace(hyperparams, action_noise=noise)
        if self.config.anneal:
            progress = jnp.minimum(state.env_steps / hyperparams.anneal_steps, 1)
            hyperparams = apply_annealing(hyperparams, self.schedules, progress)
        sampler = ReplaySampler(
            state.replay,
            state.observation_statistics if self.actor.normalize_observations else None,
            state.reward_statistics if self.config.replay.scale_rewards else None,
            self.context.env.time_limit,
            self.config.replay.recency,
        )
        hyperparams = apply_optax_schedules(
            hyperparams, self.context.custom.schedules, state.env_steps
        )
        return PhaseInputs(hyperparams, key, state.iteration, sampler)

    @property
    def schedules(self) -> dict[str, Schedule]:
        return {**_LEARNER_SCHEDULES, **self.phases.schedules}

    @property
    def max_steps(self) -> int:
        """The most environment steps that `init` or one `step` takes."""
        config, warmup = self.config.collection, self.phases.warmup
        if config.num_envs and config.rollout_length:
            return config.num_envs * config.rollout_length
        episode_count = max(self.config.num_actors, warmup.num_actors if warmup else 0)
        return episode_count * self.context.env.time_limit

    def _update(self, state: OffPolicyState) -> tuple[OffPolicyState, Metrics]:
        updates_per_round = self.config.update.policy_delay * self.phases.actors_per_critic
        round_count = (state.update_budget // updates_per_round).astype(jnp.int32)
        inputs = self.get_phase_inputs(state, jax.random.fold_in(state.key, _UPDATE_STREAM))
        # An accelerator's default for float32 operands keeps only about ten bits.
        is_float32 = self.config.update.precision == "float32" and jax.default_backend() != "cpu"
        is_default = jax.config.jax_default_matmul_precision is None
        full = jax.default_matmul_precision("highest")
        with full if is_float32 and is_default else contextlib.nullcontext():
            agent, metrics = self.phases.update(state.agent, round_count, inputs)
        budget = state.update_budget - round_count * updates_per_round
        return state.replace(agent=agent, update_budget=budget), metrics

    def _average_policy(self, state: OffPolicyState, new_steps: jax.Array) -> OffPolicyState:
        if state.averaged_params is None:
            return state
        window = jnp.float32(self.config.policy_averaging) * state.env_steps
        weight = jnp.minimum(new_steps / jnp.maximum(window, 1), 1)
        params = self.phases.get_actor_params(state.agent)
        return state.replace(
            averaged_params=optax.incremental_update(params, state.averaged_params, weight)
        )

    def _insert_rollout(
        self, state: OffPolicyState, behavior: Behavior, rollout: Rollout
    ) -> tuple[OffPolicyState, Rollout]:
        """Stores and counts the steps. Random actions say nothing of actors, which rank last."""
        segment, statistics = rollout.segment, state.observation_statistics
        if state.horizon is not None:
            limit = self.context.env.time_limit
            state = state.replace(
                horizon=state.horizon.add(rollout, state.hyperparams.discount, limit)
            )
        if state.exploration_step_count is not None:
            count = rollout.env_steps * state.reward_statistics.is_informative
            state = state.replace(exploration_step_count=state.exploration_step_count + count)
        return state.replace(
            env_steps=state.env_steps + rollout.env_steps,
            nonfinite_episode_count=state.nonfinite_episode_count + rollout.nonfinite_count,
            observation_statistics=statistics.add(segment.observation, segment.valid),
            replay=state.replay.add(segment),
            reward_statistics=state.reward_statistics.add(segment),
        ), rollout.replace(fitness=jnp.where(behavior.is_random, -jnp.inf, rollout.fitness))

    def _build_behavior(self, state: OffPolicyState, actors: Actors, key: jax.Array) -> Behavior:
        is_random = self.config.collection.random_start & ~self._is_replay_ready(state)
        statistics = state.observation_statistics if self.actor.normalize_observations else None
        count, total = state.exploration_step_count, self.config.collection.exploration_steps
        progress = None if count is None else jnp.float32(count) / total
        return Behavior(actors, statistics, is_random, progress, key)

    def _is_replay_ready(self, state: OffPolicyState) -> jax.Array:
        return state.replay.insert_count >= max(self.config.replay.learning_starts, 1)

    @property
    def _vector_env(self) -> VectorEnv:
        assert self.config.collection.num_envs
        return VectorEnv(self.context.env, self.config.collection.num_envs)


def _add_exploration_noise(outputs: jax.Array, noise: jax.Array) -> jax.Array:
    return jnp.clip(jnp.tanh(outputs) + noise, -1, 1)
