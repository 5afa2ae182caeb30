"""The validated policy of ncnes is a sample only where that sample's return is repeatable."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import UNIT_BOX

import dbcem_jax as dj
from dbcem_jax.algorithms.policy_selection import FlatActor, PolicySelection


def run_generations(algo, count):
    def run_generation(state, _):
        return algo.step(state)

    return jax.lax.scan(run_generation, algo.init(jax.random.key(0)), length=count)


def test_deterministic_task_delivers_best_return_ever_with_its_statistics():
    def step(position, action):
        position = position + action  # So that the observations' statistics keep changing.
        return position, position, jnp.sin(40 * position[0]), False

    env = dj.from_functions(lambda key: (jnp.ones(1),) * 2, step, UNIT_BOX, time_limit=4)
    algo = dj.make_algorithm("ncnes", env)
    state, metrics = run_generations(algo, 20)
    policy, position, total = algo.policy(state), jnp.ones(1), 0.0
    for _ in range(4):
        position, _, reward, _ = step(position, policy(position))
        total += float(reward)
    assert total == pytest.approx(float(metrics["fitness_max"][:-1].max()), abs=0.02)
    assert total > metrics["mean_return"][-1] + 1
    assert state.env_steps == 20 * 4 * (30 + 3 + 2)


def test_nonfinite_actor_is_never_delivered():
    def step(state, action):
        return state, state, jnp.where(action[0] > 0.3, jnp.nan, action[0] - 2), True

    algo = dj.make_algorithm(
        "ncnes", dj.from_functions(lambda key: (jnp.ones(1),) * 2, step, UNIT_BOX)
    )
    state, _ = run_generations(algo, 30)
    assert 0.25 < algo.act(state, jnp.ones(1))[0] <= 0.3


@pytest.mark.parametrize(
    ("sample_return", "noise_std", "low", "high"),
    [(-1.0, 1.0, 0, 0.02), (0.01, 0.0, 1, 1), (2.0, 1.0, 0.98, 1)],
)
def test_frequency_of_delivering_sample(sample_return, noise_std, low, high):
    """Each actor's vector is its expected return. The means have -5 and 0."""
    means, sample = FlatActor(jnp.array([-5.0, 0.0]), None), FlatActor(sample_return, None)

    def select_actor(key):
        def record(selection, noise):
            returns = selection.stack_actors(means).vector + noise
            return selection.record_returns(returns, sample), None

        first = PolicySelection.create(FlatActor(-5.0, None), 2)
        last = jax.lax.scan(record, first, noise_std * jax.random.normal(key, (40, 4)))[0]
        return last.get_best_actor(means, 0).vector

    delivered = jax.vmap(select_actor)(jax.random.split(jax.random.key(0), 1000))
    assert delivered.min() > -5
    assert low <= np.mean(delivered != 0) <= high


def test_steady_challenger_replaces_noisy_incumbent():
    """One return of 4 is within the noise of an incumbent that alternates between 0 and 4."""
    selection = PolicySelection.create(FlatActor(0.0, None), 1)
    for generation in range(40):
        actors = selection.stack_actors(FlatActor(jnp.zeros(1), None)).vector
        returns = jnp.where(actors == 0, 4.0 * (generation % 2), actors)
        selection = selection.record_returns(returns, FlatActor(4.0 * (generation >= 25), None))
    assert selection.incumbent.vector == 4
