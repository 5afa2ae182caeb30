"""TD3 (Fujimoto et al. 2018). With one Q network, no target noise and no delay, it is DDPG."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from dbcem_jax.config.algorithms import Td3Config
from dbcem_jax.jax_utils.sharding import NO_AXES, AxisGroup
from dbcem_jax.jax_utils.tree import tree_index
from dbcem_jax.learners.base import Learner
from dbcem_jax.learners.train_state import ActorCriticState, TrainState
from dbcem_jax.types import Params

TARGET_NOISE_CLIP = 0.5


@dataclasses.dataclass(frozen=True)
class Td3Learner(Learner[Td3Config]):
    """The target is Q(s', π(s') + clipped noise), and the actor maximizes the first Q network."""

    pool: AxisGroup = NO_AXES
    """The pairs that share a key, and so a mini-batch, and compute one target together.

    Each pair then needs only one Q network, because the other pairs' networks replace its twin.
    """
    shared_critic: bool = False
    """Whether all actors of the pool maximize its first critic."""

    def init_actor(self, params: Params, hyperparams: Any) -> TrainState:
        target_params = params if self.config.target_actor else None
        return TrainState.create(params, target_params, self.actor_optimizer_fn(hyperparams))

    def compute_next_outputs(
        self, state: ActorCriticState, observation: jax.Array, hyperparams: Any, key: jax.Array
    ) -> tuple[jax.Array, float]:
        params = state.actor.target_params if self.config.target_actor else state.actor.params
        # Each actor of the pool acts on its shard of the rows.
        outputs = self.pool.shard_rows(lambda x: self.apply_actor(params, x), observation)
        action = jnp.tanh(outputs)
        noise = hyperparams.target_noise * jax.random.normal(key, action.shape, jnp.float32)
        action = jnp.clip(action + jnp.clip(noise, -TARGET_NOISE_CLIP, TARGET_NOISE_CLIP), -1, 1)
        next_outputs = self.apply_critic(state.critic.target_params, observation, action)
        return self.pool.gather(next_outputs), 0.0

    def compute_actor_loss(
        self,
        params: Params,
        critic: TrainState,
        observation: jax.Array,
        hyperparams: Any,
        key: jax.Array,
    ) -> jax.Array:
        outputs = self.apply_actor(params, observation)
        first_head = tree_index(self.get_actor_loss_critic_params(critic), slice(1))
        value = self.compute_q_values(first_head, observation, jnp.tanh(outputs)).mean()
        # One action's fraction of a value shrinks as the horizon grows, and so must the penalty.
        weight = hyperparams.saturation_penalty * (1 - hyperparams.discount)
        return weight * jnp.mean(outputs**2) - value

    def get_actor_loss_critic_params(self, critic: TrainState) -> Params:
        params = super().get_actor_loss_critic_params(critic)
        if not self.shared_critic:
            return params
        return tree_index(self.pool.gather(tree_index(params, jnp.newaxis)), 0)

    def split_key(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        critic_key, actor_key = super().split_key(key)
        if self.pool.axes:
            actor_key = jax.random.fold_in(actor_key, self.pool.index)
        return critic_key, actor_key
