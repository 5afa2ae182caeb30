"""Gymnasium, Brax, Playground and gymnax environments."""

import collections
import types

import chex
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from probes import (
    UNIT_BOX,
)

import dbcem_jax as dj
from dbcem_jax.data.episodes import run_episodes
from dbcem_jax.envs.adapters.brax import get_brax_factories
from dbcem_jax.testing import make_small_algorithm
from dbcem_jax.training.runner import EpisodeScores


class NestedSpacesEnv(gymnasium.Env):
    """Mixed observations, uneven bounds, and a termination on the third step."""

    observation_space = spaces.Dict(
        {
            "time": spaces.Discrete(9),
            "image": spaces.Box(0, 255, (2, 2), np.uint8),
            "echo": spaces.Box(-9, 9, (2,), np.float64),
        },
        sort_keys=False,
    )
    action_space = spaces.Box(np.float32([0, -4]), np.float32([1, 4]))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.image = 0, self.np_random.integers(256, size=(2, 2), dtype=np.uint8)
        return {"time": 0, "image": self.image, "echo": np.zeros(2)}, {}

    def step(self, action):
        assert self.time < 3
        assert self.action_space.contains(action)
        self.time += 1
        observations = {"time": self.time, "image": self.image, "echo": np.float64(action)}
        return observations, np.float64(action[0]), self.time == 3, False, {}


def test_pendulum_matches_gymnasium_to_its_time_limit():
    env, reference = dj.make_env("GYM:pendulum-v1"), gymnasium.make("Pendulum-v1")
    state, observation = env.reset(jax.random.key(0))
    np.testing.assert_array_equal(
        observation, reference.reset(seed=int(state.inner.episode_handle[0]))[0]
    )
    for action in np.random.default_rng(0).uniform(-2, 2, (200, 1)).astype("float32"):
        state, step = env.step(state, action)
        observation, reward, _, truncated, _ = reference.step(action)
        np.testing.assert_array_equal(step.observation, observation)
        assert (step.reward, step.truncated) == (np.float32(reward), truncated)
    assert env.time_limit == 200


def test_mixed_observations_and_uneven_bounds():
    env = dj.from_gymnasium(NestedSpacesEnv)
    episodes = run_episodes(
        env, lambda *_: jnp.ones((2, 2)), jax.random.split(jax.random.key(0)), True
    )
    assert episodes.lengths.tolist() == episodes.returns.tolist() == [3, 3]
    final = episodes.steps.observations[:, 3]
    assert final[0, :2].tolist() == [1, 4]
    assert final[0, 6:].tolist() == np.eye(9)[3].tolist()
    assert not np.array_equal(final[0], final[1])


def test_step_is_pure_and_policy_takes_raw_observations():
    algo = make_small_algorithm("td3", dj.from_gymnasium(NestedSpacesEnv), learning_starts=0)
    state = algo.init(jax.random.key(0))
    chex.assert_trees_all_equal(algo.step(state)[1], algo.step(state)[1])
    assert NestedSpacesEnv.action_space.contains(
        np.asarray(algo.act(state, NestedSpacesEnv().reset()[0]))
    )


def test_episodes_with_same_reset_seed_have_independent_state():
    env = dj.from_gymnasium(NestedSpacesEnv)

    def compute_return(action):
        return run_episodes(
            env, lambda *_: jnp.full((1, 2), action), jax.random.key(0)[None]
        ).returns[0]

    assert jax.vmap(compute_return)(jnp.array([-1.0, 0.0, 1.0])).tolist() == [0, 1.5, 3]


def test_environment_exception_keeps_its_type(tmp_path):
    class Broken(NestedSpacesEnv):
        def step(self, action):
            raise ZeroDivisionError("mine")

    with pytest.raises(ZeroDivisionError, match="mine") as raised:
        dj.train(
            make_small_algorithm("dbcem-td3", dj.from_gymnasium(Broken)),
            directory=tmp_path,
            quiet=True,
        )
    assert raised.traceback[-1].name == "step"


@pytest.mark.parametrize(
    ("space", "message"),
    [(spaces.Box(-np.inf, np.inf, (2,)), "unbounded"), (spaces.MultiBinary(2), "not supported")],
)
def test_unsupported_action_spaces_are_rejected(space, message):
    with pytest.raises(dj.InputError, match=message):
        dj.from_gymnasium(type("Unusable", (NestedSpacesEnv,), {"action_space": space}))


@pytest.mark.slow
def test_brax_resets_differ_and_final_observation_is_kept():
    env = dj.make_env("brax:inverted_pendulum", time_limit=50)
    episodes = run_episodes(
        env, lambda *_: jnp.ones((2, 1)), jax.random.split(jax.random.key(0)), True
    )
    observations, length = episodes.steps.observations, episodes.lengths[0]
    assert episodes.terminated.all()
    assert not np.array_equal(observations[0, 0], observations[1, 0])
    assert abs(observations[0, length - 1, 1]) <= 0.2 < abs(observations[0, length, 1])


