import chex
import jax
import pytest

import dbcem_jax as dj
from dbcem_jax.testing import make_small_algorithm


@pytest.mark.parametrize("name", ["hopper", "gym:Pendulum-v1"])
def test_callback_for_accelerators_matches_the_one_for_cpus(name, monkeypatch):
    def collect():
        algo = make_small_algorithm("td3", dj.make_env(name, time_limit=4))
        state = algo.init(jax.random.key(0))
        return jax.jit(algo.functions.off_policy.collect)(
            state.collector, algo.functions.off_policy.get_behavior(state)
        )

    expected = collect()
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *a, cpu, default: default(*a))
    chex.assert_trees_all_equal(collect(), expected)
