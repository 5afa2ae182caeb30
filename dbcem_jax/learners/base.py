"""The updates of one actor-critic pair. A population of pairs is `vmap` of them."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from dbcem_jax.config.algorithms import OffPolicyConfig
from dbcem_jax.data.replay import Transitions
from dbcem_jax.learners import whitening
from dbcem_jax.learners.optimizers import OptimizerFn
from dbcem_jax.learners.train_state import ActorCriticState, TrainState
from dbcem_jax.learners.value_heads import (
    CategoricalHead,
    ScalarHead,
    ValueHead,
    compute_huber_loss,
)
from dbcem_jax.networks.critics import DynamicsCritic
from dbcem_jax.networks.policy import ActorModel
from dbcem_jax.types import Params

type SampleFn = Callable[[jax.Array, int], Transitions]
"""Maps a key and a batch size to transitions with normalized observations and scaled rewards."""

_DYNAMICS_HUBER_WIDTH = 0.5


@dataclasses.dataclass(frozen=True)
class Learner[ConfigT: OffPolicyConfig](abc.ABC):
    """Fits Q to n-step targets, and the actor to Q. Override a `compute_` method for a variant."""

    config: ConfigT
    actor: ActorModel
    """For acting, always in float32."""
    actor_network: nn.Module
    """The same architecture, in the precision of the updates."""
    critic_network: nn.Module
    """One Q network, over the concatenated observation and action."""
    value_head: ValueHead
    actor_optimizer_fn: OptimizerFn
    critic_optimizer_fn: OptimizerFn
    outputs_per_action: ClassVar[int] = 1

    @classmethod
    def make_value_head(cls, config: OffPolicyConfig) -> ValueHead:
        """Chooses what the critic's outputs mean.

        Args:
            config: The algorithm's.

        Returns:
            A categorical head with `critic_atoms`, and else a scalar one.
        """
        return CategoricalHead(config.critic.atoms) if config.critic.atoms else ScalarHead()

    @abc.abstractmethod
    def init_actor(self, params: Params, hyperparams: Any) -> TrainState: ...

    @abc.abstractmethod
    def compute_next_outputs(
        self, state: ActorCriticState, observation: jax.Array, hyperparams: Any, key: jax.Array
    ) -> tuple[jax.Array, jax.Array | float]:
        """Computes the outputs from which the TD target bootstraps.

        Args:
            state: The actor and the critic.
            observation: Normalized next observations, `[batch, observation_size]`.
            hyperparams: The current hyperparameters.
            key: PRNG key.

        Returns:
            The target Q networks' outputs, `[networks, batch, output_size]`, and a bonus that is
            added to their value, such as SAC's entropy.
        """

    @abc.abstractmethod
    def compute_actor_loss(
        self,
        params: Params,
        critic: TrainState,
        observation: jax.Array,
        hyperparams: Any,
        key: jax.Array,
    ) -> jax.Array:
        """Computes the actor's loss.

        Args:
            params: The actor's parameters, for `apply_actor`.
            critic: Its `params` and `target_params` suit `compute_q_values`.
            observation: Normalized observations, `[actor_batch_size, observation_size]`.
            hyperparams: The current hyperparameters.
            key: PRNG key.

        Returns:
            A scalar to minimize.
        """

    def compute_value_loss(
        self, outputs: jax.Array, targets: jax.Array, hyperparams: Any
    ) -> jax.Array:
        """Computes one Q network's loss.

        Args:
            outputs: Its outputs, `[batch, output_size]`: values, or logits with `critic_atoms`.
            targets: The TD targets in the same shape: values, or probabilities.
            hyperparams: The current hyperparameters.

        Returns:
            A scalar to minimize.
        """
        return self.value_head.compute_loss(outputs, targets, hyperparams)

    def apply_actor(self, params: Params, observation: jax.Array) -> jax.Array:
        """Applies the actor's network.

        Args:
            params: Its parameters.
            observation: Normalized observations, `[batch, observation_size]`.

        Returns:
            The outputs before tanh, `[batch, outputs_per_action * action_size]`.
        """
        inputs = self.actor.spaces.select_actor_inputs(observation)
        return jnp.asarray(self.actor_network.apply(params, inputs))

    def compute_q_values(
        self, params: Params, observation: jax.Array, action: jax.Array
    ) -> jax.Array:
        """Applies each Q network of a critic.

        Args:
            params: The critic's parameters, stacked by Q network.
            observation: Normalized observations, `[batch, observation_size]`.
            action: Actions in [-1, 1], `[batch, action_size]`.

        Returns:
            The values, `[critic_heads, batch]`.
        """
        return self.value_head.get_value(self.apply_critic(params, observation, action))

    def apply_critic(self, params: Params, observation: jax.Array, action: jax.Array) -> jax.Array:
        inputs = jnp.concatenate([observation, action], axis=-1)
        return jnp.asarray(jax.vmap(self.critic_network.apply, (0, None))(params, inputs))

    def get_actor_loss_critic_params(self, critic: TrainState) -> Params:
        # The target parameters are a less noisy average.
        use_target = self.config.update.actor_uses_target_critic
        return critic.target_params if use_target else critic.params

    def split_key(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        critic_key, actor_key = jax.random.split(key)
        return critic_key, actor_key

    def init(self, key: jax.Array, hyperparams: Any) -> ActorCriticState:
        """Initializes an actor and a critic.

        Args:
            key: PRNG key.
            hyperparams: The initial hyperparameters.

        Returns:
            Their parameters, target parameters and optimizer states.
        """
        actor_key, critic_key = jax.random.split(key)
        spaces = self.actor.spaces
        inputs = jnp.zeros((1, spaces.observation_size + spaces.actions.size), jnp.float32)
        keys = jax.random.split(critic_key, self.config.critic.heads)
        params = jax.vmap(lambda key: self.critic_network.init(key, inputs))(keys)
        return ActorCriticState(
            self.init_actor(self.actor.init(actor_key), hyperparams),
            TrainState.create(params, params, self.critic_optimizer_fn(hyperparams)),
        )

    def train(
        self,
        state: ActorCriticState,
        sample_fn: SampleFn,
        hyperparams: Any,
        key: jax.Array,
        round_count: jax.Array,
        actors_per_critic: int = 1,
    ) -> ActorCriticState:
        """Runs `round_count` rounds of `policy_delay` critic updates and one actor update.

        Args:
            state: The actor and the critic.
            sample_fn: Maps a key and a batch size to normalized transitions.
            hyperparams: The current hyperparameters.
            key: PRNG key.
            round_count: A traced int32 scalar.
            actors_per_critic: Actors that are trained in sequence on this critic. Without
                `interleave`, each makes this many actor updates per round.

        Returns:
            The updated state. Each `loss` is the mean over this call's updates.
        """
        config, delay = self.config.update, self.config.update.policy_delay
        critic_key, actor_key = self.split_key(key)
        actor_update_count = round_count * (1 if config.interleave else actors_per_critic)

        def run_critic_updates(index: jax.Array, state: ActorCriticState) -> ActorCriticState:
            def update(offset: jax.Array, state: ActorCriticState) -> ActorCriticState:
                key = jax.random.fold_in(critic_key, index * delay + offset)
                return state._replace(
                    critic=self._update_critic(state, sample_fn, hyperparams, key)
                )

            actor, critic = jax.lax.fori_loop(0, delay, update, state)
            return ActorCriticState(actor, critic.update_target_params(hyperparams.tau))

        def run_actor_update(index: jax.Array, state: ActorCriticState) -> ActorCriticState:
            key = jax.random.fold_in(actor_key, index)
            actor = self._update_actor(state, sample_fn, hyperparams, key)
            return state._replace(actor=actor.update_target_params(hyperparams.tau))

        def run_round(index: jax.Array, state: ActorCriticState) -> ActorCriticState:
            return run_actor_update(index, run_critic_updates(index, state))

        state = ActorCriticState(*(part.replace(loss=jnp.float32(0)) for part in state))
        if config.interleave:
            actor, critic = self._run_loop(round_count, run_round, state)
        else:
            state = self._run_loop(round_count, run_critic_updates, state)
            actor, critic = self._run_loop(actor_update_count, run_actor_update, state)
        return ActorCriticState(
            actor.replace(loss=actor.loss / jnp.maximum(actor_update_count, 1)),
            critic.replace(loss=critic.loss / jnp.maximum(round_count * delay, 1)),
        )

    def _run_loop(
        self, count: jax.Array, body_fn: Callable[..., ActorCriticState], state: ActorCriticState
    ) -> ActorCriticState:
        if not self.config.optimizer.whiten:
            return jax.lax.fori_loop(0, count, body_fn, state)
        # Two loops keep the refresh's condition, a round trip on a GPU, out of each update.
        size = max(whitening.UPDATES_PER_REFRESH // self.config.update.policy_delay, 1)

        def run_chunk(chunk: jax.Array, state: ActorCriticState) -> ActorCriticState:
            end = jnp.minimum((chunk + 1) * size, count)
            state = whitening.refresh_preconditioners(state)
            return jax.lax.fori_loop(chunk * size, end, body_fn, state)

        return jax.lax.fori_loop(0, -(-count // size), run_chunk, state)

    def _update_critic(
        self, state: ActorCriticState, sample_fn: SampleFn, hyperparams: Any, key: jax.Array
    ) -> TrainState:
        batch_key, action_key = jax.random.split(key)
        batch = sample_fn(batch_key, self.config.update.batch_size)
        next_outputs, bonus = self.compute_next_outputs(
            state, batch.next_observation, hyperparams, action_key
        )
        reward, discount = batch.compute_td_terms(hyperparams.discount)
        targets = self.value_head.compute_target(
            next_outputs, reward + discount * bonus, discount, hyperparams
        )

        def compute_head_loss(params: Params) -> jax.Array:
            network, inputs = self.critic_network, jnp.hstack([batch.observation, batch.action])
            outputs: Any
            if not isinstance(network, DynamicsCritic):
                outputs = network.apply(params, inputs)
                return self.compute_value_loss(outputs, targets, hyperparams)
            outputs = network.apply(params, inputs, method=network.compute_value_and_prediction)
            reward = batch.rewards[:, :1] / (jnp.abs(batch.rewards[:, 0]).mean() + 1e-30)
            errors = outputs[1] - jnp.hstack([batch.next_observation, reward])
            dynamics_loss = compute_huber_loss(errors, _DYNAMICS_HUBER_WIDTH).mean()
            return self.compute_value_loss(outputs[0], targets, hyperparams) + dynamics_loss

        return state.critic.apply_gradient_step(
            lambda params: jax.vmap(compute_head_loss)(params).sum(),
            self.critic_optimizer_fn(hyperparams),
        )

    def _update_actor(
        self, state: ActorCriticState, sample_fn: SampleFn, hyperparams: Any, key: jax.Array
    ) -> TrainState:
        batch_key, action_key = jax.random.split(key)
        observation = sample_fn(batch_key, self.config.update.actor_batch_size).observation
        return state.actor.apply_gradient_step(
            lambda p: self.compute_actor_loss(
                p, state.critic, observation, hyperparams, action_key
            ),
            self.actor_optimizer_fn(hyperparams),
        )
