"""Each algorithm's static config and traced hyperparameters. The defaults are the `fast` preset."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from dbcem_jax.config.components import (
    ActorConfig,
    CollectionConfig,
    CriticConfig,
    OptimizerConfig,
    ReplayConfig,
    UpdateConfig,
)
from dbcem_jax.config.fields import setting
from dbcem_jax.config.run import DEFAULT_STEPS
from dbcem_jax.errors import InputError

MIN_ANNEAL_STEPS = 500_000.0


@dataclass(frozen=True, kw_only=True)
class Config:
    """Settings that fix shapes and control flow. A new value needs a new compilation.

    A subclass adds `setting` fields, and rejects invalid combinations in `__post_init__`.
    """

    actor: ActorConfig = ActorConfig()

    def __post_init__(self) -> None:
        pass

    def get_unused_settings(self) -> dict[str, str]:
        """Lists the settings that have no effect with this config.

        Returns:
            The reason, by setting name. Giving one of them is rejected.
        """
        return {}

    def get_default_anneal_steps(self, budget: int | None) -> float | None:
        """Derives `anneal_steps`, if the algorithm has that hyperparameter.

        Args:
            budget: The run's environment steps, or None in the caller's own loop.

        Returns:
            The environment steps over which the schedules run.
        """
        return float(budget or DEFAULT_STEPS)


@dataclass(frozen=True, kw_only=True)
class Hyperparams:
    """Float settings. They are traced leaves of the state, so `vmap` can sweep them."""


@dataclass(frozen=True, kw_only=True)
class OffPolicyConfig(Config):
    """The config of an algorithm that has a replay buffer and critics."""

    critic: CriticConfig = CriticConfig()
    collection: CollectionConfig = CollectionConfig()
    replay: ReplayConfig = ReplayConfig()
    update: UpdateConfig = UpdateConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    anneal: bool = setting(True, "decay the learning rates and the added variance")
    adapt_discount: bool = setting(
        True, "fit the discount to the control period and the rewards; false if you set discount"
    )
    policy_averaging: float = setting(
        0.04,
        "fraction of the steps so far over which the policy's parameters are averaged",
        ge=0,
        le=1,
    )
    # Short segments keep generations frequent. With 2,048 steps in each, Hopper often only stands.
    segment_steps: ClassVar[int] = 512
    """Over all environments. It sets the default `rollout_length`."""

    @property
    def num_actors(self) -> int:
        """How many actors collect in an iteration."""
        return 1

    @property
    def num_target_heads(self) -> int:
        """How many Q networks a TD target aggregates."""
        return self.critic.heads

    def __post_init__(self) -> None:
        if self.critic.atoms and not self.replay.scale_rewards:
            raise InputError("critic_atoms needs scale_rewards, because the atoms are fixed.")
        num_envs = self.collection.num_envs
        if num_envs and not self.collection.rollout_length:
            raise InputError(
                f"num_envs ({num_envs}) needs segments, but rollout_length is none, which runs "
                "one whole episode per actor. Set rollout_length, such as 32."
            )
        if num_envs and num_envs < self.num_actors:
            raise InputError(
                f"num_envs ({num_envs}) must be at least {self.num_actors}, the number of "
                "actors that collect in an iteration."
            )

    def get_unused_settings(self) -> dict[str, str]:
        unused = {} if self.anneal else {"anneal_steps": "anneal is false"}
        if self.critic.atoms:
            unused["huber_width"] = "critic_atoms is set"
        if self.num_target_heads == 1:
            unused["pessimism"] = "critic_heads is 1"
        return unused

    def get_default_anneal_steps(self, budget: int | None) -> float | None:
        return max(0.75 * (budget or 0), MIN_ANNEAL_STEPS) if self.anneal else None


@dataclass(frozen=True, kw_only=True)
class LearnerHyperparams(Hyperparams):
    """What every actor-critic learner has, apart from a discount."""

    pessimism: float = setting(
        0.5, "standard deviations below the Q networks' mean; 1 is the minimum of two", ge=0
    )
    huber_width: float | None = setting(
        None, "TD error beyond which the critic's loss is linear; none keeps it squared", gt=0
    )
    updates_per_step: float = setting(
        0.125, "critic updates per collected step", gt=0, le=1000, known_as=["gradient_steps"]
    )
    critic_learning_rate: float = setting(3e-3, "of AdamW", gt=0, known_as=["learning_rate"])
    actor_learning_rate: float = setting(2e-3, "of AdamW", gt=0, known_as=["learning_rate"])
    critic_weight_decay: float = setting(0.01, "of AdamW", ge=0, known_as=["weight_decay"])
    actor_weight_decay: float = setting(0.05, "of AdamW", ge=0, known_as=["weight_decay"])
    tau: float = setting(
        0.15, "fraction by which target networks move per actor update", gt=0, le=1
    )
    anneal_steps: float | None = setting(
        None, "length of the schedules, in steps; none is 3/4 of the budget, at least 500000", gt=0
    )


@dataclass(frozen=True, kw_only=True)
class _DiscountHyperparams(Hyperparams):
    discount: float = setting(0.99, "per step", ge=0, le=1, known_as=["gamma", "discounting"])


@dataclass(frozen=True, kw_only=True)
class SacHyperparams(LearnerHyperparams, _DiscountHyperparams):
    """The hyperparameters of `sac`."""

    initial_temperature: float = setting(0.01, "weight of the entropy", gt=0, known_as=["ent_coef"])


@dataclass(frozen=True, kw_only=True)
class Td3Config(OffPolicyConfig):
    """The config of `td3` and `ddpg`."""

    target_actor: bool = setting(False, "take target actions from a target copy of the actor")


@dataclass(frozen=True, kw_only=True)
class CerlHyperparams(LearnerHyperparams):
    """TD3's hyperparameters, without the discount."""

    action_noise: float = setting(
        0.1,
        "standard deviation while collecting, in half-ranges of the action",
        ge=0,
        known_as=["exploration_noise"],
    )
    nonterminating_noise: float | None = setting(
        0.25, "replaces action_noise while long episodes never terminate; none if you set it", ge=0
    )
    target_noise: float = setting(
        0.1,
        "standard deviation of the target action, in half-ranges",
        ge=0,
        known_as=["target_policy_noise", "policy_noise"],
    )
    saturation_penalty: float = setting(
        0.1, "weight of the actor's squared pre-tanh output, times 1 - discount", ge=0
    )


