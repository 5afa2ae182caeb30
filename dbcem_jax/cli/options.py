"""The commands' own options."""

import re
from dataclasses import dataclass

from dbcem_jax.config.fields import setting
from dbcem_jax.config.run import VIEWS, EngineName, View, Which, XAxis
from dbcem_jax.errors import InputError
from dbcem_jax.registry import DEFAULT_ALGORITHM, DEFAULT_PRESET


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    env: str = setting("", "ant, Hopper-v5, gym:ID, module:function and others: see `dbcem list`")
    algo: str = setting(DEFAULT_ALGORITHM, "a name from `dbcem list`, or module:attribute")
    preset: str = setting(
        DEFAULT_PRESET, "fast; large, for accelerators; or paper, the published algorithm"
    )
    out: str | None = setting(None, "the run's directory (default: a new one under runs/)")


@dataclass(frozen=True, kw_only=True)
class HostOptions:
    coordinator: str = setting(
        "", "for several hosts: process 0's HOST:PORT, or auto in a cluster that JAX detects"
    )
    processes: int | None = setting(None, "how many take part", ge=1)
    process_id: int = setting(0, "this one's index, from 0", ge=0)

    def __post_init__(self) -> None:
        if self.coordinator in ("", "auto"):
            if self.processes or self.process_id:
                raise InputError("processes and process_id need --coordinator HOST:PORT.")
        elif not (match := re.fullmatch(r"\S+:(\d+)", self.coordinator)):
            raise InputError(f"coordinator must be HOST:PORT or auto, not {self.coordinator!r}.")
        elif not 0 < int(match[1]) < 2**16:
            raise InputError(f"the coordinator's port must be 1 to 65535, not {match[1]}.")
        elif self.process_id >= (self.processes or 0):
            raise InputError("--coordinator needs --processes N, and a --process-id below N.")


@dataclass(frozen=True, kw_only=True)
class StoredEnvOptions:
    env: str | None = setting(None, "the run's module:function, which lets it be imported")


@dataclass(frozen=True, kw_only=True)
class StoredAlgorithmOptions(StoredEnvOptions):
    algo: str | None = setting(None, "the run's module:attribute, if the algorithm is your own")


@dataclass(frozen=True, kw_only=True)
class ResumeOptions(StoredAlgorithmOptions):
    steps: int | None = setting(None, "a new, larger budget for the whole run", ge=1)
    target_return: float | None = setting(None, "replaces the run's")
    max_seconds: float | None = setting(None, "replaces the run's", gt=0)
    accept_code_change: bool = setting(False, "continue although your own code has changed")


@dataclass(frozen=True, kw_only=True)
class SeedOptions:
    seed: int | None = setting(None, "which one (default: the lowest)", ge=0, le=2**32 - 1)


@dataclass(frozen=True, kw_only=True)
class WhichOptions:
    which: Which = setting("best", "the policy that the evaluations chose, or the newest")


@dataclass(frozen=True, kw_only=True)
class ExportOptions(WhichOptions, SeedOptions):
    pass


@dataclass(frozen=True, kw_only=True)
class EvalOptions(StoredEnvOptions, WhichOptions):
    episodes: int = setting(10, "for each seed", ge=1, le=4096)
    engine: EngineName = setting("auto", "physics; auto is mujoco")


@dataclass(frozen=True, kw_only=True)
class PlotOptions:
    x_axis: XAxis = setting("steps", "the horizontal axis")


@dataclass(frozen=True, kw_only=True)
class DiagnoseOptions(StoredAlgorithmOptions, SeedOptions):
    views: tuple[View, ...] = setting(VIEWS, "a column each")


@dataclass(frozen=True, kw_only=True)
class VideoOptions(StoredEnvOptions, ExportOptions):
    seconds: float = setting(60.0, "the most simulated time to render", gt=0)
    camera: str | None = setting(None, "a camera of the MuJoCo model (default: one that shows it)")
