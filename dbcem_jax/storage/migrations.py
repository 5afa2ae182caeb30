"""Converts runs of an earlier format, with one function per version, applied in sequence."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

FORMAT_VERSION = 3

type Arrays = Mapping[str, np.ndarray]

RENAMED_COLUMNS = {
    "deviation": "search_std",
    "separation": "mean_separation",
    "faults": "nonfinite_episode_count",
}
_RENAMED_SETTINGS = {
    "buffer_size": "actor_buffer_size",
    "actor_rate": "actor_learning_rate",
    "critic_rate": "critic_learning_rate",
    "mean_rate": "mean_learning_rate",
    "variance_rate": "variance_learning_rate",
    "target_rate": "tau",
    "actor_period": "policy_delay",
    "weight_decay": "critic_weight_decay",
    "actor_decay": "actor_weight_decay",
    "standardize_observations": "normalize_observations",
    "diversity": "diversity_weight",
    "climb_target": "actor_uses_target_critic",
    "forecast_width": "dynamics_hidden_size",
    "episode_cap": "train_time_limit",
    "result": "final_policy",
    "planned_steps": "anneal_steps",
    "memory_size": "observation_buffer_size",
}
_OPTIONAL_SETTINGS = ("anneal_steps", "huber_width", "dynamics_hidden_size", "train_time_limit")
# Patterns and replacements for the names of checkpoint arrays, applied in order.
_RENAMED_ARRAYS = (
    (r"^faults$", "nonfinite_episode_count"),
    (r"^observation_moments", "observation_statistics"),
    (r"^reward_moments", "reward_statistics.magnitude"),
    (r"^replay\.added", "replay.insert_count"),
    (r"^reference$", "reference_batch"),
    (r"^leader$", "search.best_distribution_index"),
    (r"^(pair|learners)\.0\.", r"\1.actor."),
    (r"^(pair|learners)\.1\.", r"\1.critic."),
    (r"\b(actor|critic|critic_buffer)\.target\.", r"\1.target_params."),
    (r"\b(actor|critic|critic_buffer)\.optimizer\.", r"\1.opt_state."),
    (r"^actor_optimizers?\.", "actor_opt_state."),
    (r"^actor_buffer\.actors", "actor_buffer.candidates"),
    (r"^champion", "best_actor"),
    (r"^extras\.episodes", "selector_state.pull_counts"),
    (r"^extras\.values", "selector_state.values"),
    (r"^extras\.", "variation_state."),
    (r"^(actor_|critic|best_actor|population|learners|selector_|variation_)", r"agent.\1"),
    (r"^pair\.", "agent."),
)


def migrate_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    for migrate_fn in (_migrate_config_1, _migrate_config_2)[config["format_version"] - 1 :]:
        config = migrate_fn(config)
    return config


def _migrate_config_1(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Adds, as settings, what format 1 always did."""
    added: dict[str, Any] = {"convolutions": False, "random_episodes": False, "episode_cap": 0}
    if "critic_rate" in config["settings"]:
        added = {"actor_decay": 0.0, "huber_width": 0.0, "forecast_width": 0, "anneal_steps": 0.0}
        added |= {"whiten": False, "climb_target": False, "anneal": False}
    if config["algo"] == "dbcem-td3":
        added["shared_critic"] = False
    return {**config, "format_version": 2, "settings": added | config["settings"]}


def _migrate_config_2(config: Mapping[str, Any]) -> Mapping[str, Any]:
    settings = {_RENAMED_SETTINGS.get(k, k): v for k, v in config["settings"].items()}
    settings |= {name: settings[name] or None for name in _OPTIONAL_SETTINGS if name in settings}
    default_anneal_steps = config["steps"]
    if "whiten" in settings:
        default_anneal_steps = max(0.75 * config["steps"], 500_000)
        settings |= {"num_envs": None, "rollout_length": None, "overlap": False}
        settings |= {"critic_atoms": None, "exploration_steps": 0, "recency": 1.0}
        settings |= {"adapt_discount": False, "policy_averaging": 0.0}
        settings["adam_b2"] = 0.99 if settings["whiten"] else 0.999
        if "divide_variance" in settings:
            settings["keep_optimizer_state"] = settings["whiten"]
    if "action_noise" in settings:
        settings["nonterminating_noise"] = None
    if "discounts" in settings:
        del settings["discount"]
    if "convolutions" in settings:
        settings |= {"convolution_channels": [32, 64, 64], "shared_episodes": False}
        settings |= {"initial_time_limit": None, "initial_steps": None}
    if "distributions" in settings:
        settings |= {"mirrored": False, "uniform_spread": False}
        is_paper = config["preset"] == "paper"
        settings["initial_spread"] = 1.0 if is_paper else 1 / 3
        settings["fisher"] = "sampled" if is_paper else "expected"
        settings["repulsion"] = "constant" if is_paper else "overlapping"
        # Before 0.3.0, the weight of `fast` had another scale.
        if not is_paper and config["versions"].get("dbcem-jax") in ("0.1.0", "0.2.0"):
            settings["diversity_weight"] *= 20_000
    is_derived = settings.get("anneal_steps") in (None, default_anneal_steps)
    return {
        **config,
        "format_version": 3,
        "min_checkpoint_seconds": 0.0,
        "computing_model": settings.pop("computing_model", None),
        "settings": settings,
        "explicit_settings": [] if is_derived else ["anneal_steps"],
        **dict.fromkeys(("task_name", "method_name", "fingerprints", "spaces")),
        **dict.fromkeys(("target_return", "max_seconds", "init_from")),
    }


