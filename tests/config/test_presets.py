import pytest

import dbcem_jax as dj
from dbcem_jax import registry
from dbcem_jax.config.resolution import EnvProperties
from dbcem_jax.registry import get_algorithm_spec, list_algorithms


def test_off_policy_settings_are_the_same_for_every_task():
    for name in list_algorithms().keys() - {"cem", "ncnes"}:
        spec = registry.get_algorithm_spec(name)
        assert {spec.resolve("fast", f"{task}-v4") for task in registry.TASKS} == {
            spec.resolve("fast")
        }


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [({}, True), ({"discount": 0.9}, False), ({"discount": 0.9, "adapt_discount": True}, True)],
)
def test_given_discount_is_fixed_by_default(overrides, expected):
    config, _ = registry.get_algorithm_spec("td3").resolve("fast", None, overrides)
    assert config.adapt_discount is expected


def test_every_preset_value_is_a_valid_setting_of_some_algorithm():
    specs = [registry.get_algorithm_spec(name) for name in list_algorithms()]
    settings = {name: setting for spec in specs for name, setting in spec.settings.items()}
    tables = [table for spec in specs for table in spec.presets.values()]
    tables += [task for table in tables for task in table.get("tasks", {}).values()]
    tables += [table["many_envs"] for table in tables if "many_envs" in table]
    names = {name for table in tables for name in table}
    assert names - settings.keys() == {"tasks", "many_envs"}


def test_large_starts_from_fast():
    dj.register_env("robot", build=print, presets={"fast": {"n_step": 5}})
    spec = dj.register_algorithm("mine", base="dbcem-td3", presets={"fast": {"actors": 3}})
    config, hyperparams = spec.resolve("large", "robot")
    assert (config.actors, config.replay.n_step, config.critic.layers) == (3, 5, (256, 256))
    assert hyperparams.initial_variance == spec.resolve("fast")[1].initial_variance
    for num_envs in (16, 64, 4096):
        assert spec.resolve("large", None, {"num_envs": num_envs})[1].updates_per_step <= 0.25


def test_priority_is_preset_then_task_then_user():
    def get_hyperparams(**overrides):
        return registry.get_algorithm_spec("ddpg").resolve("fast", None, overrides)[1]

    assert get_hyperparams(num_envs=8).tau == 0.02
    assert get_hyperparams(num_envs=64).tau == 0.04
    paper = registry.get_algorithm_spec("dbcem-td3")
    assert paper.resolve("paper", "Ant-v5")[1].fitness_decay == 0.95
    assert paper.resolve("paper", "Ant-v5", {"fitness_decay": 0.5})[1].fitness_decay == 0.5


@pytest.mark.parametrize(
    ("budget", "expected"), [(15_000, (8, 2000)), (100_000, (8, 6250)), (10**6, (16, 8000))]
)
def test_small_budget_has_few_environments_and_random_steps(budget, expected):
    config, _ = registry.get_algorithm_spec("td3").resolve("fast", budget=budget)
    assert (config.collection.num_envs, config.replay.learning_starts) == expected


def test_large_observation_is_predicted_only_on_request():
    def get_hidden_size(size, **overrides):
        spec = registry.get_algorithm_spec("td3")
        return spec.resolve("fast", None, overrides, env=EnvProperties(observation_size=size))[
            0
        ].critic.dynamics_hidden_size

    assert [get_hidden_size(128), get_hidden_size(129)] == [64, None]
    assert get_hidden_size(129, dynamics_hidden_size=8) == 8


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ant", 0.98),
        ("gym:Ant-v5", 0.98),
        ("humanoid", 1 - 0.015 / 2.5),
        ("hopper", 0.995),
        ("gym:Reacher-v5", 0.96),
        ("gym:MountainCarContinuous-v0", 0.99),
    ],
)
def test_initial_discount_follows_the_control_period(name, expected):
    env = dj.make_env(name)
    assert dj.make_algorithm("td3", env).settings.discount == expected
    assert dj.make_algorithm("td3", env, "paper").settings.discount == 0.99
    assert dj.make_algorithm("td3", env, discount=0.5, adapt_discount=True).settings.discount == 0.5
    env.close()


def test_small_actor_buffer_does_not_overlap():
    def get_overlap(**overrides):
        return (
            get_algorithm_spec("dbcem-td3").resolve("fast", None, overrides)[0].collection.overlap
        )

    assert [get_overlap(actor_buffer_size=size) for size in (2, 5, 6)] == [False, False, True]
    with pytest.raises(dj.InputError, match="at least 12 with 5 actors"):
        get_overlap(actors=5, overlap=True)
