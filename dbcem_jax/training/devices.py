"""Which devices collect, learn and evaluate, and how their programs are compiled."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from dbcem_jax.algorithms.api import Algorithm
from dbcem_jax.errors import InputError
from dbcem_jax.jax_utils.backend import COMPILER_OPTIONS
from dbcem_jax.jax_utils.cores import get_core_count
from dbcem_jax.jax_utils.tree import get_byte_count
from dbcem_jax.storage.stored_config import DeviceDescription

# Each device holds a copy of its seed's state, so a larger state uses only one.
MAX_COPIED_BYTES = 2**30
# XLA would end the process when one device waits 40 s for another, as after Ctrl-Z.
_COLLECTIVE_TIMEOUT_OPTIONS = {
    f"xla_cpu_collective_{name}_seconds": 10**7
    for name in ("timeout", "call_warn_stuck", "call_terminate_timeout")
}


@dataclasses.dataclass(frozen=True)
class ExecutionConfig:
    """Each array of devices has a row for each shard of the seeds."""

    learner_devices: np.ndarray
    """The devices of a row divide each iteration's work."""
    collector_devices: np.ndarray
    evaluation_devices: np.ndarray
    seed_batch_size: int
    """How many seeds run at once."""
    num_threads: int
    """For the physics of each collector device."""

    @property
    def is_collection_concurrent(self) -> bool:
        return self.collector_devices[0, 0] != self.learner_devices[0, 0]

    @property
    def is_evaluation_concurrent(self) -> bool:
        return self.evaluation_devices[0, 0] != self.learner_devices[0, 0]

    def describe(self, seed_count: int) -> DeviceDescription:
        """The share of a run with so many seeds."""
        learner = self.learner_devices[0, 0]
        return DeviceDescription(
            learner.platform,
            learner.device_kind,
            self.learner_devices[:seed_count].size,
            self.collector_devices[0, 0].platform,
            self.num_threads,
            self.is_collection_concurrent,
        )


def plan_execution(
    algo: Algorithm, seed_count: int, learner_devices: np.ndarray
) -> ExecutionConfig:
    """Places collection and evaluation beside `learner_devices`, on spare cores if possible."""
    row_count, core_count = len(learner_devices), get_core_count()
    on_cpu = learner_devices[0, 0].platform == "cpu"
    # A CPU gains nothing from running seeds under vmap, so each device takes one at a time.
    batch_size = row_count if on_cpu else row_count * math.ceil(seed_count / row_count)
    local_count = learner_devices.size // jax.process_count()
    collector = evaluation = learner_devices[:, :1]
    if not algo.uses_segments:
        num_threads = core_count // local_count
    elif on_cpu:
        # Programs on one CPU device run in sequence, so concurrency needs further devices.
        spare = np.array(jax.local_devices()[local_count:])[:, None]
        if (
            algo.config.collection.overlap
            and min(len(spare), core_count - local_count) >= row_count
        ):
            collector, core_count = spare[:row_count], core_count - local_count
            evaluation = spare[-row_count:]
        num_threads = core_count // row_count
    else:
        # One core launches the accelerator's kernels.
        num_threads = core_count - 1 if core_count > 4 else core_count
        if algo.env.evaluates_on_host:
            cpus = _get_cpu_devices()
            collector = np.array([cpus[:1]]) if algo.env.runs_on_host else collector
            evaluation = np.array([cpus[-1:]])
    return ExecutionConfig(learner_devices, collector, evaluation, batch_size, max(num_threads, 1))


def select_devices(algo: Algorithm, seed_count: int, max_per_seed: float = math.inf) -> np.ndarray:
    """The fewest learner devices on which the seeds finish soonest."""
    devices, host_count = jax.local_devices(), jax.process_count()
    rows = 1 if host_count > 1 else math.ceil(seed_count / math.ceil(seed_count / len(devices)))
    usable = len(devices) if algo.workload.is_device_count_invariant else 1
    if jax.default_backend() == "cpu":
        usable = min(len(devices), get_core_count(), _get_pool_thread_count() - 1)
        usable = usable if get_byte_count(algo.state_shapes) <= MAX_COPIED_BYTES else 1
    limit = min(usable // rows, max_per_seed)
    per_seed = max((count for count in algo.workload.device_counts if count <= limit), default=1)
    if host_count > 1:
        return select_devices_across_hosts(per_seed)
    return np.array(devices[: rows * per_seed]).reshape(rows, per_seed)


def select_devices_across_hosts(max_per_seed: int) -> np.ndarray:
    """One row, with as many devices of each host."""
    by_host = [jax.local_devices(process) for process in range(jax.process_count())]
    per_seed = min(max_per_seed, *map(len, by_host))
    return np.array([devices[:per_seed] for devices in by_host]).reshape(1, -1)


def get_compiler_options(devices: np.ndarray) -> dict[str, Any]:
    options: dict[str, Any] = dict(COMPILER_OPTIONS)
    if devices.shape[1] > 1:
        options |= _COLLECTIVE_TIMEOUT_OPTIONS
    # XLA's fast matmuls leave their scratch memory to an idle thread to free. If every thread is
    # busy, each update leaks a megabyte until the iteration ends, so the slower matmuls are used.
    if devices.size // jax.process_count() >= _get_pool_thread_count():
        options["xla_cpu_experimental_ynn_fusion_type"] = ""
    return options


def _get_cpu_devices() -> list[Any]:
    try:
        return jax.local_devices(backend="cpu")
    except RuntimeError as error:
        raise InputError(
            "this environment runs on the CPU, which JAX_PLATFORMS leaves out. Add cpu to it."
        ) from error


def _get_pool_thread_count() -> int:
    """XLA's CPU pool has a thread for each core or for each device, whichever is more."""
    return max(get_core_count(), jax.local_device_count())
