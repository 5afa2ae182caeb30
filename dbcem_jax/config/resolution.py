"""Resolves an algorithm's settings: defaults < preset < task < environment < user."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from dbcem_jax.config.algorithms import (
    Config,
    DbcemConfig,
    EvolutionConfig,
    Hyperparams,
    NcnesConfig,
    OffPolicyConfig,
)
from dbcem_jax.config.fields import build_dataclass
from dbcem_jax.config.run import DEFAULT_STEPS, DEFAULT_TIME_LIMIT
from dbcem_jax.errors import InputError
from dbcem_jax.types import Settings

MANY_ENVS = 64
# The prediction's cost grows with the observation: it more than doubles Humanoid's training time.
MAX_PREDICTED_OBSERVATION_SIZE = 128
HORIZON_SECONDS = 2.5
MIN_HORIZON_STEPS, DEFAULT_HORIZON_STEPS, MAX_HORIZON_STEPS = 50, 100, 200
MIN_SHORT_HORIZON_STEPS = 25
MIN_LONG_EPISODE_STEPS = 500


class EnvProperties(NamedTuple):
    """What the defaults follow, besides the budget."""

    needs_large_batch: bool = False
    """Whether a step takes milliseconds for any number of environments."""
    observation_size: int = 0
    dt: float | None = None
    time_limit: int = DEFAULT_TIME_LIMIT


def resolve_settings(
    config_type: type[Config],
    hyperparams_type: type[Hyperparams],
    preset: Settings,
    layers: Sequence[Settings],
    budget: int | None,
    env: EnvProperties,
) -> tuple[Config, Hyperparams]:
    """Merges the values, and derives those that follow from the budget and the environment.

    Args:
        config_type: The algorithm's static settings.
        hyperparams_type: Its traced settings.
        preset: The preset's table.
        layers: Values that override the preset, in rising priority.
        budget: The run's environment steps, or None in the caller's own loop.
        env: The environment's properties.

    Returns:
        The config and the hyperparameters.
    """
    overrides = {name: value for layer in layers for name, value in layer.items()}
    if "discount" in overrides:
        overrides = {"adapt_discount": False, **overrides}
    # A short episode that never terminates is usually a reaching task, which needs precision.
    if "action_noise" in overrides or env.time_limit < MIN_LONG_EPISODE_STEPS:
        overrides = {"nonterminating_noise": None, **overrides}
    if env.observation_size > MAX_PREDICTED_OBSERVATION_SIZE:
        preset = {**preset, "dynamics_hidden_size": None}
    values = {**preset, **overrides}
    config = build_dataclass(config_type, values)
    if isinstance(config, OffPolicyConfig) and config.collection.rollout_length:
        num_envs = config.collection.num_envs or max(
            _get_default_num_envs(budget or DEFAULT_STEPS, env.needs_large_batch), config.num_actors
        )
        total = config.segment_steps
        length = min(max(total // num_envs, total // 64), total // 16)
        scaled = preset.get("many_envs", {}) if num_envs >= MANY_ENVS else {}
        # After only 2,000 random steps, HalfCheetah often learns to run on its back.
        random_steps = min(
            max((budget or DEFAULT_STEPS) // 16, config.replay.learning_starts), 8_000
        )
        derived = {"rollout_length": length, "learning_starts": random_steps}
        values = {**derived, **preset, **scaled, **overrides, "num_envs": num_envs}
        config = build_dataclass(config_type, values)
    if isinstance(config, OffPolicyConfig) and config.adapt_discount:
        values.setdefault("discount", round(1 - 1 / _get_initial_horizon(env), 4))
    if isinstance(config, DbcemConfig) and not config.can_overlap:
        if "overlap" in overrides and config.collection.overlap:
            raise InputError(
                f"overlap needs an actor_buffer_size of at least {2 * config.actors + 2} with "
                f"{config.actors} actors, or the search diverges. Raise it, or leave overlap out."
            )
        config = build_dataclass(config_type, values | {"overlap": False})
    if isinstance(config, EvolutionConfig) and config.initial_time_limit:
        values["initial_steps"] = config.initial_steps or math.ceil((budget or DEFAULT_STEPS) / 2)
        config = build_dataclass(config_type, values)
    if isinstance(config, NcnesConfig):
        episode_steps = min(config.train_time_limit or env.time_limit, env.time_limit)
        values.setdefault("samples", _get_default_samples(budget or DEFAULT_STEPS, episode_steps))
        config = build_dataclass(config_type, values)
        # The gradients are means over the samples, of utilities that shrink with their number.
        samples = values["samples"]
        values = {"mean_learning_rate": samples, "variance_learning_rate": samples / 20, **values}
    if values.get("anneal_steps") is None:
        values["anneal_steps"] = config.get_default_anneal_steps(budget)
    return config, build_dataclass(hyperparams_type, values)


def _get_initial_horizon(env: EnvProperties) -> float:
    steps = HORIZON_SECONDS / env.dt if env.dt else DEFAULT_HORIZON_STEPS
    steps = min(max(steps, MIN_HORIZON_STEPS), MAX_HORIZON_STEPS)
    # Values beyond a short episode's end only add noise to the critic's targets.
    return min(steps, max(env.time_limit / 2, MIN_SHORT_HORIZON_STEPS))


def _get_default_samples(budget: int, episode_steps: int) -> int:
    """The population and the number of generations both grow with the root of the budget."""
    samples = math.sqrt(budget / max(episode_steps / DEFAULT_TIME_LIMIT, 1)) / 100
    return 8 * round(samples / 8) if samples >= 16 else 10


def _get_default_num_envs(budget: int, needs_large_batch: bool) -> int:
    """A power of two that leaves each environment enough steps for several episodes."""
    steps_per_env, low, high = (1000, 64, 4096) if needs_large_batch else (64_000, 8, 64)
    return min(max(2 ** round(math.log2(budget / steps_per_env)), low), high)
