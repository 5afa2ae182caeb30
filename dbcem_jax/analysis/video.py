"""Encodes the frames of `Env.render_episode`."""

import itertools
import math
from typing import Any

from dbcem_jax.analysis.output import open_output
from dbcem_jax.envs.base import Env
from dbcem_jax.errors import require_extra
from dbcem_jax.networks.policy import Policy
from dbcem_jax.types import PathLike

with require_extra("export"):
    import imageio.v2 as imageio

MAX_FRAMES_PER_SECOND = 30


def save_video(
    env: Env, policy: Policy, output: PathLike, max_seconds: float, camera: str | None
) -> None:
    """Writes an MP4 or a GIF of one episode, in real time."""
    step_seconds, render_fns = env.render_episode(policy, camera)
    stride = math.ceil(1 / (step_seconds * MAX_FRAMES_PER_SECOND))
    period, step_count = stride * step_seconds, math.ceil(max_seconds / step_seconds)
    with open_output(output, (".mp4", ".gif")) as path:
        options: Any = {"fps": 1 / period, "macro_block_size": 2}
        if path.suffix.lower() == ".gif":
            options = {"duration": 1000 * period, "loop": 0}
        with imageio.get_writer(path, **options) as writer:
            for render_fn in itertools.islice(
                render_fns, 0, min(step_count, env.time_limit), stride
            ):
                writer.append_data(render_fn())