BraxState = collections.namedtuple("BraxState", "obs reward done info")


class BraxCounter:
    """Observes a thousand times the time. An action above 0 turns its third step into NaN."""

    action_size = 1

    def reset(self, key):
        return BraxState({"time": jnp.zeros((1, 1))}, jnp.zeros(()), 0, {})

    def step(self, state, action):
        time = state.obs["time"] + 1000
        time = jnp.where((time == 3000) & (action[0] > 0), jnp.nan, time)
        return BraxState({"time": time}, time.sum(), jnp.zeros(()), {})


class GymnasiumCounter(gymnasium.Env):
    observation_space = spaces.Dict({"time": spaces.Box(0, np.inf, (1, 1))})
    action_space = spaces.Box(-0.4, 0.4, (1,))

    def reset(self, seed=None, options=None):
        self.time = np.zeros((1, 1))
        return {"time": self.time}, {}

    def step(self, action):
        self.time = self.time + (np.nan if self.time == 2000 and action[0] > 0 else 1000)
        return {"time": self.time}, self.time.sum(), False, False, {}


@pytest.mark.parametrize("adapter", ["brax", "gymnasium"])
def test_nan_and_time_limit_end_episodes_separately(adapter):
    env = dj.from_brax(BraxCounter()) if adapter == "brax" else dj.from_gymnasium(GymnasiumCounter)
    keys = jax.random.split(jax.random.key(0))
    episodes = run_episodes(
        env.with_time_limit(4), lambda *_: jnp.array([[1.0], [-1.0]]), keys, record=True
    )
    assert episodes.lengths.tolist() == [2, 4]
    assert episodes.fitness.tolist() == [-np.inf, 10_000]
    assert not episodes.terminated.any()
    assert episodes.steps.observations[1, 4, 0] == 4000


def make_variant(**methods):
    return dj.from_gymnasium(type("Variant", (NestedSpacesEnv,), methods))


def test_check_env_names_the_problem():
    assert dj.check_env(dj.from_gymnasium(NestedSpacesEnv)) == []

    def make_env_with_reward(reward):
        def step(self, action):
            observations, _, *rest = NestedSpacesEnv.step(self, action)
            return observations, reward(), *rest

        return make_variant(step=step)

    assert "Step 1 of an episode gave NaN" in dj.check_env(make_env_with_reward(lambda: np.nan))[0]
    assert "same seed" in dj.check_env(make_env_with_reward(np.random.default_rng(0).random))[0]
    with pytest.raises(dj.InputError, match="terminated, truncated, info"):
        dj.check_env(make_variant(step=lambda self, action: NestedSpacesEnv.step(self, action)[:4]))
    with pytest.raises(dj.InputError, match="does not fit observation_space"):
        dj.check_env(make_variant(step=lambda self, action: (np.zeros(2), 0, True, False, {})))

    growing = dj.from_functions(
        lambda _: (jnp.zeros(1), jnp.zeros(1)),
        lambda s, a: (jnp.zeros(2), s, a[0], False),
        UNIT_BOX,
    )
    assert "float32[1], but step as float32[2]" in dj.check_env(growing)[0]


def test_custom_model_follows_newtons_law_on_both_engines(tmp_path, monkeypatch):
    (tmp_path / "slider.xml").write_text("""
        <mujoco><option timestep="0.01"/>
          <worldbody><body><joint name="x" type="slide" axis="1 0 0"/><geom size=".1" mass="2"/>
          </body></worldbody><actuator><motor joint="x" ctrlrange="0 4"/></actuator>
        </mujoco>""")
    (tmp_path / "slider.py").write_text(
        "import dbcem_jax as dj\n"
        "def make():\n"
        "    return dj.from_mujoco('slider.xml', lambda d: d['qvel'],\n"
        "        lambda b, a, d: d['xpos'][1, 0], fields=['xpos'], frame_skip=10, reset_noise=0)"
    )
    monkeypatch.chdir(tmp_path)
    for engine in ("mujoco", "mjx"):
        env = dj.make_env("slider:make", engine)
        assert (env.engine, env.spaces.actions.high) == (engine, (4,))
        _, step = env.step(env.reset(jax.random.key(0))[0], [3.0])
        assert step.observation[0] == pytest.approx(3 / 2 * 0.1, rel=1e-5)


