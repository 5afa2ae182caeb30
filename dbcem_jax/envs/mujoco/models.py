"""Loads a model, and reads its action bounds and its first pose."""

import copy
from pathlib import Path

import mujoco
import numpy as np

from dbcem_jax.envs.mujoco.messages import redirect_mujoco_warnings
from dbcem_jax.envs.spaces import Box
from dbcem_jax.errors import InputError, make_unknown_name_error

type ModelSource = str | Path | mujoco.MjModel | mujoco.MjSpec


def load_model(source: ModelSource) -> mujoco.MjModel:
    """Returns a new model, which later changes to `source` do not affect."""
    redirect_mujoco_warnings()
    try:
        if isinstance(source, mujoco.MjModel):
            model = copy.copy(source)
        elif isinstance(source, mujoco.MjSpec):
            model = source.copy().compile()
        else:
            model = mujoco.MjModel.from_xml_path(str(Path(source).expanduser()))
    except TypeError:
        raise InputError(
            f"model is a {type(source).__name__}, expected a path, an MjModel or an MjSpec."
        ) from None
    except ValueError as error:
        if "</mujoco>" in str(source):
            raise InputError(
                "model is XML text. Pass mujoco.MjModel.from_xml_string(text)."
            ) from None
        name = "the MjSpec" if isinstance(source, mujoco.MjSpec) else source
        raise InputError(f"MuJoCo cannot load {name}: {error}") from error
    if model.opt.enableflags & mujoco.mjtEnableBit.mjENBL_SLEEP:
        raise InputError(
            'the model enables sleeping, which makes a step impure. Remove sleep="enable".'
        )
    return model


def get_action_bounds(model: mujoco.MjModel) -> Box:
    """Each control's `ctrlrange` or, for a position actuator without one, its joint's range."""
    if model.nu == 0:
        raise InputError("the model has no actuators. Add some, each with a ctrlrange.")
    ranges, unbounded = model.actuator_ctrlrange.copy(), dict[str, None]()
    owners = np.repeat(np.arange(model.nactuator), model.actuator_ctrlnum).tolist()
    for control in np.flatnonzero(~model.actuator_ctrllimited.astype(bool)):
        actuator = owners[control]
        if (joint_range := _get_position_range(model, actuator)) is None:
            unbounded[model.actuator(actuator).name or f"number {actuator}"] = None
        else:
            ranges[control] = joint_range
    if unbounded:
        raise InputError(
            f"these actuators have no ctrlrange: {', '.join(unbounded)}. Give each one, such as "
            'ctrlrange="-1 1". For a position actuator, a range on its joint is enough.'
        )
    return Box.between(*ranges.T)


def select_keyframe(model: mujoco.MjModel, keyframe: str | int | None) -> int:
    """By default "home"; else the first, if the default pose violates a joint limit; else -1."""
    names = [model.key(index).name for index in range(model.nkey)]
    if keyframe is None:
        is_scalar = model.jnt_type >= mujoco.mjtJoint.mjJNT_SLIDE.value
        positions, (low, high) = model.qpos0[model.jnt_qposadr], model.jnt_range.T
        is_outside = is_scalar & model.jnt_limited & ((positions < low) | (positions > high))
        return names.index("home") if "home" in names else 0 if names and is_outside.any() else -1
    if isinstance(keyframe, str) and any(names):
        if keyframe not in names:
            raise make_unknown_name_error("keyframe", keyframe, filter(None, names))
        return names.index(keyframe)
    if isinstance(keyframe, bool | float) or keyframe not in range(model.nkey):
        raise InputError(f"there is no keyframe {keyframe!r}: the model has {model.nkey}.")
    return int(keyframe)


def _get_position_range(model: mujoco.MjModel, actuator: int) -> np.ndarray | None:
    joint, gain = model.actuator_trnid[actuator, 0], model.actuator_gainprm[actuator, 0]
    is_position = (
        model.actuator_ctrlnum[actuator] == 1
        and model.actuator_trntype[actuator] == mujoco.mjtTrn.mjTRN_JOINT.value
        and model.actuator_dyntype[actuator] != mujoco.mjtDyn.mjDYN_INTEGRATOR.value
        and model.actuator_biastype[actuator] == mujoco.mjtBias.mjBIAS_AFFINE.value
        and gain == -model.actuator_biasprm[actuator, 1] != 0
        and model.jnt_type[joint] >= mujoco.mjtJoint.mjJNT_SLIDE.value
        and model.jnt_limited[joint]
    )
    if not is_position:
        return None
    # The control is a target for the actuator's length, which is gear times the joint's position.
    return np.sort(model.actuator_gear[model.actuator_outadr[actuator], 0] * model.jnt_range[joint])
