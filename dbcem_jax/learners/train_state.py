"""A network's parameters, target parameters and optimizer state."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct

from dbcem_jax.types import Metrics, Params


class TrainState(struct.PyTreeNode):
    """One network during training."""

    params: Params
    target_params: Params | None
    opt_state: optax.OptState
    loss: jax.Array
    """The mean over the last call of `Learner.train`."""

    @classmethod
    def create(
        cls, params: Params, target_params: Params | None, optimizer: optax.GradientTransformation
    ) -> "TrainState":
        # A loop's carry must keep its types, which rules out weakly typed leaves.
        opt_state = jax.tree.map(
            lambda a: jnp.asarray(a, jnp.result_type(a)), optimizer.init(params)
        )
        return cls(params, target_params, opt_state, jnp.float32(0))

    def apply_gradient_step(
        self, loss_fn: Callable[[Params], jax.Array], optimizer: optax.GradientTransformation
    ) -> "TrainState":
        loss, gradient = jax.value_and_grad(loss_fn)(self.params)
        # Line searches and plateau schedules read the extra arguments.
        updates, opt_state = optax.with_extra_args_support(optimizer).update(
            gradient, self.opt_state, self.params, value=loss, grad=gradient, value_fn=loss_fn
        )
        params = optax.apply_updates(self.params, updates)
        return self.replace(params=params, opt_state=opt_state, loss=self.loss + loss)

    def with_opt_state(self, opt_state: optax.OptState | None) -> "TrainState":
        """Continues from another network's optimizer state, unless that is None."""
        return self if opt_state is None else self.replace(opt_state=opt_state)

    def update_target_params(self, tau: float) -> "TrainState":
        if self.target_params is None:
            return self
        target_params = optax.incremental_update(self.params, self.target_params, tau)
        return self.replace(target_params=target_params)


class ActorCriticState(NamedTuple):
    """An actor and its critic."""

    actor: TrainState
    critic: TrainState

    def summarize_losses(self) -> Metrics:
        return {"actor_loss": self.actor.loss.mean(), "critic_loss": self.critic.loss.mean()}
