"""What a physics engine does, and which fields of `MjData` a task may read."""

import contextlib
import dataclasses
import io
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import jax
import mujoco
from flax import struct

DataFields = Mapping[str, jax.Array]
"""Fields of MuJoCo's `MjData` by name, in float32. They are NaN after an instability."""

STATE_FIELDS = frozenset("time qpos qvel act ctrl mocap_pos mocap_quat userdata".split())
POST_CONSTRAINT_FIELDS = frozenset({"cacc", "cfrc_ext", "cfrc_int"})
"""`mj_rnePostConstraint` computes these."""
SUBTREE_VELOCITY_FIELDS = frozenset({"subtree_linvel", "subtree_angmom"})
"""`mj_subtreeVel` computes these."""
MJX_FIELDS = STATE_FIELDS.union(
    POST_CONSTRAINT_FIELDS,
    SUBTREE_VELOCITY_FIELDS,
    """
    act_dot actuator_force actuator_length actuator_velocity cam_xmat cam_xpos cdof cdof_dot cinert
    cvel geom_xmat geom_xpos qacc qacc_smooth qfrc_actuator qfrc_applied qfrc_bias qfrc_constraint
    qfrc_passive qfrc_smooth sensordata site_xmat site_xpos subtree_com ten_length ten_velocity
    xanchor xaxis xfrc_applied ximat xipos xmat xpos xquat
    """.split(),
)
READABLE_FIELDS = MJX_FIELDS.union(
    """
    M crb energy flexedge_length flexedge_velocity flexvert_xpos geom_xquat light_xdir light_xpos
    ncon nefc plugin_state qfrc_damper qfrc_fluid qfrc_gravcomp qfrc_spring site_xquat xiquat
    """.split()
)
"""The rest vary in size, are solver scratch, or are not computed by a step."""


@dataclasses.dataclass(frozen=True)
class Simulation:
    """What an engine simulates, and what it reports."""

    model: mujoco.MjModel
    frame_skip: int
    fields: tuple[str, ...]
    keyframe: int = -1
    """The index of the keyframe that a reset starts from, or -1."""
    refreshes_fields: bool = False
    """Whether derived fields are recomputed at the new `qpos`. `mj_step` leaves them behind it."""
    reset_fields: tuple[str, ...] = ("qpos", "qvel")
    """The fields of `MjData` that each reset sets, sorted."""
    randomized_fields: tuple[str, ...] = ()
    """The fields of `MjModel` that each reset sets, sorted."""

    def make_data(self) -> mujoco.MjData:
        """The state that a reset starts from."""
        data = mujoco.MjData(self.model)
        if self.keyframe >= 0:
            mujoco.mj_resetDataKeyframe(self.model, data, self.keyframe)
        return data


class PhysicsState(struct.PyTreeNode):
    engine_state: Any
    """All that the engine needs for the next step, in its own precision."""
    fields: DataFields
    model_values: DataFields
    """The episode's own fields of the model."""

    @property
    def readable_fields(self) -> DataFields:
        return {**self.fields, **self.model_values}


class Engine(Protocol):
    """Simulates one environment, and a batch under `vmap`."""

    def reset(
        self,
        state: PhysicsState | None,
        initial: DataFields,
        model_values: DataFields,
        mask: jax.Array,
    ) -> PhysicsState:
        """A new episode's state if `mask` is set or `state` is None, else `state`."""

    def step(self, state: PhysicsState, control: jax.Array, mask: jax.Array) -> PhysicsState:
        """The next state. If `mask` is not set, the result is arbitrary."""


@contextlib.contextmanager
def trace_physics() -> Iterator[None]:
    """Full-precision matmuls, because a GPU's default ten bits are too few for contacts.

    It also hides the output and warnings of MJX and Brax, which their users cannot act on.
    """
    with (
        jax.default_matmul_precision("highest"),
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
    ):
        yield
