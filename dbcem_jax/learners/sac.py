"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018)."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from dbcem_jax.config.algorithms import OffPolicyConfig
from dbcem_jax.learners.base import Learner
from dbcem_jax.learners.train_state import ActorCriticState, TrainState
from dbcem_jax.learners.value_heads import aggregate_q_values
from dbcem_jax.types import Params

LOG_STD_RANGE = (-20, 2)


def sample_tanh_gaussian(outputs: jax.Array, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
    """tanh(mean + σ · noise), and its log-density. `outputs` concatenates the mean and ln σ."""
    mean, log_std = jnp.split(outputs, 2, axis=-1)
    log_std = jnp.clip(log_std, *LOG_STD_RANGE)
    sample = mean + jnp.exp(log_std) * noise
    # ln(1 - tanh² x), in a form that does not round to ln 0.
    log_jacobian = 2 * (math.log(2) - sample - jax.nn.softplus(-2 * sample))
    log_density = jax.scipy.stats.norm.logpdf(noise) - log_std - log_jacobian
    return jnp.tanh(sample), log_density.sum(axis=-1)


class SacLearner(Learner[OffPolicyConfig]):
    """The actor's parameters have the keys "network" and "log_temperature"."""

    outputs_per_action = 2

    def init_actor(self, params: Params, hyperparams: Any) -> TrainState:
        log_temperature = jnp.log(jnp.float32(hyperparams.initial_temperature))
        params = {"network": params, "log_temperature": log_temperature}
        return TrainState.create(params, None, self.actor_optimizer_fn(hyperparams))

    def compute_next_outputs(
        self, state: ActorCriticState, observation: jax.Array, hyperparams: Any, key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        action, log_density = self._sample_action(state.actor.params, observation, key)
        next_outputs = self.apply_critic(state.critic.target_params, observation, action)
        temperature = jnp.exp(state.actor.params["log_temperature"])
        return next_outputs, -temperature * log_density

    def compute_actor_loss(
        self,
        params: Params,
        critic: TrainState,
        observation: jax.Array,
        hyperparams: Any,
        key: jax.Array,
    ) -> jax.Array:
        action, log_density = self._sample_action(params, observation, key)
        critic_params = self.get_actor_loss_critic_params(critic)
        q_values = self.compute_q_values(critic_params, observation, action)
        value = aggregate_q_values(q_values, hyperparams.pessimism)
        log_temperature = params["log_temperature"]
        loss = jnp.mean(jax.lax.stop_gradient(jnp.exp(log_temperature)) * log_density - value)
        # The target entropy is minus the action size.
        excess_entropy = jax.lax.stop_gradient(action.shape[-1] - log_density.mean())
        return loss + (log_temperature - jax.lax.stop_gradient(log_temperature)) * excess_entropy

    def _sample_action(
        self, params: Params, observation: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        outputs = self.apply_actor(params["network"], observation)
        shape = (len(outputs), outputs.shape[1] // 2)
        return sample_tanh_gaussian(outputs, jax.random.normal(key, shape, jnp.float32))
