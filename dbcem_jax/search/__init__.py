"""Ask/tell optimizers and their operators. Nothing here depends on reinforcement learning."""

from dbcem_jax.search.cem import CEM
from dbcem_jax.search.maes import MAES
from dbcem_jax.search.minimization import minimize
from dbcem_jax.search.ncnes import NCNES

__all__ = ["CEM", "MAES", "NCNES", "minimize"]
