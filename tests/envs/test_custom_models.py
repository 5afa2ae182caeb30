"""`from_mujoco` on a range of small models, against plain MuJoCo."""

import copy

import jax
import mujoco
import numpy as np
import pytest

import dbcem_jax as dj
from dbcem_jax.data.episodes import run_episodes
from dbcem_jax.envs.mujoco import engine
from dbcem_jax.envs.mujoco.rendering import select_camera

ARM = """
<mujoco>{top}<worldbody>{world}
  <body name="arm" pos="0 0 1"><joint name="shoulder" axis="0 1 0" damping="1" range="{range}"/>
    <geom type="capsule" fromto="0 0 0 .4 0 0" size=".04"/><site name="base" pos="0 0 .1"/>
    <body pos=".4 0 0"><joint name="elbow" axis="0 0 1" damping="1" stiffness="1"/>
      <geom type="capsule" fromto="0 0 0 .3 0 0" size=".03"/><site name="tip" pos=".3 0 0"/>
      <camera name="wrist"/>
    </body>
  </body></worldbody>
  <actuator>{actuator}</actuator>{bottom}
</mujoco>"""
MOTOR = '<motor joint="shoulder" ctrlrange="0 1"/>'
DEFAULT_PARTS = {"top": "", "world": "", "range": "-180 180", "actuator": MOTOR, "bottom": ""}
BALL = '<geom type="plane" size="1 1 1"/><body pos="1 0 .099"><freejoint/><geom size=".1"/></body>'
MODELS = {
    # A keyframe, a tendon, a muscle, a mocap body, a contact, and sensors of every stage.
    "general": {
        "world": f'{BALL}<body mocap="true"><geom size=".01" contype="0" conaffinity="0"/></body>',
        "range": "20 90",
        "actuator": f'{MOTOR}<muscle tendon="t" ctrlrange="0 1" lengthrange=".5 .9" force="9"/>',
        "bottom": """
            <tendon><spatial name="t"><site site="base"/><site site="tip"/></spatial></tendon>
            <sensor><framepos objtype="site" objname="tip"/><gyro site="tip"/><clock/>
              <accelerometer site="tip"/><subtreelinvel body="arm"/></sensor>
            <keyframe><key name="other"/>
              <key name="home" qpos="1 0 .099 1 0 0 0 .8 .3" qvel="0 0 0 0 0 0 .1 0" act=".2"
                   mpos="0 1 2" ctrl=".5 .1"/></keyframe>""",
    },
    "contact": {
        "world": BALL,
        "bottom": '<sensor><force site="tip"/><torque site="tip"/></sensor>',
    },
    "delay": {"actuator": '<motor joint="shoulder" ctrlrange="0 1" delay=".006" nsample="4"/>'},
    "plugin": {
        "top": '<extension><plugin plugin="mujoco.pid"/></extension>',
        "actuator": """<plugin joint="shoulder" plugin="mujoco.pid" ctrlrange="0 1">
            <config key="kp" value="40"/></plugin>""",
    },
}
LAZY_FIELDS = engine.POST_CONSTRAINT_FIELDS | engine.SUBTREE_VELOCITY_FIELDS
WARP_FIELDS = engine.MJX_FIELDS - engine.SUBTREE_VELOCITY_FIELDS


@pytest.fixture
def make_env(tmp_path):
    def make(parts=None, fields=(), **options):
        (tmp_path / "model.xml").write_text(ARM.format(**DEFAULT_PARTS | (parts or {})))
        path, options = tmp_path / "model.xml", {"frame_skip": 2, "reset_noise": 0} | options
        return dj.from_mujoco(
            path, lambda d: d["qpos"], lambda *_: 0.0, fields=sorted(fields), **options
        )

    return make


@pytest.mark.parametrize(
    ("name", "engine_name", "fields"),
    [
        *[(name, "mujoco", engine.READABLE_FIELDS) for name in MODELS],
        *[(name, "mujoco", engine.READABLE_FIELDS - LAZY_FIELDS) for name in MODELS],
        pytest.param(
            "general", "mjx", engine.MJX_FIELDS - {"cfrc_ext", "cfrc_int"}, marks=pytest.mark.slow
        ),
        pytest.param(
            "contact", "mjx", {"cfrc_ext", "cfrc_int", "sensordata"}, marks=pytest.mark.slow
        ),
        *[
            pytest.param(name, "warp", WARP_FIELDS, marks=pytest.mark.slow)
            for name in ("general", "contact")
        ],
    ],
)
def test_every_readable_field_matches_mujoco(name, engine_name, fields, make_env):
    if engine_name == "warp":
        pytest.importorskip("warp")
    env = make_env(MODELS[name], fields, engine=engine_name)
    model, data = env.model, mujoco.MjData(env.model)
    if model.nkey:
        mujoco.mj_resetDataKeyframe(model, data, model.key("home").id)
    state, tolerance = env.reset(jax.random.key(0))[0], 1e-5 if engine_name == "mujoco" else 5e-3
    for action in np.float32(np.random.default_rng(0).random((6, model.nu))):
        current = copy.copy(data)
        for compute_fn in (mujoco.mj_forward, mujoco.mj_rnePostConstraint, mujoco.mj_subtreeVel):
            compute_fn(model, current)
        for field in fields:
            expected = np.asarray(getattr(current, field))
            atol = tolerance * (1 + np.abs(expected).max(initial=0))
            assert state.inner.fields[field].shape == expected.shape, field
            np.testing.assert_allclose(state.inner.fields[field], expected, 0, atol, err_msg=field)
        data.ctrl = action
        mujoco.mj_step(model, data, 2)
        state = env.step(state, action)[0]


