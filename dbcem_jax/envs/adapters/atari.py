"""Atari games. The emulators run in a worker process for each core, and JAX stacks their frames."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dbcem_jax.envs.adapters.gymnasium import GymnasiumEnv
from dbcem_jax.envs.base import ActionFn, Env, Rendering, Timestep
from dbcem_jax.errors import InputError, make_unknown_name_error, require_extra
from dbcem_jax.jax_utils.cores import get_core_count

with require_extra("atari"):
    import ale_py.roms

    from dbcem_jax.envs.adapters.atari_game import FRAME_SIZE, FRAME_SKIP, AtariGame

TIME_LIMIT = 108_000 // FRAME_SKIP  # The usual half hour.
STACK_SHAPE = (4, FRAME_SIZE, FRAME_SIZE)


class AtariEnv(Env):
    """Its state is the game's and the last four frames. Before a reset's frame, they are black."""

    def __init__(self, rom: str) -> None:
        # The emulator holds Python's global lock, so only processes run it in parallel.
        self.num_workers = get_core_count() if get_core_count() > 1 else 0
        factory = functools.partial(AtariGame, rom)
        self.game = GymnasiumEnv(
            factory, self.num_workers, TIME_LIMIT, is_thread_safe=True, is_replayable=False
        )
        self.spaces = dataclasses.replace(self.game.spaces, observation_shapes=(STACK_SHAPE,))
        self.time_limit, self.metric_names, self._rom = TIME_LIMIT, (), rom

    @property
    def runs_on_host(self) -> bool:
        return True

    def reset_env(self, key: jax.Array) -> tuple[Any, jax.Array]:
        game_state, frame = self.game.reset_env(key)
        frames = _push_frame(jnp.zeros(STACK_SHAPE, jnp.float32), frame)
        return (game_state, frames), frames

    def step_env(self, state: Any, action: jax.Array, active: jax.Array) -> tuple[Any, Timestep]:
        game_state, timestep = self._get_limited_game().step_env(state[0], action, active)
        frames = _push_frame(state[1], timestep.observation)
        return (game_state, frames), timestep.replace(observation=frames)

    def render_episode(self, action_fn: ActionFn, camera: str | None) -> Rendering:
        frames: Any = np.zeros(STACK_SHAPE, np.float32)

        def get_action(frame: Any) -> jax.Array:
            nonlocal frames
            return action_fn(frames := _push_frame(frames, frame))

        return self._get_limited_game().render_episode(get_action, camera)

    def close(self) -> None:
        self.game.close()

    def get_user_code(self) -> Any:
        return self._rom

    def _get_limited_game(self) -> GymnasiumEnv:
        """It releases an emulator at this environment's time limit."""
        return self.game.replace(time_limit=self.time_limit)


def _push_frame(frames: jax.Array, frame: Any) -> jax.Array:
    return jnp.concatenate([frames[1:], frame[None]])


def make_atari(game: str) -> Env:
    """`BeamRider`, `beamrider` and `beam_rider` are the same."""
    roms = {rom.replace("_", ""): rom for rom in ale_py.roms.get_all_rom_ids()}
    name = game.lower().replace("_", "")
    if name not in roms:
        raise make_unknown_name_error("Atari game", name, roms)
    if not ale_py.ALEInterface.isSupportedROM(ale_py.roms.get_rom_path(roms[name])):
        raise InputError(f"ale-py cannot score {game} for one player. Choose another game.")
    return AtariEnv(roms[name]).replace(name=f"atari:{name}")