@dataclass(frozen=True, kw_only=True)
class Td3Hyperparams(CerlHyperparams, _DiscountHyperparams):
    """The hyperparameters of `td3`, `ddpg`, `erl` and `pderl`."""


@dataclass(frozen=True, kw_only=True)
class _GaussianConfig(Config):
    divide_variance: bool = setting(
        True, "divide the elites' variance by their number, as the authors' code does"
    )


@dataclass(frozen=True, kw_only=True)
class CemHyperparams(Hyperparams):
    initial_variance: float = setting(1e-3, "of the Gaussian, and the first added variance", gt=0)
    final_variance: float = setting(3e-4, "what the added variance decays to", ge=0)


@dataclass(frozen=True, kw_only=True)
class _SampledActorsConfig(_GaussianConfig, Td3Config):
    keep_optimizer_state: bool = setting(
        True, "a sampled actor continues from the last one's optimizer state"
    )


@dataclass(frozen=True, kw_only=True)
class DbcemConfig(_SampledActorsConfig):
    """The config of `dbcem-td3`."""

    critic: CriticConfig = CriticConfig(heads=1)
    actors: int = setting(2, "N, the actor-critic pairs trained in each iteration", ge=1)
    actor_buffer_size: int = setting(
        10, "K, the actors that the actor buffer holds", ge=1, known_as=["buffer_size"]
    )
    pooled_targets: bool = setting(
        True, "the critics learn from one mini-batch, with a target over all their Q networks"
    )
    shared_critic: bool = setting(
        False, "every actor maximizes the first critic; the others only serve its target"
    )

    @property
    def num_actors(self) -> int:
        return self.actors

    @property
    def num_target_heads(self) -> int:
        return self.critic.heads * (self.actors if self.pooled_targets else 1)

    @property
    def can_overlap(self) -> bool:
        # The elites must span generations. Otherwise odd and even ones are two chains that drift
        # apart, and the variance, which includes their distance, diverges.
        return self.actor_buffer_size // 2 > self.actors

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shared_critic and not self.pooled_targets:
            raise InputError("shared_critic needs pooled_targets. Set that to true as well.")
        if self.actors > self.actor_buffer_size:
            raise InputError(
                f"actors ({self.actors}) must not exceed actor_buffer_size "
                f"({self.actor_buffer_size})."
            )


