"""A run's budget, evaluation, checkpoints and labels."""

import math
import os
from dataclasses import dataclass
from typing import Literal, get_args

from dbcem_jax.config.fields import build_dataclass, setting, validate_settings
from dbcem_jax.errors import InputError
from dbcem_jax.types import Settings

DEFAULT_STEPS = 1_000_000
DEFAULT_TIME_LIMIT = 1000
MAX_TIME_LIMIT = 1_000_000

EngineName = Literal["auto", "mujoco", "mjx", "warp"]
ENGINE_NAMES = get_args(EngineName)
ComputingModel = Literal["serial", "island", "hybrid"]
View = Literal["evolution", "weights", "diversity", "states"]
VIEWS = get_args(View)
Which = Literal["best", "last"]
XAxis = Literal["steps", "seconds"]


@dataclass(frozen=True, kw_only=True)
class EnvConfig:
    engine: EngineName = setting("auto", "physics; auto picks the one that is faster here")
    time_limit: int | None = setting(
        None,
        "steps in an episode (default: the environment's own, else 1000)",
        ge=1,
        le=MAX_TIME_LIMIT,
    )


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    steps: int = setting(DEFAULT_STEPS, "environment steps for each seed", ge=1)
    seeds: tuple[int, ...] = setting((0,), "one independent run each", ge=0, le=2**32 - 1)
    target_return: float | None = setting(
        None, "a seed stops at its first evaluation with at least this mean return"
    )
    max_seconds: float | None = setting(
        None, "evaluate, save and stop after so long; each resume gets as long again", gt=0
    )
    init_from: str | None = setting(None, "a run whose networks this one starts from")
    eval_every: int = setting(
        5_000, "steps between evaluations (default: a twentieth of the run; paper: 5000)", ge=1
    )
    eval_episodes: int = setting(
        5, "episodes in an evaluation (default: 5, up to 25 if short; paper: 10)", ge=1, le=4096
    )
    checkpoint_every: int = setting(
        200_000, "steps between checkpoints (default: 200000; paper: 25000)", ge=1
    )
    min_checkpoint_seconds: float = setting(
        30.0,
        "postpones a checkpoint that would follow the last one sooner "
        "(default: 30, or 0 if checkpoint_every is given)",
        ge=0,
    )
    tensorboard: bool = setting(False, "also log to DIR/tensorboard; needs the tensorboard extra")
    computing_model: ComputingModel | None = setting(
        None,
        "for ncnes and cem, what a device evaluates: everything, whole Gaussians, or single "
        "samples (default: hybrid)",
    )
    task_name: str | None = setting(None, "labels the environment in compare and plot")
    method_name: str | None = setting(None, "labels the algorithm in compare and plot")

    def __post_init__(self) -> None:
        if len(set(self.seeds)) < len(self.seeds):
            raise InputError(f"the seeds {list(self.seeds)} repeat. Give each seed once.")

    def is_on_target(self, mean_return: float) -> bool:
        return self.target_return is not None and mean_return >= self.target_return

    def get_deadline(self, start_time: float) -> float:
        return start_time + (self.max_seconds or math.inf)


def resolve_run_config(
    preset: str, values: Settings, time_limit: int = DEFAULT_TIME_LIMIT
) -> RunConfig:
    """Fills in the `values` that are missing or None."""
    values = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in values.items()}
    values = validate_settings({k: v for k, v in values.items() if v is not None}, RunConfig)
    if preset == "paper":
        defaults = {"eval_every": 5_000, "eval_episodes": 10, "checkpoint_every": 25_000}
    else:
        eval_every = max(values.get("steps", DEFAULT_STEPS) // 20, 5_000)
        # Short episodes are cheap, and their returns vary more.
        defaults = {"eval_every": eval_every, "eval_episodes": min(max(5_000 // time_limit, 5), 25)}
    if "checkpoint_every" in values:
        defaults["min_checkpoint_seconds"] = 0
    return build_dataclass(RunConfig, defaults | values)
