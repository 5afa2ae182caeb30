"""One Atari emulator, as a Gymnasium environment. Worker processes import this: it has no JAX."""

import math
from typing import Any

import ale_py.roms
import gymnasium
import numpy as np

FRAME_SKIP, FRAME_SIZE = 4, 84
NOOP_RANGE = (6, 30)
STALL_STEPS = 250
"""After so many steps without a reward, the game may be waiting for FIRE."""
# They never wait for it, and the NCNES article runs them without.
_GAMES_WITHOUT_FIRE = ("beam_rider", "enduro")


class AtariGame(gymnasium.Env[np.ndarray, int]):
    """Each observation is one gray frame. There are no sticky actions, and no reward clipping.

    ale-py's vector environment repeats an episode only by reloading the ROM, which costs as much
    as 170 steps. This restores a saved state, and its steps are faster too.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 60 / FRAME_SKIP}  # noqa: RUF012

    def __init__(self, rom: str) -> None:
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self._emulator = emulator = ale_py.ALEInterface()
        emulator.setFloat("repeat_action_probability", 0.0)
        emulator.setInt("random_seed", 0)
        emulator.loadROM(str(ale_py.roms.get_rom_path(rom)))
        emulator.reset_game()
        self._initial_state = emulator.cloneSystemState()
        self._actions = emulator.getMinimalActionSet()
        self._presses_fire = ale_py.Action.FIRE in self._actions and rom not in _GAMES_WITHOUT_FIRE
        height, width = emulator.getScreenDims()
        self._screens = np.zeros((2, height, width), np.uint8)
        self._row_weights, self._column_weights = map(compute_area_weights, (height, width))
        self.observation_space = gymnasium.spaces.Box(0, 255, (FRAME_SIZE, FRAME_SIZE), np.uint8)
        self.action_space = gymnasium.spaces.Discrete(len(self._actions))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        super().reset(seed=seed)
        self._emulator.restoreSystemState(self._initial_state)
        noop_count = int(self.np_random.integers(*NOOP_RANGE, endpoint=True))
        self._run_frames(ale_py.Action.NOOP, noop_count)
        self._lives, self._steps_until_fire = self._emulator.lives(), 0
        return self._read_frame(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, Any]:
        is_firing = self._presses_fire and not self._steps_until_fire
        reward = self._run_frames(ale_py.Action.FIRE if is_firing else self._actions[action])
        self._steps_until_fire = STALL_STEPS if reward or is_firing else self._steps_until_fire - 1
        if (lives := self._emulator.lives()) < self._lives:
            self._steps_until_fire = 0
        self._lives = lives
        return self._read_frame(), reward, self._emulator.game_over(), False, {}

    def render(self) -> np.ndarray:
        """The policy's newest frame, enlarged."""
        return np.kron(self._read_frame()[..., None], np.ones((4, 4, 3), np.uint8))

    def _run_frames(self, action: ale_py.Action, count: int = FRAME_SKIP) -> int:
        reward = 0
        for remaining in reversed(range(count)):
            reward += self._emulator.act(action)
            if remaining < len(self._screens):
                self._emulator.getScreenGrayscale(self._screens[remaining])
        return reward

    def _read_frame(self) -> np.ndarray:
        """The maximum of the last two screens, because sprites flicker, resized by area."""
        screen = np.maximum(*self._screens).astype(np.float32)
        rows = self._row_weights @ screen.reshape(-1, self._row_weights.shape[1], screen.shape[1])
        frame = rows.reshape(-1, self._column_weights.shape[1]) @ self._column_weights.T
        return np.rint(frame).astype(np.uint8).reshape(FRAME_SIZE, FRAME_SIZE)


def compute_area_weights(size: int) -> np.ndarray:
    """The block, `[outputs, inputs]`, that repeats along the matrix which resizes an axis."""
    block_count = math.gcd(size, FRAME_SIZE)
    input_count, output_count = size // block_count, FRAME_SIZE // block_count
    subpixels = np.eye(input_count, dtype=np.float32).repeat(output_count, axis=0)
    return subpixels.reshape(output_count, input_count, input_count).mean(axis=1)
