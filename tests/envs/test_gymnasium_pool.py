"""Gymnasium environments in segments: replay of their state, and worker processes."""

import os
import threading
import time

import chex
import gymnasium
import jax
import numpy as np
import pytest

import dbcem_jax as dj
from dbcem_jax.testing import make_small_algorithm


def make_pendulum():
    return gymnasium.make("Pendulum-v1", max_episode_steps=7)


def make_factory(before_step_fn):
    """Its class is local, so it reaches a worker by value, like one from a script or a notebook."""

    class Hooked(gymnasium.Wrapper):
        def step(self, action):
            before_step_fn()
            return self.env.step(action)

    return lambda: Hooked(gymnasium.make("Pendulum-v1", max_episode_steps=7))


def make_collect_fn(env):
    algo = make_small_algorithm("td3", env, num_envs=3, rollout_length=5)
    state = algo.init(jax.random.key(0))
    behavior = algo.functions.off_policy.get_behavior(state)
    return state.collector, jax.jit(
        lambda collector: algo.functions.off_policy.collect(collector, behavior)
    )


def take_step(env):
    state = env.reset(jax.random.key(0))[0]
    return jax.block_until_ready(env.step(state, [0.0]))


def test_segments_continue_exactly_in_new_copies_and_in_workers():
    made = []
    collector, collect = make_collect_fn(
        dj.from_gymnasium(lambda: made.append(0) or make_pendulum())
    )
    for _ in range(4):
        collector, _ = collect(collector)
    expected = collect(collector)
    assert len(made) == 3
    chex.assert_trees_all_equal(collect(collector), expected)

    env = dj.from_gymnasium(make_factory(lambda: print("from the worker")), num_workers=2)
    chex.assert_trees_all_equal(make_collect_fn(env)[1](collector), expected)
    assert env.num_workers == 2


def test_worker_errors_keep_their_type_and_an_exit_is_reported():
    def make_env(failure_fn):
        parent = os.getpid()
        factory = make_factory(lambda: os.getpid() == parent or failure_fn())
        return dj.from_gymnasium(factory, num_workers=1)

    with pytest.raises(ZeroDivisionError) as raised:
        dj.check_env(make_env(lambda: 1 / 0))
    assert "in step" in raised.value.__notes__[0]
    with pytest.raises(dj.RunError, match="exited with status 3"):
        dj.check_env(make_env(lambda: os._exit(3)))


def test_auto_uses_workers_only_for_slow_picklable_environments(monkeypatch):
    monkeypatch.setattr("dbcem_jax.envs.adapters.gymnasium_pool.get_core_count", lambda: 4)
    lock = threading.Lock()
    assert dj.from_gymnasium(make_factory(lambda: time.sleep(0.002)), "auto").num_workers == 4
    unpicklable = make_factory(lambda: lock.locked() or time.sleep(0.002))
    assert dj.from_gymnasium(unpicklable, "auto").num_workers == 0
    with pytest.raises(dj.InputError, match="pickled"):
        dj.from_gymnasium(unpicklable, num_workers=2)
    with pytest.raises(dj.InputError, match="num_workers"):
        dj.from_gymnasium(make_pendulum, num_workers=-1)
    monkeypatch.setattr("dbcem_jax.envs.adapters.gymnasium_pool._MESSAGE_SECONDS", 1.0)
    assert dj.from_gymnasium(make_pendulum, "auto").num_workers == 0


def test_old_state_can_be_stepped_with_another_action():
    env, reference = dj.from_gymnasium(make_pendulum), make_pendulum()
    state = take_step(env)[0]
    for torque in (1.0, -1.0):
        reference.reset(seed=int(state.inner.episode_handle[0]))
        reference.step(np.float32([0]))
        expected = reference.step(np.float32([torque]))[0]
        np.testing.assert_array_equal(env.step(state, [torque])[1].observation, expected)
