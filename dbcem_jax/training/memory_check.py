"""Rejects a run that cannot fit, before anything is compiled or written."""

import jax
import psutil

from dbcem_jax.algorithms.api import Algorithm
from dbcem_jax.errors import InputError
from dbcem_jax.jax_utils.host_memory import get_host_memory_limit
from dbcem_jax.jax_utils.tree import get_byte_count

# Recording a step and learning from it holds about this many copies of it.
_COPIES_PER_RECORDED_STEP = 6


class MemoryLimitError(InputError):
    pass


def estimate_temporary_bytes(algo: Algorithm) -> int:
    """About the most memory that an iteration needs beside the state."""
    spaces, workload = algo.env.spaces, algo.workload
    step_size = _COPIES_PER_RECORDED_STEP * (spaces.observation_size + spaces.actions.size)
    return 4 * (workload.recorded_steps * step_size + workload.temporary_params)


def check_memory_requirements(
    algo: Algorithm, steps: int, seed_count: int, device_count: int
) -> None:
    """`device_count` is that of one seed on this host."""
    iteration_steps = algo.workload.max_steps_per_iteration
    if steps + iteration_steps >= 2**31:
        raise InputError(
            f"{steps:,} steps and a last iteration of {iteration_steps:,} exceed the limit of "
            "2³¹. Lower steps, time_limit, num_envs or rollout_length."
        )
    state_bytes = seed_count * get_byte_count(algo.state_shapes)
    # Each device holds the state, and saving and loading hold one more copy.
    device_bytes = (device_count + 1) * state_bytes + seed_count * estimate_temporary_bytes(algo)
    host_limit = max(get_host_memory_limit() - psutil.Process().memory_info().rss, 0)
    checks = [("memory", device_bytes, host_limit)]
    if statistics := jax.local_devices()[0].memory_stats():  # None on a CPU.
        device_limit = statistics["bytes_limit"] * min(seed_count, jax.local_device_count())
        # The host holds a checkpoint, and the copy that is read back.
        checks = [
            ("device memory", device_bytes, device_limit),
            ("host memory", 2 * state_bytes, host_limit),
        ]
    for kind, required, available in checks:
        if required > available:
            raise MemoryLimitError(
                f"this run needs {required / 1e9:,.1f} GB of {kind}, and {available / 1e9:,.1f} GB "
                "is available. Lower replay_size, num_envs, time_limit, the number of seeds, or "
                "the size of the networks or of the population."
            )