CYLINDER_ON_BOX = (
    '<geom type="box" size="1 1 .1"/><body><freejoint/><geom type="cylinder" size=".1 .1"/></body>'
)


@pytest.mark.parametrize(
    ("parts", "options", "message"),
    [
        (MODELS["delay"], {"engine": "mjx"}, "lacks delays. Use engine mujoco"),
        (MODELS["plugin"], {"engine": "mjx"}, "lacks plugins. Use engine mujoco"),
        ({"world": CYLINDER_ON_BOX}, {"engine": "mjx"}, "CYLINDER.*Use engine mujoco"),
        (MODELS["general"], {"engine": "mjx", "fields": ["cfrc_int"]}, "spatial tendons"),
        ({}, {"engine": "mjx", "fields": ["energy"]}, "lacks energy"),
        ({}, {"fields": ["efc_force"]}, "varies in size"),
        ({}, {"fields": ["xposs"]}, "Did you mean xpos"),
        ({"actuator": '<motor name="drive" joint="elbow"/>'}, {}, "no ctrlrange: drive"),
        ({"actuator": '<velocity joint="shoulder"/>'}, {}, "no ctrlrange: number 0"),
        ({"actuator": '<position joint="elbow"/>'}, {}, "no ctrlrange"),
        (MODELS["general"], {"keyframe": "hom"}, "Did you mean home"),
        ({}, {"keyframe": 0}, "the model has 0"),
        ({}, {"metrics": lambda d: {"pose": d["qpos"]}}, "single number"),
        ({}, {"metrics": lambda d: {"height": d["xpos"][1, 2]}}, "'xpos', which is not in fields"),
        ({"top": '<option><flag sleep="enable"/></option>'}, {}, "enables sleeping"),
    ],
)
def test_unsupported_model_is_rejected(parts, options, message, make_env):
    with pytest.raises(dj.InputError, match=message):
        make_env(parts, **options)


def test_model_may_be_a_spec_or_a_compiled_model_and_is_copied():
    spec = mujoco.MjSpec.from_string(ARM.format(**DEFAULT_PARTS | MODELS["general"]))
    for source in (spec, spec.compile()):
        env = dj.from_mujoco(source, lambda d: d["qpos"], lambda *_: 0.0, fields=["energy"])
        assert env.model.nq == 9
    assert source.opt.enableflags == 0
    for source, message in [(ARM, "from_xml_string"), (3, "expected a path")]:
        with pytest.raises(dj.InputError, match=message):
            dj.from_mujoco(source, lambda d: d["qpos"], lambda *_: 0.0)


@pytest.mark.parametrize(("keyframe", "expected"), [(None, 0.8), ("other", 0), (0, 0), (1, 0.8)])
def test_episode_starts_at_the_keyframe(keyframe, expected, make_env):
    env = make_env(MODELS["general"], keyframe=keyframe)
    assert env.reset(jax.random.key(0))[1][7] == np.float32(expected)


def test_position_actuator_takes_its_joint_range(make_env):
    actuator = '<position joint="shoulder" kp="9" gear="-2"/>'
    actions = make_env({"range": "0 90", "actuator": actuator + MOTOR}).spaces.actions
    assert (actions.low, actions.high) == (pytest.approx((-np.pi, 0)), (0, 1))


@pytest.mark.slow
def test_warp_simulates_contacts_that_mjx_lacks_and_marks_overflows(make_env):
    pytest.importorskip("warp")
    world = CYLINDER_ON_BOX.replace("<body>", '<body pos="0 0 .21">')

    def simulate(engine_name, top=""):
        env = make_env({"world": world, "top": top}, engine=engine_name, time_limit=30)
        keys = jax.random.split(jax.random.key(0), (2, 40))
        run_fn = jax.vmap(lambda k: run_episodes(env, lambda *_: np.ones((40, 1)), k, True))
        return run_fn(keys)

    expected, actual = (simulate(name).steps.observations for name in ("mujoco", "warp"))
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert simulate("warp", '<size njmax="1"/>').is_nonfinite.all()


def test_auto_avoids_an_engine_that_lacks_a_feature(make_env, monkeypatch):
    monkeypatch.setattr("dbcem_jax.envs.mujoco.task.is_mjx_faster", lambda *_: True)
    engines = [
        make_env(parts).with_fastest_engine(1, None).engine for parts in ({}, MODELS["delay"])
    ]
    assert engines == ["mjx", "mujoco"]


@pytest.mark.parametrize("fields", [[], ["cacc"]])
@pytest.mark.parametrize("memory", ["16K", "40K"])
def test_arena_overflow_raises(fields, memory, make_env):
    boxes = "".join(
        f'<body pos="{x} 0 .11"><freejoint/><geom type="box" size=".1 .1 .1"/></body>'
        for x in range(2, 14)
    )
    parts = {
        "top": f'<size memory="{memory}"/>',
        "world": f'<geom type="plane" size="1 1 1"/>{boxes}',
    }
    env = make_env(parts, fields, time_limit=50)
    with pytest.raises(dj.RunError, match="overflow its arena"):
        dj.check_env(env)


def test_default_camera_is_not_on_the_robot(make_env):
    model = make_env().model
    assert select_camera(model, None).type == mujoco.mjtCamera.mjCAMERA_FREE
    assert select_camera(model, "wrist") == 0
    with pytest.raises(dj.InputError, match="Did you mean wrist"):
        select_camera(model, "wrst")
    model = make_env(
        {"world": '<body><joint/><geom size="1"/><camera/><camera mode="trackcom"/></body>'}
    ).model
    assert select_camera(model, None) == 1
