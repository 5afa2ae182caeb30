"""Renders an episode of a MuJoCo model off-screen."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import mujoco
import numpy as np

from dbcem_jax.envs.base import ActionFn, Env
from dbcem_jax.envs.mujoco.randomization import set_model_values
from dbcem_jax.errors import InputError, make_unknown_name_error, require_opengl

WIDTH, HEIGHT = 480, 320


def render_mujoco_episode(
    env: Env,
    action_fn: ActionFn,
    model: mujoco.MjModel,
    pose_fn: Callable[[Any], Mapping[str, jax.Array]],
    camera_name: str | None,
    model_values_fn: Callable[[Any], Mapping[str, jax.Array]] = lambda _: {},
) -> Iterator[Callable[[], np.ndarray]]:
    """The two functions map the environment's own state to fields of `MjData` and `MjModel`."""
    model, (state, observation) = copy.copy(model), env.reset(jax.random.key(0))
    set_model_values(model, model_values_fn(state.inner))
    # A fast robot would leave the rendered floor. To the physics, planes are already infinite.
    planes = model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE
    model.geom_size[planes, :2] = 0
    materials = model.geom_matid[planes & (model.geom_matid >= 0)]
    model.mat_texuniform[materials], model.mat_texrepeat[materials] = True, 1
    data, camera = mujoco.MjData(model), select_camera(model, camera_name)
    with require_opengl():
        renderer = mujoco.Renderer(model, HEIGHT, WIDTH)

    def render() -> np.ndarray:
        for name, value in pose_fn(state.inner).items():
            setattr(data, name, value)
        mujoco.mj_forward(model, data)
        renderer.update_scene(data, camera)
        return renderer.render()

    with renderer:
        while True:
            yield render
            state, timestep = env.step(state, action_fn(observation))
            observation = timestep.observation
            if timestep.terminated or timestep.truncated:
                return


def select_camera(model: mujoco.MjModel, name: str | None) -> Any:
    """By default, the first camera that is not fixed to a moving body, or else a free one."""
    names = [model.camera(index).name for index in range(model.ncam)]
    if name is not None:
        if not names:
            raise InputError(f"this model has no camera {name!r}, nor any other. Leave it out.")
        if name not in names:
            raise make_unknown_name_error("camera", name, names)
        return names.index(name)
    is_on_robot = model.body_weldid[model.cam_bodyid] > 0
    is_on_robot &= model.cam_mode == mujoco.mjtCamLight.mjCAMLIGHT_FIXED
    if not is_on_robot.all():
        return int(np.argmin(is_on_robot))
    camera = mujoco.MjvCamera()
    mujoco.mjv_defaultFreeCamera(model, camera)
    # Follows the center of mass of the first actuated tree, which may leave a static view.
    joints = model.actuator_trnid[model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT, 0]
    root = model.body_rootid[model.jnt_bodyid[joints[0] if len(joints) else 0]]
    has_free_joint = model.jnt_type[model.jnt_bodyid == root] == mujoco.mjtJoint.mjJNT_FREE
    if has_free_joint.any():
        camera.type, camera.trackbodyid = mujoco.mjtCamera.mjCAMERA_TRACKING, root
    return camera
