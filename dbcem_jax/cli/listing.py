"""The command `list`."""

from argparse import Namespace

from dbcem_jax.config.fields import flatten_dataclass, format_value
from dbcem_jax.config.run import DEFAULT_STEPS
from dbcem_jax.registry import AlgorithmSpec, get_algorithm_spec, list_algorithms, list_envs


def run_list(arguments: Namespace) -> None:
    """List the environments and algorithms, or one algorithm's settings."""
    if arguments.algo:
        _print_settings(get_algorithm_spec(arguments.algo))
        return
    print(f"Environments (--env)\n  {', '.join(n for n in list_envs() if not n.endswith('-v5'))}")
    print("                   The built-in ones are Gymnasium's v4 tasks; add -v5 for the v5 rules")
    print("  gym:ID           any Gymnasium environment, such as gym:Pendulum-v1")
    print("  brax:NAME        any Brax environment, such as brax:hopper")
    print("  playground:NAME  a MuJoCo Playground task, such as playground:CartpoleBalance")
    print("  gymnax:NAME      any gymnax environment, such as gymnax:Pendulum-v1")
    print("  atari:GAME       any ALE game, such as atari:freeway, with ncnes or cem")
    print("  module:function  your own, from the working directory")
    print("\nAlgorithms (--algo); `dbcem list ALGO` shows the presets and settings of one")
    for name, summary in {**list_algorithms(), "module:attribute": "your own"}.items():
        print(f"  {name:16} {summary}")


def _print_settings(spec: AlgorithmSpec) -> None:
    from tabulate import tabulate

    resolved = [spec.resolve(preset, budget=DEFAULT_STEPS) for preset in spec.presets]
    columns = [flatten_dataclass(config) | flatten_dataclass(traced) for config, traced in resolved]
    rows = [
        [setting.flag, *(format_value(values[name]) for values in columns), setting.description]
        for name, setting in spec.settings.items()
    ]
    print(tabulate(rows, ["", *spec.presets, ""], "plain", disable_numparse=True))
    print(f"\nFor {DEFAULT_STEPS:,} steps, before any setting is fitted to the environment.")
