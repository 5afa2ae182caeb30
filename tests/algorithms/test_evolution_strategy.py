import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import UNIT_BOX

import dbcem_jax as dj
from dbcem_jax.registry import get_algorithm_spec
from dbcem_jax.testing import make_target_env


@pytest.mark.parametrize("shared_episodes", [True, False])
def test_shared_episodes_give_every_actor_the_same_luck(shared_episodes):
    env = dj.from_functions(
        lambda key: (jax.random.uniform(key), jnp.zeros(1)),
        lambda luck, action: (luck, jnp.zeros(1), luck, True),
        UNIT_BOX,
    )
    algo = dj.make_algorithm("ncnes", env, shared_episodes=shared_episodes)
    state, first = algo.step(algo.init(jax.random.key(0)))
    assert (first["fitness_max"] == pytest.approx(first["fitness_mean"])) == shared_episodes
    assert algo.step(state)[1]["fitness_max"] != first["fitness_max"]


@pytest.mark.parametrize(
    ("overrides", "budget", "expected"),
    [({}, 10**6, 10), ({}, 10**7, 32), ({}, 2 * 10**9, 448), ({"samples": 1000}, 10**6, 1000)],
)
def test_population_follows_budget_and_learning_rates_follow_it(overrides, budget, expected):
    config, hyperparams = get_algorithm_spec("ncnes").resolve("fast", None, overrides, budget)
    assert config.samples == hyperparams.mean_learning_rate == expected
    assert hyperparams.variance_learning_rate == expected / 20


def test_mirrored_pairs_stay_within_a_distribution():
    search = dj.search.NCNES(distributions=2, samples=5, mirrored=True)
    state = search.init(jax.random.key(0), jnp.zeros(3))
    noise = search.ask(state)[1].reshape(2, 5, 3) - state.distribution.means[:, None]
    np.testing.assert_allclose(noise[:, 0:4:2], -noise[:, 1:4:2], atol=1e-6)
    assert len(np.unique(np.abs(noise[..., 0]).round(4))) == 6


def test_accelerator_update_equals_cpu_update(monkeypatch):
    search = dj.search.NCNES(mirrored=True, fisher="sampled")
    state, ranks = search.init(jax.random.key(0), jnp.zeros(7)), jnp.sin(jnp.arange(75.0))
    expected = jax.jit(lambda: search.update_distribution(state, ranks))()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    actual = jax.jit(lambda: search.update_distribution(state, ranks))()
    chex.assert_trees_all_close(actual, expected, atol=1e-5)


def test_thousands_of_actors_lower_for_cuda_with_no_host_callback(monkeypatch):
    pytest.importorskip("gymnax")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    algo = dj.make_algorithm("ncnes", dj.make_env("gymnax:Breakout-MinAtar"), samples=1024)
    module = jax.export.export(jax.jit(algo.step), platforms=["cuda"])(algo.state_shapes)
    assert "callback" not in module.mlir_module()
    assert "tensor<3077x400x16xf32>" in module.mlir_module()  # One batch of first layers.


def test_initial_time_limit_follows_each_rows_own_steps():
    env = dj.from_functions(
        lambda key: (jnp.zeros(1),) * 2, lambda s, a: (s, s, 1.0, False), UNIT_BOX, time_limit=8
    )
    algo = dj.make_algorithm("ncnes", env, initial_time_limit=2, initial_steps=100)
    states = jax.vmap(algo.init)(jax.random.split(jax.random.key(0), 2))
    states, metrics = jax.vmap(algo.step)(states.replace(env_steps=jnp.array([99, 100])))
    assert states.env_steps.tolist() == [99 + 30 * 2, 100 + 35 * 8]
    assert metrics["fitness_max"].tolist() == [2, 8]
    np.testing.assert_array_equal(metrics["incumbent_return"], [np.nan, 8])


def test_settings_without_effect_are_rejected(tmp_path):
    env = make_target_env()
    with pytest.raises(dj.InputError, match="not below train_time_limit"):
        dj.make_algorithm("ncnes", env, initial_time_limit=9, train_time_limit=9)
    run = dj.train(dj.make_algorithm("ncnes", env), 1, directory=tmp_path / "a", quiet=True)
    wider = dj.make_algorithm("ncnes", env, scale=1.0)
    with pytest.raises(dj.InputError, match="scale has no effect"):
        dj.train(wider, directory=tmp_path / "b", init_from=run.directory)
