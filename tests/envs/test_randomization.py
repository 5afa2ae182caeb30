"""`reset` and `randomize` of `from_mujoco`, against plain MuJoCo on an edited model."""

import copy
from unittest import mock

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import dbcem_jax as dj
from dbcem_jax.envs.mujoco.randomization import RANDOMIZED_FIELDS, get_model_field
from dbcem_jax.envs.vector import VectorEnv
from dbcem_jax.jax_utils.tree import tree_index

# Every field that `randomize` may set affects it within a few steps.
MODEL = mujoco.MjModel.from_xml_string("""
<mujoco><size nuserdata="1"/><option iterations="20" ls_iterations="20"/><worldbody>
  <geom name="floor" type="plane" size="1 1 1"/>
  <body mocap="true"><geom size=".05" contype="0" conaffinity="0"/></body>
  <body pos="0 0 .08"><joint type="slide" axis="1 0 0"/><joint type="slide" axis="0 0 1"/>
    <geom size=".1" pos=".01 0 0" friction=".3"/></body>
  <body pos="1 0 .08"><joint type="slide" axis="1 0 0"/><joint type="slide" axis="0 0 1"/>
    <geom name="paired" size=".1" contype="0" conaffinity="0"/></body>
  <body pos="2 0 1">
    <joint name="hinge" axis="0 1 0" damping="1" armature=".1" stiffness="9" range="-30 30"/>
    <geom size=".15" pos=".1 0 .05" contype="0" conaffinity="0"/></body></worldbody>
  <contact><pair geom1="floor" geom2="paired" friction=".3 .3"/></contact>
  <tendon><fixed stiffness="9" damping="1"><joint joint="hinge" coef="1"/></fixed></tendon>
  <actuator><position joint="hinge" kp="20"/>
    <motor joint="hinge" ctrlrange="0 9" forcerange="-2 2" gear="2"/></actuator>
</mujoco>""")
RANDOM = np.random.default_rng(0)
ACTION, FRAME_SKIP = np.float32([0.5, 9]), 30


def reset(key):
    goal = jax.random.uniform(key, (3,))
    return {"qpos": [0, 0, 0, 0, 0.25], "qvel": [3, 0, 3, 0, 3], "mocap_pos": goal, "userdata": 7}


def randomize(key, model):
    scale = jax.random.uniform(key, (), minval=0.82, maxval=0.9)
    values = {name: scale * get_model_field(model, name) for name in RANDOMIZED_FIELDS}
    return values | {"dof_frictionloss": model.dof_frictionloss.at[4].set(scale)}


def make_env(**options):
    options = {"reset": reset, "randomize": randomize, "frame_skip": FRAME_SKIP} | options
    return dj.from_mujoco(MODEL, lambda d: d["qvel"], lambda *_: 0.0, **options)


def simulate(values):
    model = copy.copy(MODEL)
    for name, value in values.items():
        get_model_field(model, name)[:] = value
    mujoco.mj_setConst(model, mujoco.MjData(model))
    data, initial = mujoco.MjData(model), reset(jax.random.key(0))
    data.qpos, data.qvel, data.ctrl = initial["qpos"], initial["qvel"], ACTION
    mujoco.mj_step(model, data, 2 * FRAME_SKIP)
    return data.qvel


