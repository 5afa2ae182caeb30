"""Tiny environments whose true values are known, and helpers to train on them."""

import jax
import jax.numpy as jnp
import numpy as np

import dbcem_jax as dj
from dbcem_jax.config.run import RunConfig
from dbcem_jax.data.episodes import evaluate_policy, run_episodes
from dbcem_jax.networks.normalization import RunningStatistics

UNIT_BOX = dj.Box.between([-1.0], [1.0])


def make_counter_env(time_limit, invalid_value=None):
    """Observes the time and pays it. An action above 0 terminates, or gives `invalid_value`."""

    def step(time, action):
        time, is_positive = time + 1, action[0] > 0
        if invalid_value is not None:
            return time, jnp.where(is_positive, invalid_value, time)[None], time, False
        return time, time[None], time, is_positive

    return dj.from_functions(lambda _: (jnp.float32(0), jnp.zeros(1)), step, UNIT_BOX, time_limit)


def run_until(env, end_times):
    """Episode i acts above 0, which ends a counter episode, on its step `end_times[i]`."""

    def get_actions(observations, time):
        return jnp.where(time + 1 == jnp.array(end_times), 1.0, -1.0)[:, None]

    keys = jax.random.split(jax.random.key(0), len(end_times))
    return run_episodes(env, get_actions, keys, record=True, track_observations=True)


def run_steps(algo, steps, seed=0, **hyperparams):
    state = algo.init(jax.random.key(seed), **hyperparams)
    while state.env_steps < steps:
        state, _ = algo.step(state)
    return state


def compute_return(algo, state):
    episodes = evaluate_policy(algo.env, algo.policy(state), jax.random.key(99), 16)
    return float(episodes.returns.mean())


def make_run_config(seeds, eval_episodes=2):
    return RunConfig(seeds=tuple(seeds), eval_episodes=eval_episodes)


def evaluate_runner(runner):
    counters = runner.read(lambda state: state.env_steps)
    return runner.start_evaluation(runner.get_policies(), counters, counters > 0).result()


def make_untrained_policy(spaces, network):
    size = spaces.observation_size
    observations = np.float32(np.random.default_rng(0).normal(100, 30, (50, size)))
    statistics = RunningStatistics.empty(size).add(observations, jnp.ones(50, bool))
    params = network.init(jax.random.key(1), spaces.select_actor_inputs(observations))
    return dj.Policy(params, statistics, network, spaces)