@dataclass(frozen=True, kw_only=True)
class CemTd3Hyperparams(CemHyperparams, Td3Hyperparams):
    pass


@dataclass(frozen=True, kw_only=True)
class DbcemHyperparams(CemTd3Hyperparams):
    """The hyperparameters of `dbcem-td3`."""

    fitness_decay: float = setting(0.8, "alpha, per iteration, in the actor buffer", ge=0, le=1)


@dataclass(frozen=True, kw_only=True)
class _PopulationConfig(Td3Config):
    population: int = setting(10, "actors in a generation", ge=2, known_as=["population_size"])


@dataclass(frozen=True, kw_only=True)
class CemTd3Config(_SampledActorsConfig, _PopulationConfig):
    segment_steps: ClassVar[int] = 640

    @property
    def num_actors(self) -> int:
        return self.population

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.collection.overlap:
            raise InputError(
                "cem-td3 cannot overlap, because each generation is sampled from the Gaussian that "
                "the last one refits. Set overlap to false."
            )


@dataclass(frozen=True, kw_only=True)
class ErlConfig(_PopulationConfig):
    elites: int = setting(2, "actors that survive a generation unchanged", ge=1)
    fitness_episodes: int = setting(1, "episodes that a fitness averages", ge=1)
    sync_every: int = setting(1, "generations between injections of the learners' actors", ge=1)
    # Each of eleven or more actors needs enough steps for a fitness estimate.
    segment_steps: ClassVar[int] = 2048

    @property
    def num_learners(self) -> int:
        return 1

    @property
    def num_population_actors(self) -> int:
        return self.population * self.fitness_episodes

    @property
    def num_actors(self) -> int:
        return self.num_population_actors + 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.population < max(self.elites + self.num_learners, 3):
            raise InputError(
                f"population ({self.population}) must be at least 3, and at least elites "
                f"({self.elites}) + the number of learners ({self.num_learners})."
            )


@dataclass(frozen=True, kw_only=True)
class PderlConfig(ErlConfig):
    observation_buffer_size: int = setting(8000, "observations that each individual keeps", ge=2)
    distillation_epochs: int = setting(12, "passes over a child's observations", ge=0)


@dataclass(frozen=True, kw_only=True)
class CerlConfig(ErlConfig):
    discounts: tuple[float, ...] = setting(
        (0.9, 0.99, 0.997, 0.9995), "one learner each", ge=0, le=1, known_as=["discount"]
    )
    learner_episodes: int = setting(10, "episodes that the bandit allocates", ge=1)

    @property
    def num_learners(self) -> int:
        return len(self.discounts)

    @property
    def num_actors(self) -> int:
        return self.num_population_actors + self.learner_episodes

    def get_unused_settings(self) -> dict[str, str]:
        return super().get_unused_settings() | {"adapt_discount": "the discounts are fixed"}


