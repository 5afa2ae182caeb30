import jax
import numpy as np
import optax
import pytest

import dbcem_jax as dj
from dbcem_jax.config.run import RunConfig
from dbcem_jax.testing import make_small_algorithm, make_target_env
from dbcem_jax.training.jobs import resolve_for_run


@pytest.mark.parametrize(
    ("span", "steps", "critic_learning_rate", "fitness_decay"),
    [
        (1000, 0, 1, 0.8),
        (1000, 500, 0.55, 0.8**0.525),
        (1000, 9000, 0.1, 0.8**0.05),
        (None, 250_000, 0.55, 0.8**0.525),
    ],
)
def test_hyperparams_anneal_then_stay_constant(span, steps, critic_learning_rate, fitness_decay):
    settings = {"critic_learning_rate": 1, "huber_width": 1, "anneal_steps": span}
    algo = make_small_algorithm("dbcem-td3", make_target_env(), **settings)
    current = get_hyperparams(algo, steps)
    assert current.critic_learning_rate == pytest.approx(critic_learning_rate)
    assert current.fitness_decay == pytest.approx(fitness_decay)
    assert current.huber_width == pytest.approx(critic_learning_rate**-2, rel=1e-5)
    assert (current.discount, current.action_noise) == (0.96, 0.1)
    resolved = [resolve_for_run(algo, RunConfig(steps=budget)) for budget in (1000, 4_000_000)]
    assert [a.settings.anneal_steps for a in resolved] == [span or 500_000, span or 3_000_000]


def get_hyperparams(algo, env_steps):
    state = algo.state_shapes.replace(hyperparams=algo.hyperparams, env_steps=env_steps)
    state = state.replace(horizon=None)
    return algo.functions.off_policy.get_phase_inputs(state, None).hyperparams


def test_optax_schedule_replaces_annealing():
    schedule = optax.linear_schedule(1.0, 3.0, 1000)
    algo = dj.make_algorithm("td3", make_target_env(), critic_learning_rate=schedule)
    values = [get_hyperparams(algo, steps).critic_learning_rate for steps in (0, 500, 10**6)]
    assert values == [1, 2, 3]


def test_optax_schedule_reaches_evolution_strategy():
    schedule = optax.piecewise_constant_schedule(1.0, {1: 0.0})
    settings = {"distributions": 1, "samples": 4, "mean_learning_rate": schedule}
    algo = make_small_algorithm("ncnes", make_target_env(), **settings)
    states = [algo.init(jax.random.key(0))]
    for _ in range(2):
        states.append(algo.step(states[-1])[0])
    first, second, third = (state.search.distribution.means for state in states)
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(second, third)


def test_schedule_that_leaves_its_range_is_rejected(tmp_path):
    schedules = {
        "tau": optax.linear_schedule(1, 0, 50),
        "discount": optax.linear_schedule(0.5, 1.5, 100),
    }
    algo = dj.make_algorithm("td3", make_target_env(), **schedules)
    with pytest.raises(dj.InputError, match=r"discount gives 1\.1 at step 60"):
        dj.train(algo, 640, directory=tmp_path)