@pytest.mark.parametrize(
    ("engine", "fields"),
    [
        ("mujoco", []),
        ("mujoco", ["cacc"]),
        ("mjx", []),
        pytest.param("warp", [], marks=pytest.mark.slow),
    ],
)
def test_each_environment_follows_its_own_model(engine, fields):
    if engine == "warp":
        pytest.importorskip("warp")
    env = make_env(engine=engine, fields=fields)
    first, _ = jax.vmap(env.reset)(jax.random.split(jax.random.key(0), 3))
    step_fn = jax.vmap(env.step, (0, None))
    # Another batch in between shows that no model is left in the engine.
    states = step_fn(tree_index(first, jnp.array([2, 0, 1])), ACTION)
    states, timesteps = step_fn(step_fn(first, ACTION)[0], ACTION)
    for name in ("mocap_pos", "userdata"):
        np.testing.assert_array_equal(states.inner.fields[name], first.inner.fields[name])
    for row in range(3):
        values = {name: np.array(first.inner.model_values[name][row]) for name in RANDOMIZED_FIELDS}
        np.testing.assert_allclose(timesteps.observation[row], simulate(values), atol=1e-4)
    for name in values.keys() - {"geom_rgba"}:
        without = simulate({key: value for key, value in values.items() if key != name})
        assert np.abs(without - simulate(values)).max() > 3e-4, name


def test_only_a_new_episode_draws_new_values():
    envs = VectorEnv(
        make_env(time_limit=2), 2
    )  # The second environment's first episode has 1 step.
    before = envs.reset(jax.random.key(0))
    after = jax.jit(envs.step)(before, jnp.zeros((2, 2)), jax.random.key(1))[0]
    old, new = (state.env_states.inner.readable_fields for state in (before, after))
    for name in ("body_mass", "mocap_pos"):
        assert (old[name] != new[name]).reshape(2, -1).any(axis=1).tolist() == [False, True]


def test_only_critics_read_privileged_state():
    def observe(data):
        return {"state": data["qpos"], "privileged_state": {"mass": data["body_mass"]}}

    env = dj.from_mujoco(MODEL, observe, lambda *_: 0.0, randomize=randomize)
    assert (env.spaces.observation_size, env.spaces.actor_columns.tolist()) == (10, [5, 6, 7, 8, 9])
    with pytest.raises(dj.InputError, match="only 'privileged_state'"):
        dj.from_mujoco(MODEL, lambda d: {"privileged_state": d["qpos"]}, lambda *_: 0.0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reset": {"qpos": 0}}, "must be a function"),
        ({"randomize": lambda key: {}}, "lambda key, model"),
        ({"reset": lambda key: {"mocap_pos": RANDOM.random(3)}}, "Draw them with jax.random"),
        ({"randomize": lambda _, m: {"body_mass": RANDOM.random() * m.body_mass}}, "jax.random"),
        ({"metrics": lambda d: {"x": np.linalg.norm(d["qpos"])}}, "Use jax.numpy"),
        ({"terminated": lambda d: d.qpos[0] > 1}, r"Write data\['qpos'\]"),
        ({"terminated": lambda d: d["qpos"] > 1}, r"has shape \(5,\)"),
        ({"reset": lambda key: jnp.zeros(5)}, "expected a dict"),
        ({"reset": lambda key: {"xpos": 0}}, "cannot set 'xpos'. It can set: qpos"),
        ({"reset": lambda key: {"qpos": 0}}, r"shape \(\), but the model's is \(5,\)"),
        ({"reset": lambda key: {"userdata": [1, 2]}}, "nuserdata"),
        ({"reset": lambda key: {"userdata": jnp.nan}}, "NaN"),
        ({"randomize": lambda key, model: {"body_mass": model.body_mass - 1}}, "negative"),
    ],
)
def test_bad_function_is_rejected(options, message):
    with pytest.raises(dj.InputError, match=message):
        make_env(**options)


def test_video_shows_the_episode_goal_and_colors(monkeypatch):
    monkeypatch.setattr(mujoco, "Renderer", renderer_type := mock.MagicMock())
    env = make_env()
    next(env.render_episode(lambda _: ACTION, None).render_fns)()
    model, data = renderer_type.call_args[0][0], renderer_type().update_scene.call_args[0][0]
    expected = env.reset(jax.random.key(0))[0].inner.readable_fields
    np.testing.assert_allclose(data.xpos[1], expected["mocap_pos"][0])
    np.testing.assert_allclose(model.geom_rgba, expected["geom_rgba"])