class PlaygroundCounter:
    """Pays 1 per step, and ends at step 5."""

    action_size = 1
    _config = types.MappingProxyType({"episode_length": 9, "action_repeat": 2})

    def reset(self, key):
        observation = {"state": jnp.zeros(1), "privileged_state": jnp.zeros(3)}
        return BraxState(observation, jnp.zeros(()), jnp.zeros(()), {})

    def step(self, state, action):
        observation = jax.tree.map(lambda leaf: leaf + 1, state.obs)
        return BraxState(observation, jnp.ones(()), jnp.float32(observation["state"][0] == 5), {})


def test_playground_task_keeps_its_limits_and_only_critics_read_privileged_state():
    env = dj.from_brax(PlaygroundCounter())
    episodes = run_episodes(env, lambda *_: jnp.zeros((1, 1)), jax.random.key(0)[None])
    assert (env.time_limit, episodes.lengths[0], episodes.returns[0]) == (5, 3, 5)
    algo = make_small_algorithm("td3", env)
    agent = jax.eval_shape(algo.step, algo.state_shapes)[0].agent
    assert [part.params["params"]["Dense_0"]["kernel"].shape[-2] for part in agent] == [
        1,
        1 + 3 + 1,
    ]


def test_brax_training_wrappers_are_rejected():
    from brax.envs.wrappers import training

    assert "inverted_pendulum" in get_brax_factories()
    for wrap_fn in (
        training.wrap,
        training.VmapWrapper,
        lambda e: training.EpisodeWrapper(e, 9, 1),
    ):
        with pytest.raises(dj.InputError, match="training wrappers"):
            dj.from_brax(wrap_fn(BraxCounter()))


@pytest.mark.parametrize("name", ["pendulum-v1", "Breakout-MinAtar"])
def test_gymnax_follows_its_own_step(name):
    pytest.importorskip("gymnax")
    env = dj.make_env(f"gymnax:{name}")
    assert env.time_limit == env.inner.default_params.max_steps_in_episode
    state, action = (
        env.reset(jax.random.key(0))[0],
        env.spaces.actions.denormalize_action(jnp.ones(1)),
    )
    for _ in range(4):
        expected, _, reward, terminated, _, _ = env.inner.step(
            jax.random.key(0), state.inner[0], action
        )
        state, step = env.step(state, action)
        np.testing.assert_allclose(step.observation, expected, atol=1e-6)
        assert (step.reward, step.terminated) == (pytest.approx(reward), terminated)
    with pytest.raises(dj.InputError, match="Did you mean CartPole-v1"):
        dj.make_env("gymnax:CartPole")


@pytest.mark.slow
def test_playground_task_by_name_sums_its_metrics():
    registry = pytest.importorskip("mujoco_playground").registry
    env = dj.make_env("playground:cartpolebalance")
    assert (env.name, env.time_limit) == ("playground:CartpoleBalance", 1000)
    state, total = env.reset(jax.random.key(0))[0], 0
    for _ in range(3):
        state, step = env.step(state, [0.5])
        total += state.inner.state.metrics["reward/upright"]
    assert step.metrics["reward/upright"] == pytest.approx(total)
    with pytest.raises(dj.InputError, match='"impl": "jax"'):
        dj.from_brax(registry.load("CartpoleBalance"))


class GoalCounter(GymnasiumCounter):
    """Reports success only when it occurs, which random actions do not achieve."""

    def step(self, action):
        observation, reward, *_ = super().step(-abs(action))
        info = {"time": self.time.sum(), "label": "text", "pose": np.zeros(2)}
        return (
            observation,
            reward,
            False,
            False,
            info | ({"is_success": True} if action[0] > 0.3999 else {}),
        )


@pytest.mark.parametrize("num_workers", [0, 1])
def test_gymnasium_info_gives_the_metrics_of_the_last_step(num_workers):
    env = dj.from_gymnasium(lambda: gymnasium.wrappers.TimeLimit(GoalCounter(), 3), num_workers)
    actions, keys = jnp.array([[1.0], [0.0], [0.0], [0.0]]), jax.random.split(jax.random.key(0), 4)
    scores = EpisodeScores.create(run_episodes(env, lambda *_: actions, keys), 3)
    assert scores.summarize()["metrics"] == {"is_success": 0.25, "time": 3000}
    env.close()


def test_numpy_random_in_step_is_rejected_and_a_callback_is_not():
    def make_env(reward_fn):
        def step(state, action):
            return state, jnp.zeros(1), reward_fn(action[0]), False

        return dj.from_functions(lambda key: (0.0, jnp.zeros(1)), step, dj.Box.between([-1], [1]))

    with pytest.raises(dj.InputError, match="step gives other values at each call"):
        make_env(lambda x: x + np.random.default_rng().normal())
    env = make_env(lambda x: jax.pure_callback(lambda x: 2 * x, x, x))
    assert env.step(env.reset(jax.random.key(0))[0], jnp.ones(1))[1].reward == 2
