"""Gymnasium environments as users really write them."""

import os
import signal
import threading

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import dbcem_jax as dj
from dbcem_jax.data.episodes import run_episodes
from dbcem_jax.testing import make_small_algorithm
from dbcem_jax.training.signals import SignalHandler


class Corridor(gymnasium.Env):
    """Has no `TimeLimit`. Moving right reaches the goal at step 1,500."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Box(-1, 1, (1,))
    goal = 1500

    def reset(self, seed=None, options=None):
        self.position = 0.0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.position += action[0]
        return np.float32([self.position]), 1.0, self.position >= self.goal, False, {}


def get_episode_length(env):
    return run_episodes(env, lambda *_: jnp.ones((1, 1)), jax.random.key(0)[None]).lengths[0]


def test_environment_that_ends_its_own_episodes_is_not_truncated():
    assert get_episode_length(dj.from_gymnasium(Corridor)) == 1500
    assert dj.from_gymnasium(type("Endless", (Corridor,), {"goal": np.inf})).time_limit == 1000


@pytest.mark.parametrize("time_limit", [None, 50, 500])
@pytest.mark.parametrize("adapt_fn", [lambda factory: factory(), dj.from_gymnasium])
def test_reported_time_limit_is_the_one_used(time_limit, adapt_fn):
    dj.register_env(
        "corridor", build=lambda: adapt_fn(lambda: gymnasium.wrappers.TimeLimit(Corridor(), 200))
    )
    env = dj.make_env("corridor", time_limit=time_limit)
    assert get_episode_length(env) == env.time_limit == (time_limit or 200)


def test_shared_environment_is_rejected():
    shared = Corridor()
    for factory in (lambda: shared, lambda: gymnasium.wrappers.TimeLimit(shared, 20)):
        with pytest.raises(dj.InputError, match="same environment each time"):
            dj.from_gymnasium(factory)


def test_only_stateful_wrappers_are_rejected():
    wrappers = gymnasium.wrappers
    for wrapper in (wrappers.NormalizeObservation, wrappers.NormalizeReward):
        with pytest.raises(dj.InputError, match=f"{wrapper.__name__} keeps state"):
            dj.from_gymnasium(lambda w=wrapper: w(gymnasium.make("Pendulum-v1")))
    for wrapper in (
        wrappers.RecordEpisodeStatistics,
        lambda env: wrappers.FrameStackObservation(env, 2),
    ):
        assert (
            dj.from_gymnasium(lambda w=wrapper: w(gymnasium.make("Pendulum-v1"))).time_limit == 200
        )


def test_each_copy_is_built_stepped_and_closed_on_one_thread(tmp_path):
    threads, open_copies = set(), set()

    class Tracked(Corridor):
        def __init__(self):
            threads.add(threading.get_ident())
            open_copies.add(self)

        def step(self, action):
            threads.add(threading.get_ident())
            return super().step(action)

        def close(self):
            threads.add(threading.get_ident())
            open_copies.remove(self)

    env = dj.from_gymnasium(lambda: gymnasium.wrappers.TimeLimit(Tracked(), 5))
    dj.train(make_small_algorithm("cem", env, population=4), 40, directory=tmp_path, quiet=True)
    assert (len(threads), open_copies) == (1, set())


def test_factory_may_install_a_signal_handler():
    def make():
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
        return gymnasium.make("Pendulum-v1", max_episode_steps=3)

    assert get_episode_length(dj.from_gymnasium(make)) == 3


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_process_obeys_sigterm():
    with SignalHandler():
        if (pid := os.fork()) == 0:
            os.kill(os.getpid(), signal.SIGTERM)
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGTERM


def test_factory_has_one_fingerprint_however_it_is_given():
    dj.register_env("corridor", build=Corridor)
    assert dj.make_env("corridor").get_user_code() == dj.from_gymnasium(Corridor).get_user_code()