@dataclass(frozen=True, kw_only=True)
class EvolutionConfig(Config):
    convolutions: bool = setting(False, "put Nature DQN's convolutions before the actor's layers")
    convolution_channels: tuple[int, ...] = setting((32, 64, 64), "of up to three of them", ge=1)
    fitness_episodes: int = setting(1, "episodes that a fitness averages", ge=1)
    random_episodes: bool = setting(False, "draw their number from 1 to fitness_episodes")
    shared_episodes: bool = setting(True, "a generation's actors get the same episode seeds")
    train_time_limit: int | None = setting(None, "steps at which training episodes are cut", ge=1)
    initial_time_limit: int | None = setting(None, "a lower one, for initial_steps", ge=1)
    initial_steps: int | None = setting(None, "how long it lasts; none is half the budget", ge=1)

    def __post_init__(self) -> None:
        if self.convolutions and (self.actor.normalize_observations or self.actor.norm != "none"):
            raise InputError(
                "convolutions have their own normalization. Set normalize_observations to false, "
                "and actor_norm to none."
            )
        if len(self.convolution_channels) > 3:
            raise InputError(f"convolution_channels {self.convolution_channels} has over 3 values.")

    def get_unused_settings(self) -> dict[str, str]:
        unused = {} if self.convolutions else {"convolution_channels": "convolutions is false"}
        if self.initial_time_limit is None:
            unused["initial_steps"] = "initial_time_limit is none"
        elif self.train_time_limit and self.initial_time_limit >= self.train_time_limit:
            reason = "initial_time_limit is not below train_time_limit"
            unused |= dict.fromkeys(("initial_time_limit", "initial_steps"), reason)
        if self.random_episodes and self.fitness_episodes == 1:
            unused["random_episodes"] = "fitness_episodes is 1"
        return unused


@dataclass(frozen=True, kw_only=True)
class CemConfig(_GaussianConfig, EvolutionConfig):
    population: int = setting(10, "actors in a generation", ge=2, known_as=["population_size"])


Fisher = Literal["expected", "sampled"]
FinalPolicy = Literal["validated", "best-mean", "best-sample"]
Repulsion = Literal["overlapping", "constant"]


@dataclass(frozen=True, kw_only=True)
class NcnesConfig(EvolutionConfig):
    distributions: int = setting(3, "lambda, the Gaussians that repel each other", ge=1)
    samples: int = setting(10, "mu, the actors drawn from each; more with a larger budget", ge=2)
    mirrored: bool = setting(True, "draw them in pairs of opposite noise")
    initial_spread: float = setting(1 / 3, "of the means, in units of scale", ge=0)
    uniform_spread: bool = setting(False, "the means start uniform in that range, not normal")
    fisher: Fisher = setting("expected", "the Fisher terms' expectations, or their estimates")
    repulsion: Repulsion = setting(
        "overlapping", "between overlapping Gaussians on a schedule, or between all of them"
    )
    final_policy: FinalPolicy = setting(
        "validated",
        "the mean or sample that is best in further episodes, the best Gaussian's mean, or the "
        "best sample ever",
    )

    def get_unused_settings(self) -> dict[str, str]:
        names = ("diversity_weight", "repulsion") if self.distributions == 1 else ()
        return super().get_unused_settings() | dict.fromkeys(names, "distributions is 1")


@dataclass(frozen=True, kw_only=True)
class NcnesHyperparams(Hyperparams):
    scale: float = setting(0.2, "initial standard deviation of the parameters", gt=0)
    mean_learning_rate: float = setting(10.0, "of the means; by default, samples", gt=0)
    variance_learning_rate: float = setting(0.5, "of the variances; by default, samples / 20", ge=0)
    diversity_weight: float = setting(2.0, "phi, the weight of the distances", ge=0)
    anneal_steps: float | None = setting(
        None, "length of the schedules, in steps; none is the budget", gt=0
    )