def is_current_checkpoint(arrays: Arrays) -> bool:
    """A run that has been resumed may hold checkpoints that are older than its `config.json`."""
    return "run.identity" in arrays


def get_checkpoint_hyperparams(arrays: Arrays) -> dict[str, float]:
    """Those of a checkpoint of format 1 or 2 that the migration of the config leaves unchanged."""
    names = {name.removeprefix("rates."): name for name in arrays if name.startswith("rates.")}
    values = {
        _RENAMED_SETTINGS.get(key, key): float(arrays[name][0]) for key, name in names.items()
    }
    changed = ["diversity_weight", "anneal_steps", *["discount"] * ("extras.values" in arrays)]
    return {name: value for name, value in values.items() if value and name not in changed}


def migrate_checkpoint(arrays: Arrays, settings: Mapping[str, Any]) -> Arrays:
    """Converts the state of formats 1 and 2, which differ only in their hyperparameters."""
    zeros = np.zeros(len(arrays["env_steps"]), np.float32)
    migrated: dict[str, np.ndarray] = {
        f"hyperparams.{k}": zeros + v for k, v in settings.items() if isinstance(v, float)
    }
    is_off_policy = "replay.rows" in arrays
    for name, array in arrays.items():
        for pattern, replacement in _RENAMED_ARRAYS:
            name = re.sub(pattern, replacement, name)
        prefix = "agent.gaussian" if is_off_policy else "search.distribution"
        migrated[re.sub("^gaussian", prefix, name)] = array
    variance = arrays["observation_moments.variance"]
    migrated["observation_statistics.variance"] = migrate_variance(variance)
    if is_off_policy:
        migrated["update_budget"] = zeros
        pair = np.stack([zeros, zeros], axis=1)
        empty = {"count": zeros, "mean": pair, "variance": pair + 1}
        migrated |= {f"reward_statistics.outcome.{name}": array for name, array in empty.items()}
    if "gaussian.mean" in arrays and is_off_policy:
        # These algorithms sampled and trained their actors at the start of the next iteration.
        mean, variance = arrays["gaussian.mean"][:, None], arrays["gaussian.variance"][:, None]
        shape = settings.get("actors") or settings["population"], mean.shape[-1]
        noise = np.random.default_rng(0).standard_normal(shape, np.float32)
        migrated["agent.candidates"] = mean + np.sqrt(variance) * noise
        is_ready = arrays["replay.added"] >= settings["learning_starts"]
        due = is_ready * arrays["new_steps"] * arrays["rates.updates_per_step"]
        migrated["update_budget"] = due.astype(np.float32)
    elif "gaussian.mean" in arrays:
        migrated["search.key"] = ~arrays["key"]
        migrated["search.generation"] = arrays["iteration"]
        migrated["search.best_vector"] = arrays["gaussian.mean"]
        migrated["search.best_fitness"] = zeros - np.inf
        migrated["search.best_distribution_index"] = zeros.astype(np.int32)
    return migrated


def migrate_variance(variance: np.ndarray) -> np.ndarray:
    """Formats 1 and 2 added 1e-8 to every standard deviation. Below 1e-6, format 3 adds 1%."""
    is_small = (variance > 1e-30) & (variance < 1e-12)
    return np.where(is_small, ((np.sqrt(variance) + 1e-8) / 1.01) ** 2, variance).astype(np.float32)
