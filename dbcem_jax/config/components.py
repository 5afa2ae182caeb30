"""The groups of static settings that the algorithms share. The defaults are the `fast` preset."""

from dataclasses import dataclass
from typing import Literal

from dbcem_jax.config.fields import setting

Activation = Literal["relu", "leaky_relu", "tanh"]
Norm = Literal["none", "rms", "layer"]
_LAYERS_NAMES = ("net_arch", "hidden_layer_sizes")


@dataclass(frozen=True, kw_only=True)
class ActorConfig:
    layers: tuple[int, ...] = setting(
        (128, 128), "hidden layer sizes", ge=1, name="actor_layers", known_as=_LAYERS_NAMES
    )
    activation: Activation = setting("relu", "of the actor", name="actor_activation")
    norm: Norm = setting("rms", "normalization before each activation", name="actor_norm")
    normalize_observations: bool = setting(True, "by their running mean and standard deviation")


@dataclass(frozen=True, kw_only=True)
class CriticConfig:
    layers: tuple[int, ...] = setting(
        (128, 128), "hidden layer sizes", ge=1, name="critic_layers", known_as=_LAYERS_NAMES
    )
    activation: Activation = setting("relu", "of the critics", name="critic_activation")
    norm: Norm = setting("rms", "normalization before each activation", name="critic_norm")
    heads: int = setting(
        2,
        "Q networks per critic; 2 is TD3's twin",
        ge=1,
        name="critic_heads",
        known_as=["n_critics"],
    )
    dynamics_hidden_size: int | None = setting(
        64, "of a two-layer network whose predicted next observation a Q network reads", ge=1
    )
    atoms: int | None = setting(
        None,
        "values of a categorical critic, such as 61; none predicts one value",
        ge=3,
        le=501,
        name="critic_atoms",
        known_as=["num_atoms"],
    )


@dataclass(frozen=True, kw_only=True)
class CollectionConfig:
    num_envs: int | None = setting(
        None,
        "parallel environments; none picks 8 to 64 by the budget, or more for MJX",
        ge=1,
        le=2**20,
        known_as=["n_envs"],
    )
    rollout_length: int | None = setting(
        32,
        "steps per environment and iteration; none runs one whole episode per actor",
        ge=1,
        le=10**6,
        known_as=["unroll_length", "train_freq"],
    )
    overlap: bool = setting(True, "update on earlier data while an iteration collects")
    random_start: bool = setting(True, "take uniformly random actions until learning starts")
    exploration_steps: int = setting(
        30_000,
        "length of the first phase, with slowly varying noise and short episodes; 0 skips it",
        ge=0,
    )


@dataclass(frozen=True, kw_only=True)
class ReplayConfig:
    size: int = setting(
        1_000_000,
        "capacity of the replay buffer, in steps",
        ge=1,
        name="replay_size",
        known_as=["buffer_size", "max_replay_size"],
    )
    learning_starts: int = setting(
        2_000,
        "steps before the first update; with segments, up to 8000 by the budget",
        ge=0,
        known_as=["min_replay_size"],
    )
    n_step: int = setting(2, "rewards summed before the target bootstraps", ge=1, le=100)
    recency: float = setting(
        2.0, "a sample's age is the buffer's size times u^recency; 1 is uniform", ge=1, le=10
    )
    scale_rewards: bool = setting(True, "scale rewards so that values are near 10")


@dataclass(frozen=True, kw_only=True)
class UpdateConfig:
    batch_size: int = setting(192, "transitions in a critic update", ge=1)
    actor_batch_size: int = setting(128, "transitions in an actor update", ge=1)
    policy_delay: int = setting(2, "critic updates per actor update", ge=1)
    interleave: bool = setting(True, "alternate the updates; false trains the critic first")
    actor_uses_target_critic: bool = setting(True, "the actor's loss reads the target critic")
    precision: Literal["auto", "float32", "bfloat16"] = setting(
        "auto", "of the matmuls in updates; auto is bfloat16 where the hardware has it"
    )


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    whiten: bool = setting(True, "whiten each layer's gradient before Adam")
    # Each refresh of the whitening changes the gradients' scale, so Adam must adapt quickly.
    adam_b2: float = setting(0.99, "decay of Adam's second moment, per update", ge=0, le=0.999999)
