"""What an algorithm's `build` function receives."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import optax

from dbcem_jax.config.run import ComputingModel
from dbcem_jax.envs.base import Env
from dbcem_jax.jax_utils.sharding import NO_AXES, AxisGroup
from dbcem_jax.learners.base import Learner
from dbcem_jax.learners.optimizers import make_optimizer_fn
from dbcem_jax.networks.critics import DynamicsCritic
from dbcem_jax.networks.mlp import MLP
from dbcem_jax.networks.policy import ActorModel
from dbcem_jax.networks.validation import validate_network


@dataclasses.dataclass(frozen=True, eq=False)
class CustomParts:
    """The Python objects that the user gave to `make_algorithm`."""

    actor: nn.Module | None = None
    critic: nn.Module | None = None
    actor_optimizer: optax.GradientTransformation | None = None
    critic_optimizer: optax.GradientTransformation | None = None
    schedules: Mapping[str, optax.Schedule] = dataclasses.field(default_factory=dict)

    def get_unused_settings(self) -> dict[str, str]:
        """The settings that these parts replace, each with the reason."""
        both_optimizers = self.actor_optimizer and self.critic_optimizer
        replaced = {
            "actor": "actor_layers actor_activation actor_norm convolutions convolution_channels",
            "critic": "critic_layers critic_activation critic_norm dynamics_hidden_size",
            "actor_optimizer": "actor_learning_rate actor_weight_decay",
            "critic_optimizer": "critic_learning_rate critic_weight_decay"
            + " whiten adam_b2" * bool(both_optimizers),
        }
        return {
            name: f"you gave your own {part}"
            for part, names in replaced.items()
            if getattr(self, part) is not None
            for name in names.split()
        }


@dataclasses.dataclass(frozen=True, eq=False)
class BuildContext:
    """The environment and the resolved config, with factories that honor the user's own parts."""

    env: Env
    config: Any
    """An instance of the registered `config_type`."""
    custom: CustomParts = CustomParts()
    budget: int | None = None
    """The run's environment steps, or None in the caller's own loop."""
    device_group: AxisGroup = NO_AXES
    """The devices that divide an iteration's work. Each holds the whole state."""
    computing_model: ComputingModel | None = None
    used_parts: set[str] = dataclasses.field(default_factory=set, init=False, repr=False)

    def make_actor(self, outputs_per_action: int = 1) -> ActorModel:
        """Builds the user's actor, or else the MLP that the config describes.

        Args:
            outputs_per_action: The network's outputs for each element of the action.

        Returns:
            The actor's architecture.
        """
        config, spaces = self.config.actor, self.env.spaces
        output_size = outputs_per_action * spaces.actions.size
        network = self.custom.actor
        if network is None:
            network = MLP(config.layers, output_size, config.activation, config.norm)
        else:
            validate_network("actor", network, len(spaces.actor_columns), output_size)
        self.used_parts.add("actor")
        return ActorModel(network, spaces, config.normalize_observations)

    def make_learner[T: Learner[Any]](self, learner_type: type[T], **options: Any) -> T:
        """Builds a learner with the user's networks and optimizers, or else the config's.

        Args:
            learner_type: `Td3Learner`, `SacLearner`, or a subclass.
            **options: Further fields of that type.

        Returns:
            The learner. Its `actor` is the actor's architecture.
        """
        actor, custom = self.make_actor(learner_type.outputs_per_action), self.custom
        is_bfloat16 = self.config.update.precision == "bfloat16"
        self.used_parts.update(["critic", "actor_optimizer", "critic_optimizer"])
        value_head = learner_type.make_value_head(self.config)
        return learner_type(
            self.config,
            actor,
            custom.actor or actor.network.clone(bfloat16=is_bfloat16),
            self._make_critic(value_head.output_size, is_bfloat16),
            value_head,
            make_optimizer_fn(self.config, "actor", custom.actor_optimizer),
            make_optimizer_fn(self.config, "critic", custom.critic_optimizer),
            **options,
        )

    def _make_critic(self, output_size: int, is_bfloat16: bool) -> nn.Module:
        config, spaces = self.config.critic, self.env.spaces
        if self.custom.critic is not None:
            input_size = spaces.observation_size + spaces.actions.size
            validate_network("critic", self.custom.critic, input_size, output_size)
            return self.custom.critic
        head = MLP(config.layers, output_size, config.activation, config.norm, is_bfloat16)
        if config.dynamics_hidden_size is None:
            return head
        hidden = (config.dynamics_hidden_size,) * 2
        return DynamicsCritic(head.clone(hidden=hidden, outputs=spaces.observation_size + 1), head)
