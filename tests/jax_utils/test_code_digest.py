"""The identity of the user's code."""

import os
import subprocess
import sys

import pytest

from dbcem_jax.jax_utils.code_digest import compute_digest

SOURCE = """
import functools
import gymnasium
import jax
import jax.numpy as jnp
import flax.linen as nn
import numpy as np

SCALE, OPTIONS, GOAL = 50, {"limit": 3}, np.array([1.0, 2.0])

class Actor(nn.Module):
    size: int = 4

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.size)(nn.relu(x))

class Robot:
    def __init__(self, mass):
        self.mass = mass

    def push(self, force):
        return force / self.mass

@jax.jit
def compute_reward(x, offset=7):
    return SCALE * jnp.abs(x - GOAL) + OPTIONS["limit"] + offset

def make(noise):
    return lambda x: compute_reward(x) * noise + gymnasium.make("Hopper-v4")

value = make(0.25), Actor(8), Robot(1.5).push, functools.partial(min, 11)
"""


def get_script_digest(source):
    namespace = {"__name__": "__main__"}
    exec(compile(source, "script.py", "exec"), namespace)
    return compute_digest(namespace["value"]).value


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("50", "-5000"),
        ('"limit": 3', '"limit": 4'),
        ("2.0]", "2.5]"),
        ("nn.relu", "nn.gelu"),
        ("force / self", "force * self"),
        ("x - GOAL", "x + GOAL"),
        ("offset=7", "offset=8"),
        ("Hopper-v4", "Hopper-v5"),
        ("0.25", "0.5"),
        ("Actor(8)", "Actor(9)"),
        ("1.5", "1.6"),
        ("min, 11", "max, 11"),
    ],
)
def test_digest_changes_with_behavior(old, new):
    assert old in SOURCE
    assert get_script_digest(SOURCE.replace(old, new)) != get_script_digest(SOURCE)


def test_digest_ignores_formatting_and_unrelated_code():
    edited = SOURCE.replace("    return SCALE * ", "    # A comment.\n\n    return (SCALE)*")
    assert get_script_digest(f"unused = 1\n\n{edited}") == get_script_digest(SOURCE)


def test_digest_is_the_same_in_another_process():
    code = "import sys; from dbcem_jax.jax_utils.code_digest import compute_digest\n"
    code += f"{SOURCE}\nprint(compute_digest(value).value)"
    assert subprocess.check_output(
        [sys.executable, "-c", code], text=True
    ).strip() == get_script_digest(SOURCE)


def test_digest_names_the_changed_key_and_environment_variable(monkeypatch):
    options = {"gain": 1, "log_directory": "a"}

    def compute_gain():
        return options["gain"] * float(os.environ.get("GAIN", "1"))

    before = compute_digest(compute_gain)
    options["log_directory"] = "b"
    monkeypatch.setenv("GAIN", "100")
    changed = before.parts.items() ^ compute_digest(compute_gain).parts.items()
    assert {name for name, _ in changed} == {"options['log_directory']", "$GAIN"}
