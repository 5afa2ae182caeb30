"""Gymnasium's six locomotion tasks, with the v4 and the v5 rules, over its own model files."""

from importlib.resources import files

import jax
import jax.numpy as jnp
import numpy as np

from dbcem_jax.envs.mujoco.engine import DataFields, Simulation
from dbcem_jax.envs.mujoco.models import load_model
from dbcem_jax.envs.mujoco.task import MujocoEnv


class Locomotion(MujocoEnv):
    """Reward = forward speed + a healthy bonus - the costs of the action and of contacts."""

    model_file: str
    frame_skip: int
    control_weight: float
    fields: tuple[str, ...] = ("qpos", "qvel")
    speed_weight = 1.0
    healthy_bonus = 0.0
    num_excluded_positions = 1
    """How many leading coordinates, the position on the floor, are not observed."""

    def __init__(self, version: int, engine: str = "auto") -> None:
        self.version = version
        self.name = f"{type(self).__name__}-v{version}"
        model = load_model(str(files("gymnasium") / "envs/mujoco/assets" / self.model_file))
        super().__init__(Simulation(model, self.frame_skip, self.fields), engine)

    def observe(self, data: DataFields) -> jax.Array:
        parts = [data["qpos"][self.num_excluded_positions :], *self.get_observation_parts(data)]
        return jnp.concatenate([part.ravel() for part in parts])

    def compute_reward(self, before: DataFields, action: jax.Array, after: DataFields) -> jax.Array:
        speed = (self.get_forward_position(after) - self.get_forward_position(before)) / self.dt
        # v4 pays the bonus for the terminating step, too.
        is_healthy = ~self.is_terminated(after) | (self.version == 4)
        cost = self.control_weight * jnp.sum(action**2) + self.compute_contact_cost(after)
        return self.speed_weight * speed + self.healthy_bonus * is_healthy - cost

    def get_observation_parts(self, data: DataFields) -> list[jax.Array]:
        return [data["qvel"]]

    def get_forward_position(self, data: DataFields) -> jax.Array:
        return data["qpos"][0]

    def compute_contact_cost(self, data: DataFields) -> jax.Array | float:
        return 0.0


def _is_within(value: jax.Array, low: float, high: float) -> jax.Array:
    return jnp.all((low < value) & (value < high))


class Swimmer(Locomotion):
    model_file = "swimmer.xml"
    frame_skip = 4
    reset_noise = 0.1
    control_weight = 1e-4
    num_excluded_positions = 2


class _GaussianVelocityTask(Locomotion):
    frame_skip = 5
    reset_noise = 0.1

    def sample_velocity_noise(self, key: jax.Array) -> jax.Array:
        return self.reset_noise * jax.random.normal(key, (self.model.nv,), jnp.float32)


class HalfCheetah(_GaussianVelocityTask):
    model_file = "half_cheetah.xml"
    control_weight = 0.1


class Ant(_GaussianVelocityTask):
    model_file = "ant.xml"
    control_weight = 0.5
    healthy_bonus = 1.0
    num_excluded_positions = 2

    def __init__(self, version: int, engine: str = "auto") -> None:
        self.fields = ("qpos", "qvel", "xpos") + (("cfrc_ext",) if version == 5 else ())
        super().__init__(version, engine)

    def get_observation_parts(self, data: DataFields) -> list[jax.Array]:
        return [data["qvel"], self._get_contact_forces(data)]

    def get_forward_position(self, data: DataFields) -> jax.Array:
        return data["xpos"][1, 0]

    def compute_contact_cost(self, data: DataFields) -> jax.Array:
        return 5e-4 * jnp.sum(self._get_contact_forces(data) ** 2)

    def is_terminated(self, data: DataFields) -> jax.Array:
        return ~_is_within(data["qpos"][2], 0.2, 1.0)

    def _get_contact_forces(self, data: DataFields) -> jax.Array:
        if self.version == 4:
            return jnp.zeros(0, jnp.float32)
        return jnp.clip(data["cfrc_ext"][1:], -1, 1)


class _PlanarTask(Locomotion):
    frame_skip = 4
    reset_noise = 5e-3
    control_weight = 1e-3
    healthy_bonus = 1.0

    def get_observation_parts(self, data: DataFields) -> list[jax.Array]:
        return [jnp.clip(data["qvel"], -10, 10)]


class Hopper(_PlanarTask):
    model_file = "hopper.xml"

    def is_terminated(self, data: DataFields) -> jax.Array:
        qpos = data["qpos"]
        is_state_in_range = _is_within(jnp.concatenate([qpos[2:], data["qvel"]]), -100, 100)
        return ~(is_state_in_range & (qpos[1] > 0.7) & _is_within(qpos[2], -0.2, 0.2))


class Walker2d(_PlanarTask):
    def __init__(self, version: int, engine: str = "auto") -> None:
        self.model_file = "walker2d.xml" if version == 4 else "walker2d_v5.xml"
        super().__init__(version, engine)

    def is_terminated(self, data: DataFields) -> jax.Array:
        return ~(_is_within(data["qpos"][1], 0.8, 2.0) & _is_within(data["qpos"][2], -1.0, 1.0))


class Humanoid(Locomotion):
    model_file = "humanoid.xml"
    fields = ("qpos", "qvel", "xipos", "cinert", "cvel", "qfrc_actuator", "cfrc_ext")
    frame_skip = 5
    reset_noise = 0.01
    control_weight = 0.1
    speed_weight = 1.25
    healthy_bonus = 5.0
    num_excluded_positions = 2

    def get_observation_parts(self, data: DataFields) -> list[jax.Array]:
        # v5 leaves out what is always zero: the world body and the unpowered root joint.
        body, joint = (0, 0) if self.version == 4 else (1, 6)
        return [
            data["qvel"],
            data["cinert"][body:],
            data["cvel"][body:],
            data["qfrc_actuator"][joint:],
            data["cfrc_ext"][body:],
        ]

    def get_forward_position(self, data: DataFields) -> jax.Array:
        mass = self.model.body_mass
        return jnp.sum(np.float32(mass / mass.sum()) * data["xipos"][:, 0])

    def compute_contact_cost(self, data: DataFields) -> jax.Array | float:
        if self.version == 4:
            return 0.0
        return jnp.minimum(5e-7 * jnp.sum(data["cfrc_ext"] ** 2), 10.0)

    def is_terminated(self, data: DataFields) -> jax.Array:
        return ~_is_within(data["qpos"][2], 1.0, 2.0)
