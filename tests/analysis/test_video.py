import os
import subprocess
import sys

import imageio.v2 as imageio
import numpy as np
from probes import make_untrained_policy

import dbcem_jax as dj
from dbcem_jax.networks.mlp import MLP


def test_video_renders_headless_or_names_missing_package(tmp_path, opengl):
    env = dj.make_env("halfcheetah")
    dj.save_policy(make_untrained_policy(env.spaces, MLP((8,), 6)), tmp_path, env)
    command = [sys.executable, "-m", "dbcem_jax", "video", tmp_path, "--seconds", "0.5", "--output"]
    headless = {key: value for key, value in os.environ.items() if key != "DISPLAY"}
    subprocess.run([*command, tmp_path / "clip.mp4"], env=headless, check=True)
    frames = imageio.mimread(tmp_path / "clip.mp4")
    assert len(frames) == 10
    assert not np.array_equal(frames[0], frames[-1])

    without_opengl = headless | {"MUJOCO_GL": "disable"}
    failed = subprocess.run([*command, tmp_path / "b.gif"], env=without_opengl, capture_output=True)
    assert failed.returncode == 2
    assert b"apt install" in failed.stderr
    assert not (tmp_path / "b.gif").exists()
