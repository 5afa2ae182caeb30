"""What must hold for every algorithm."""

import pytest

from dbcem_jax.registry import list_algorithms
from dbcem_jax.testing import check_algorithm, check_types


# td3 runs all of ddpg's code, and pderl runs most of erl's and cerl's.
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[pytest.mark.slow] * (n in ("ddpg", "erl", "cerl")))
        for n in list_algorithms()
    ],
)
def test_fast_preset_conforms(name):
    if name in ("cem", "ncnes"):
        check_algorithm(name, min_return=-1.0)
    else:  # Whitening is slow to compile, and only these two treat its state differently.
        check_algorithm(name, min_return=-0.5, whiten=name in ("dbcem-td3", "cem-td3"))


@pytest.mark.parametrize("name", list_algorithms())
def test_paper_preset_keeps_its_types(name):
    check_types(name, "paper")


def test_large_preset_keeps_its_types():
    check_types("dbcem-td3", "large", whiten=True)
