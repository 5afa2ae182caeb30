"""Predicts which engine finishes a run sooner, from the model, the cores and the device."""

import jax
import mujoco
import numpy as np

from dbcem_jax.envs.mujoco.engine import Simulation
from dbcem_jax.envs.mujoco.models import get_action_bounds
from dbcem_jax.envs.step_timing import measure_step_seconds
from dbcem_jax.jax_utils.cores import get_core_count

# With fewer environments, an MJX step takes about as long as with this many.
MIN_MJX_ENVS = 1024
# Measured on an H100, for four locomotion models. See docs/tasks.md.
_MJX_CORE_EQUIVALENTS, _MJX_COMPILE_SECONDS = 5.0, 60.0
_DATA_CENTER_DEVICES = ("H100", "H200", "B200", "B300")
# Not measured: any other accelerator is assumed to be this much slower.
_OTHER_DEVICE_SLOWDOWN = 3.0
_THREAD_EFFICIENCY = 0.8


def is_mjx_faster(simulation: Simulation, step_count: int, num_envs: int | None) -> bool:
    """Whether MJX would finish `step_count` steps sooner than the C engine, with compiling."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return False
    if num_envs is not None and num_envs < MIN_MJX_ENVS:
        return False
    model, data, random = simulation.model, simulation.make_data(), np.random.default_rng(0)

    bounds = get_action_bounds(model)

    def step() -> None:
        data.ctrl = random.uniform(bounds.low, bounds.high)
        mujoco.mj_step(model, data, simulation.frame_skip)

    core_seconds = step_count * measure_step_seconds(step)
    mjx_seconds = core_seconds / _MJX_CORE_EQUIVALENTS
    if not any(kind in device.device_kind for kind in _DATA_CENTER_DEVICES):
        mjx_seconds *= _OTHER_DEVICE_SLOWDOWN
    c_seconds = core_seconds / max(_THREAD_EFFICIENCY * get_core_count(), 1)
    return _MJX_COMPILE_SECONDS + mjx_seconds < c_seconds
