"""MuJoCo's own warnings. Worker processes import this, so it imports no JAX."""

import logging

import mujoco


def redirect_mujoco_warnings() -> None:
    """With no handler, MuJoCo prints its warnings and writes them to the working directory."""
    if mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(logging.getLogger(__name__).debug)
